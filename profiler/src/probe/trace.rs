//! Following every system call of a repeat: exact and open to any user, but too slow for a timed run.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::lacks::Watch;
use crate::repeat::{Call, Observer, PAUSE, Process, Shadow, Tracee};
use crate::tracepoints::Calls;

/// How long a helper may outlive the command, as Python's forkserver does for a moment.
const GRACE: Duration = Duration::from_secs(3);

/// What a traced run has shown.
pub struct Trace {
    pub calls: Calls,
    pub watch: Watch,
    deadline: Option<Instant>,
}

impl Trace {
    pub fn new(patience: Option<Duration>) -> Self {
        let deadline = patience.map(|patience| Instant::now() + patience);
        Self { calls: Calls::default(), watch: Watch::default(), deadline }
    }
}

/// Whether a process that outlives the command may yet do something. A watchdog leaves a `sleep`.
pub fn may_go_on(process: &Process) -> bool {
    process.program != "sleep"
}

impl Observer for Trace {
    const SEES_EVERY_CALL: bool = true;

    fn look_after(&mut self) -> Result<Duration> {
        ensure!(
            self.deadline.is_none_or(|deadline| Instant::now() < deadline),
            "a repeat did not end without the files that appeared during the first run; if it \
             waits for one, profile again now that it is there"
        );
        Ok(PAUSE)
    }

    fn awaits(&self, process: &Process, after: Duration) -> bool {
        after < GRACE && may_go_on(process)
    }

    fn exec(&mut self, tracee: Tracee) {
        // Counting starts with the command's own exec.
        self.calls.syscalls = self.calls.syscalls.max(1);
        self.watch.exec(tracee);
    }

    fn fork(&mut self) {
        self.calls.forks += 1;
    }

    fn enter(&mut self, tracee: Tracee, call: &Call) {
        self.watch.enter(tracee, call);
        self.calls.syscalls +=
            u64::from(!matches!(call.number, libc::SYS_exit | libc::SYS_exit_group));
        self.calls.futex_calls += u64::from(call.number == libc::SYS_futex);
    }

    fn leave(&mut self, tracee: Tracee, result: Option<u64>, shadow: &Shadow) {
        self.watch.leave(tracee, result, shadow);
    }
}
