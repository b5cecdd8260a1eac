//! Telling the user that a counting run is still going.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use teesched_common::process::warn;

/// A terminal has one line that is rewritten. A log gets a new line, and so far fewer.
const ON_TERMINAL: Duration = Duration::from_secs(1);
const IN_LOG: Duration = Duration::from_secs(10);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Progress {
    budget: Duration,
    on_terminal: bool,
    shown: Duration,
}

impl Progress {
    pub fn new(budget: Duration) -> Self {
        Self { budget, on_terminal: io::stderr().is_terminal(), shown: Duration::ZERO }
    }

    pub fn show(&mut self, elapsed: Duration, instructions: u64) {
        let pause = if self.on_terminal { ON_TERMINAL } else { IN_LOG.max(self.shown / 2) };
        if elapsed < self.shown + pause {
            return;
        }
        self.shown = elapsed;
        let (spent, budget) = (elapsed.as_secs(), self.budget.as_secs());
        let billions = instructions as f64 / 1e9;
        let text =
            format!("counting: {billions:.1} billion instructions, {spent} of at most {budget} s");
        if self.on_terminal {
            let _ = write!(io::stderr(), "{ERASE_LINE}teesched: {text}");
        } else {
            warn(text);
        }
    }

    pub fn erase(&self) {
        if self.on_terminal && !self.shown.is_zero() {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.erase();
    }
}
