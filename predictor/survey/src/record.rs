//! What is kept of each run, and how those records are sorted into jobs.

use serde::Serialize;

use crate::allocation::Allocation;
use crate::identity::Identity;
use crate::usage::{Steps, Usage};

/// How many rows of the same number a row is compared with. A cron job may have a year of them.
const NEIGHBOURS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftOut {
    InTee,
    /// In a platform's partition, with no AdminComment to tell.
    MaybeInTee,
    OtherAccount,
    Earlier,
    /// Accounting has a job's usage only after its end.
    Running,
    NeverStarted,
    Unreadable,
    OnlySteps,
}

pub type Admission = std::result::Result<Allocation, LeftOut>;

/// A job's own row, and what its steps have added so far.
pub struct Record {
    pub identity: Identity,
    /// What a job's runs share, once the history is closed.
    pub job: usize,
    pub given: Admission,
    /// The jobs that its row stands for.
    pub tasks: u32,
    pub program: u32,
    pub has_sizes: bool,
    pub own: Usage,
    pub steps: Steps,
}

impl Record {
    /// Of two rows of one run, the one that says more is kept.
    fn worth(&self) -> impl Ord + use<> {
        let is_in_tee = matches!(self.given, Err(LeftOut::InTee));
        (is_in_tee, self.given.is_ok(), self.steps.count, self.identity.has_name())
    }
}

/// The latest of `before` that has the number of `run`, and is so related to it.
fn relative(
    before: &[Record],
    run: &Record,
    is: fn(&Identity, &Identity) -> bool,
) -> Option<usize> {
    let near = before.iter().enumerate().rev().take(NEIGHBOURS);
    let mut namesakes = near.take_while(|(_, other)| other.identity.number == run.identity.number);
    namesakes.find(|(_, other)| is(&run.identity, &other.identity)).map(|(at, _)| at)
}

/// Keeps one row of each run, and returns how many others there were.
pub fn drop_repeats(runs: &mut Vec<Record>) -> u64 {
    runs.sort_unstable_by_key(|run| run.identity.by_size());
    let mut kept = 0;
    for at in 0..runs.len() {
        match relative(&runs[..kept], &runs[at], Identity::repeats) {
            Some(twin) if runs[at].worth() > runs[twin].worth() => runs.swap(twin, at),
            Some(_) => {}
            None => {
                runs.swap(kept, at);
                kept += 1;
            }
        }
    }
    runs.drain(kept..).count() as u64
}

/// Numbers the jobs, and puts the runs of each together.
pub fn gather_jobs(runs: &mut [Record]) {
    runs.sort_unstable_by_key(|run| run.identity.by_start());
    for at in 0..runs.len() {
        let earlier = relative(&runs[..at], &runs[at], Identity::shares_job_with);
        runs[at].job = earlier.map_or(at, |earlier| runs[earlier].job);
    }
    runs.sort_unstable_by_key(|run| (run.job, run.identity.by_start()));
}
