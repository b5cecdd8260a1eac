//! Getting a repeat to do the first run's work again, and checking that it did.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use teesched_common::process::shell_code;
use teesched_common::profile::{Profile, label};

use super::trace::Trace;
use crate::child::Command;
use crate::repeat::{Ended, Met, Observer, Repeater, base_name};

/// Each may get further than the last, and so come across more of the first run's results.
pub const MAX_RETRIES: usize = 4;
/// A retry may wait for a hidden file that another program made. It gets this many seconds, and
/// this many times the first run's.
const PATIENCE: (f64, f64) = (20.0, 50.0);
/// A program may draw its progress only on a terminal.
const WRITTEN_SLACK: u64 = 256 << 10;
const RESIDENT_SLACK_MIB: f64 = 16.0;

const REMEDY: &str = "make the command repeatable on the files that it leaves, or profile again \
                      if the first run filled a cache";

pub struct Repeats<'a> {
    pub command: &'a Command,
    pub repeater: Repeater<'a>,
    pub first: &'a Profile,
    /// The peak of the first run's largest process.
    pub largest_resident_mib: f64,
}

impl Repeats<'_> {
    /// Runs the command natively, and checks that it did the first run's work again.
    pub fn run(&mut self, observer: &mut impl Observer) -> Result<Ended> {
        let ended = self.repeater.run(self.command, observer)?;
        self.check(&ended)?;
        Ok(ended)
    }

    /// Follows a whole repeat in `trace`. If the command comes across results of the first run, it
    /// is tried again without them, and they stay hidden from later repeats if that went well.
    pub fn trace(&mut self, trace: &mut Trace) -> Result<Ended> {
        ensure!(!self.first.partial, "the run was interrupted");
        let plain = self.repeater.run(self.command, trace)?;
        let patience_s = PATIENCE.0 + PATIENCE.1 * self.first.elapsed_s.unwrap_or(0.0);
        let (mut found, mut remade) = (plain.leftovers.clone(), BTreeSet::new());
        for _ in 0..MAX_RETRIES {
            if found.len() == self.repeater.hidden.len() {
                break;
            }
            self.repeater.hidden = found.keys().cloned().collect();
            let mut retry = Trace::new(Some(Duration::from_secs_f64(patience_s)));
            let ended = match self.repeater.run(self.command, &mut retry) {
                Ok(ended) => ended,
                Err(why) => {
                    *trace = retry;
                    return Err(why);
                }
            };
            // What the command reads and does not make is an input, which came from elsewhere.
            let lacks_input = found.iter().any(|(path, met)| {
                *met == Met::Opened && path.is_file() && !ended.remade.contains(path)
            });
            if ended.leftovers.is_empty() && !lacks_input && self.check_all(&retry, &ended).is_ok()
            {
                *trace = retry;
                return Ok(ended);
            }
            found.extend(ended.leftovers);
            remade.extend(ended.remade.into_iter().filter(|path| path.is_file()));
        }
        self.repeater.hidden.clear();
        self.check_all(trace, &plain)?;
        let is_skipped =
            |path: &Path, met| met == Met::Sought || (met == Met::Opened && remade.contains(path));
        match plain.leftovers.iter().find(|(path, met)| is_skipped(path, **met)) {
            Some((path, _)) => Err(anyhow!(
                "a repeat found the first run's {}, and did not make it again; {REMEDY}",
                label(&base_name(path))
            )),
            None => Ok(plain),
        }
    }

    fn check_all(&self, trace: &Trace, ended: &Ended) -> Result<()> {
        self.check(ended)?;
        let (forks, first_forks) = (trace.calls.forks, self.first.forks.unwrap_or(0));
        ensure!(
            forks + forks / 4 >= first_forks,
            "a repeat started {forks} processes and the first run {first_forks}; {REMEDY}"
        );
        Ok(())
    }

    /// An input that is gone, or results that exist already, leave a repeat with less to do.
    fn check(&self, ended: &Ended) -> Result<()> {
        let (first, used, code) = (self.first, ended.used, shell_code(ended.exit));
        ensure!(
            Some(code) == first.exit_code,
            "a repeat exited with {code}, unlike the first run; {REMEDY}"
        );
        if let Some(io) = used.io {
            let (again, first_read) = (io.read_bytes, first.read_bytes.unwrap_or(0));
            if again + again / 4 + 4096 < first_read {
                bail!("a repeat read {again} bytes and the first run {first_read}; {REMEDY}");
            }
            let (again, written) = (io.written_bytes, first.written_bytes.unwrap_or(0));
            if again + again / 4 + WRITTEN_SLACK < written {
                bail!("a repeat wrote {again} bytes and the first run {written}; {REMEDY}");
            }
        }
        // A garbage collector's peak depends on timing.
        let (again, mib) = (used.largest_resident_mib, self.largest_resident_mib);
        ensure!(
            2.0 * again + RESIDENT_SLACK_MIB > mib,
            "a repeat's largest process held {again:.0} MiB and the first run's {mib:.0} MiB; {REMEDY}"
        );
        let (again, user_s) =
            (used.cpu_s(), first.cpu_s.unwrap_or(0.0) - first.system_s.unwrap_or(0.0));
        ensure!(
            4.0 * again + 0.05 > user_s,
            "a repeat computed for {again:.2} s and the first run for {user_s:.2} s; {REMEDY}"
        );
        Ok(())
    }
}
