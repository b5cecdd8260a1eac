//! A repeat's processes: which are running, and how the others ended.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use rustc_hash::{FxHashMap, FxHashSet};
use teesched_common::process::shell_code;

#[derive(Clone)]
pub struct Process {
    pub pid: i32,
    pub program: String,
    /// It may be a worker in a pool: a mere fork, or one that Python's `multiprocessing` spawned.
    is_worker: bool,
}

impl Process {
    pub fn exec(&mut self, program: String, words: &[OsString]) {
        self.program = program;
        self.is_worker = words.iter().any(|word| word == "--multiprocessing-fork");
    }
}

pub struct Ending {
    pub process: Process,
    pub status: ExitStatus,
}

impl Ending {
    /// Whether it did its work. It is a matter of timing whether a writer outlives its reader, and
    /// whether a pool's worker leaves before the pool ends it.
    fn is_good(&self) -> bool {
        self.status.success()
            || shell_code(self.status) == 128 + libc::SIGPIPE
            || (self.process.is_worker && self.status.signal() == Some(libc::SIGTERM))
    }

    /// What follows the program's name in a message.
    pub fn manner(&self) -> String {
        match self.status.signal().map(|number| Signal::try_from(number).map_err(|_| number)) {
            Some(Ok(signal)) => format!("was killed by {signal}"),
            Some(Err(number)) => format!("was killed by signal {number}"),
            None => format!("exited with {}", shell_code(self.status)),
        }
    }
}

#[derive(Default)]
pub struct Processes {
    pub running: FxHashMap<i32, Process>,
    /// In order.
    pub ended: Vec<Ending>,
    /// The threads that were started, other than each process's first.
    pub threads: u64,
    /// The signals that they sent to each other.
    pub signals: FxHashSet<i32>,
}

impl Processes {
    pub fn start(&mut self, pid: i32, parent: i32) {
        let program = self.running.get(&parent).map(|parent| parent.program.clone());
        self.running
            .insert(pid, Process { pid, program: program.unwrap_or_default(), is_worker: true });
    }

    pub fn end(&mut self, pid: i32, status: ExitStatus) {
        self.ended.extend(self.running.remove(&pid).map(|process| Ending { process, status }));
    }

    /// The first process that failed here and not in `other`. A program that only tried more often
    /// before it succeeded, as in a loop that waits, does not count. Nor does one that the command
    /// itself ended, unless that cut short what `other` finished.
    pub fn failure_unlike(&self, other: &Self) -> Option<&Ending> {
        let (here, there) = (self.tally(), other.tally());
        let count = |tally: &Tally, key| tally.get(&key).copied().unwrap_or(0);
        self.ended.iter().filter(|ending| !ending.is_good()).find(|ending| {
            let program = ending.process.program.as_str();
            let (same, good) = ((program, Some(ending.status.into_raw() & !CORE)), (program, None));
            let was_ended = self.signals.contains(&(shell_code(ending.status) - 128));
            let is_harmless =
                (was_ended || count(&there, same) > 0) && count(&here, good) >= count(&there, good);
            count(&here, same) > count(&there, same) && !is_harmless
        })
    }

    fn tally(&self) -> Tally<'_> {
        let mut tally = Tally::default();
        for ending in &self.ended {
            let failure = (!ending.is_good()).then(|| ending.status.into_raw() & !CORE);
            *tally.entry((&ending.process.program, failure)).or_default() += 1;
        }
        tally
    }
}

/// How often each program ended with each failure, or with none.
type Tally<'a> = FxHashMap<(&'a str, Option<i32>), u64>;
/// The bit of a status that says that a core was dumped.
const CORE: i32 = 0x80;

#[cfg(test)]
mod tests {
    use super::*;

    /// A shell's children, each with its program and raw status.
    fn run(children: &[(&str, i32)]) -> Processes {
        let mut processes = Processes::default();
        for (program, status) in children {
            let process =
                Process { pid: 2, program: (*program).into(), is_worker: *program == "sh" };
            processes.ended.push(Ending { process, status: ExitStatus::from_raw(*status) });
        }
        processes
    }

    #[test]
    fn only_a_failure_that_is_new_counts() {
        const FAILED: i32 = 1 << 8;
        let native = run(&[("grep", FAILED), ("grep", 0), ("cat", 0), ("sh", 0)]);
        let found = |children: &[_]| run(children).failure_unlike(&native).map(Ending::manner);
        assert_eq!(found(&[("grep", FAILED), ("grep", FAILED), ("grep", 0)]), None);
        assert_eq!(found(&[("cat", libc::SIGPIPE), ("sh", libc::SIGTERM)]), None);
        assert_eq!(found(&[("grep", FAILED), ("grep", FAILED)]).unwrap(), "exited with 1");
        assert_eq!(found(&[("cat", FAILED), ("cat", 0)]).unwrap(), "exited with 1");
        assert_eq!(found(&[("cat", libc::SIGTERM)]).unwrap(), "was killed by SIGTERM");
    }

    #[test]
    fn a_process_that_the_command_ends_counts_only_if_it_finished_natively() {
        let mut counted = run(&[("sleep", libc::SIGTERM)]);
        counted.signals.insert(libc::SIGTERM);
        assert!(counted.failure_unlike(&run(&[])).is_none());
        assert!(counted.failure_unlike(&run(&[("sleep", 0)])).is_some());
    }
}
