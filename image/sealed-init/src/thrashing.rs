//! A guest that has nearly no memory left can read the same pages of its programs again and again,
//! for hours. Linux takes that for progress, and kills nothing.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use teesched_guest::system;

const LOW_KIB: u64 = 8 << 10;
/// For so long the job may lose half of its time to memory.
const PATIENCE: Duration = Duration::from_secs(5);

/// When memory got low, and how long the job had stalled by then.
#[derive(Default)]
pub struct Thrashing(Option<(Instant, Duration)>);

impl Thrashing {
    /// If it has gone on too long, has Linux kill the largest process, as for want of memory.
    pub fn look(&mut self) -> Result<()> {
        let is_low = system::memory_kib("MemAvailable").is_some_and(|kib| kib < LOW_KIB);
        let Some(stalled) = is_low.then(stalled).flatten() else {
            self.0 = None;
            return Ok(());
        };
        let (since, before) = *self.0.get_or_insert_with(|| (Instant::now(), stalled));
        if since.elapsed() >= PATIENCE {
            self.0 = None;
            if stalled.saturating_sub(before) > since.elapsed() / 2 {
                fs::write("/proc/sysrq-trigger", "f")?;
            }
        }
        Ok(())
    }
}

/// For how long some process has waited for memory (Documentation/accounting/psi.rst in Linux).
fn stalled() -> Option<Duration> {
    let text = fs::read_to_string("/proc/pressure/memory").ok()?;
    text.lines().next()?.rsplit_once('=')?.1.parse().ok().map(Duration::from_micros)
}
