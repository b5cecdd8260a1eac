//! The job's process groups. Gramine lets a process join one, but signals only the sender.
//!
//! Each process has a link in a folder that all twins share. Its target is the process's group.
//! Links serve because the job's umask and its limit on file sizes apply to a twin's files.
//!
//! Linux signals a whole group at once, and here the sender signals each member in turn. The
//! folder is locked meanwhile, so that no process joins, moves or exits. Each group also counts its
//! signals, which tells a new process what it missed during its fork.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

use crate::report;
use crate::usage::RECORD_PERIOD;

/// The folder, in the launch's directory.
pub const GROUPS: &str = "groups";

/// Gramine's `kill` waits for ever if another signal ends its target just then.
const SEND_PATIENCE: Duration = Duration::from_secs(30);

/// Signal N is bit N - 1.
pub type Signals = u64;

/// How often a group had been sent each signal at some moment.
#[derive(Default)]
pub struct Tally {
    group: i64,
    counts: BTreeMap<u32, u64>,
}

impl Tally {
    fn since(&self, earlier: &Self) -> Signals {
        let new = self.counts.iter().filter(|(key, count)| earlier.counts.get(key) != Some(count));
        new.map(|(signal, _)| 1 << (signal - 1)).sum()
    }
}

/// A signal that this twin's process is sending.
struct Sending {
    group: i64,
    /// No clock counts this down, since Slurm may suspend the job.
    patience: Duration,
    _lock: Flock<File>,
}

pub struct Groups {
    folder: PathBuf,
    sending: Option<Sending>,
}

impl Groups {
    pub fn new(stage: &Path) -> Self {
        Self { folder: stage.join(GROUPS), sending: None }
    }

    pub fn of(&self, pid: i64) -> i64 {
        let target = self.or_stop(fs::read_link(self.folder.join(pid.to_string())));
        self.or_stop(target.to_string_lossy().parse().map_err(io::Error::other))
    }

    /// Whether the process is still there.
    pub fn has(&self, pid: i64) -> bool {
        self.folder.join(pid.to_string()).is_symlink()
    }

    pub fn join(&self, pid: i64, group: i64) {
        let _lock = self.lock();
        self.set(&pid.to_string(), &group.to_string());
    }

    /// For a process that is about to exit, and could then not answer a sender.
    pub fn leave(&self, pid: i64) {
        let _lock = self.lock();
        self.remove(pid);
    }

    pub fn remove(&self, pid: i64) {
        let _ = fs::remove_file(self.folder.join(pid.to_string()));
    }

    /// Waits until no signal is on its way to the process's group. Also returns those that were.
    pub fn before_fork(&self, pid: i64) -> (Tally, Signals) {
        let earlier = self.tally(self.of(pid));
        let _lock = self.lock();
        let tally = self.tally(earlier.group);
        let awaited = tally.since(&earlier);
        (tally, awaited)
    }

    /// Puts a new process in its parent's group, and returns the signals that it has missed.
    pub fn after_fork(&self, pid: i64, before: &Tally) -> Signals {
        let _lock = self.lock();
        self.set(&pid.to_string(), &before.group.to_string());
        self.tally(before.group).since(before)
    }

    /// Returns the members. Parents come first, so that none goes on because its child has died.
    pub fn begin_signal(&mut self, group: i64) -> BTreeSet<i32> {
        let lock = self.lock();
        let target = PathBuf::from(group.to_string());
        let entries = self.or_stop(fs::read_dir(&self.folder)).flatten();
        let own = entries.filter(|entry| fs::read_link(entry.path()).is_ok_and(|to| to == target));
        let members: BTreeSet<_> =
            own.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        let patience = SEND_PATIENCE + RECORD_PERIOD * members.len() as u32;
        self.sending = Some(Sending { group, patience, _lock: lock });
        members
    }

    /// To be called once in each [`RECORD_PERIOD`] in which the process says nothing.
    pub fn watch_signal(&mut self) {
        let Some(Sending { patience, .. }) = &mut self.sending else { return };
        *patience = patience.checked_sub(RECORD_PERIOD).unwrap_or_else(|| {
            report::stop(
                "a process did not answer a signal to its group, and Gramine would wait for ever; \
                 run the job again, or use a VM",
            )
        });
    }

    pub fn end_signal(&mut self, signal: u32) {
        let Some(Sending { group, _lock, .. }) = self.sending.take() else { return };
        if (1..=Signals::BITS).contains(&signal) {
            let mut counts = self.tally(group).counts;
            *counts.entry(signal).or_default() += 1;
            let words: Vec<_> = counts.iter().map(|(key, n)| format!("{key}:{n}")).collect();
            self.set(&format!("signals{group}"), &words.join(" "));
        }
    }

    fn tally(&self, group: i64) -> Tally {
        let words = fs::read_link(self.folder.join(format!("signals{group}"))).unwrap_or_default();
        let pair = |word: &str| {
            let (signal, count) = word.split_once(':')?;
            signal.parse().ok().zip(count.parse().ok())
        };
        Tally { group, counts: words.to_string_lossy().split(' ').filter_map(pair).collect() }
    }

    /// The caller holds the lock.
    fn set(&self, name: &str, target: &str) {
        let draft = self.folder.join("draft");
        // A twin that was killed may have left one.
        let _ = fs::remove_file(&draft);
        self.or_stop(symlink(target, &draft));
        self.or_stop(fs::rename(draft, self.folder.join(name)));
    }

    fn lock(&self) -> Flock<File> {
        loop {
            match Flock::lock(self.or_stop(File::open(&self.folder)), FlockArg::LockExclusive) {
                Err((_, Errno::EINTR)) => {}
                result => return self.or_stop(result.map_err(|(_, error)| error.into())),
            }
        }
    }

    /// Going on would let a process escape its group's signals.
    fn or_stop<T>(&self, result: io::Result<T>) -> T {
        result.unwrap_or_else(|error| {
            report::stop(format!(
                "cannot keep the job's process groups in {}: {error}; leave that folder in \
                 place, or free some space there",
                self.folder.display()
            ))
        })
    }
}
