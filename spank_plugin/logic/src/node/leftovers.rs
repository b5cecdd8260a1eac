//! Clearing up after a tagged job.

use nix::unistd::setfsuid;
use teesched_common::tmpdir;

use super::verdict::{JobState, Verdict, VerdictFile};
use crate::daemon::Daemon;

/// Removes the job's own `TMPDIR`, with its user's rights.
pub fn remove_tmpdir(daemon: &Daemon, job_id: u32) {
    let states = [JobState::Running, JobState::Ended];
    let record = states.into_iter().find_map(|state| VerdictFile::read(daemon, state, job_id));
    let Some(Verdict::Launch { decision, .. }) = record.map(|record| record.verdict) else {
        return;
    };
    let path = tmpdir::of_job(job_id, &decision);
    let own = setfsuid(decision.uid.into());
    let removed = tmpdir::remove(&path);
    setfsuid(own);
    if let Err(error) = removed {
        daemon.log(&format!("job {job_id} has left {}: {error}", path.display()));
    }
}
