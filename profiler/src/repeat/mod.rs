//! Running the command again, so that nothing outside that run changes or is used up.
//!
//! The repeat's writes go to copies, which are thrown away. Where that cannot be done, as for a
//! request to a server, the repeat is ended first. All of it needs only ptrace and seccomp, which
//! clusters allow far more often than user namespaces.

mod filter;
mod guard;
mod leftovers;
mod paths;
mod processes;
mod shadow;
mod streams;
mod thread;
mod tracee;
mod tracer;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;

use self::filter::Filter;
use self::guard::Guard;
use self::leftovers::Leftovers;
pub use self::leftovers::Met;
pub use self::processes::{Ending, Process, Processes};
pub use self::shadow::Shadow;
pub use self::streams::Inherited;
use self::streams::Streams;
pub use self::tracee::{Call, Tracee, base_name, shortened};
use self::tracer::Tracer;
pub use self::verdict::Stopped;
use crate::child::Command;
use crate::signals::Relay;
use crate::tree::Usage;

/// How long the tracer rests while nothing is due.
pub const PAUSE: Duration = Duration::from_millis(20);

/// What a repeat is for.
pub trait Observer {
    /// Otherwise the command stops only at the calls that the guard decides on. Reads and writes
    /// are not among those, so such a repeat must follow one that saw every call.
    const SEES_EVERY_CALL: bool = false;
    /// Further calls that it stops at.
    const STOPS_AT: &[libc::c_long] = &[];

    /// Runs in the process that is about to become the command.
    fn prepare(&self) -> nix::Result<()> {
        Ok(())
    }

    /// A file in `folder` to take the repeat's standard error, which is otherwise thrown away.
    fn standard_error(&mut self, _folder: &Path) -> io::Result<Option<File>> {
        Ok(None)
    }

    /// A FIFO that the repeat may write to, without links in its path.
    fn channel(&self) -> Option<&Path> {
        None
    }

    /// Does whatever is due, and returns the time until more is. An error ends the repeat.
    fn look_after(&mut self) -> Result<Duration> {
        Ok(PAUSE)
    }

    /// Whether to wait for a process that is still running this long after the command.
    fn awaits(&self, _process: &Process, _after: Duration) -> bool {
        false
    }

    /// The name of the program that a process has just become.
    fn program(&self, tracee: Tracee) -> String {
        tracee.short_name().unwrap_or_default()
    }

    fn exec(&mut self, _tracee: Tracee) {}
    fn fork(&mut self) {}
    /// The call's names are those of the copies.
    fn enter(&mut self, _tracee: Tracee, _call: &Call) {}
    /// With the result of a call that succeeded.
    fn leave(&mut self, _tracee: Tracee, _result: Option<u64>, _shadow: &Shadow) {}
}

/// A repeat that ran to its end.
pub struct Ended {
    pub exit: ExitStatus,
    /// Those that were still running have been killed since.
    pub processes: Processes,
    /// By all of its processes. Faults and switches are not counted.
    pub used: Usage,
    /// The first run's files that it came across, and did not make again.
    pub leftovers: BTreeMap<PathBuf, Met>,
    /// The hidden files that it made again.
    pub remade: BTreeSet<PathBuf>,
}

pub struct Repeater<'a> {
    pub inherited: &'a [Inherited],
    pub relay: &'a mut Relay,
    pub first_run: Range<SystemTime>,
    /// Files that a repeat is not to find.
    pub hidden: BTreeSet<PathBuf>,
}

impl Repeater<'_> {
    /// Every repeat starts from the files that the first run left. The error is a [`Stopped`] if
    /// the command was about to do what cannot be kept apart.
    pub fn run<O: Observer>(&mut self, command: &Command, observer: &mut O) -> Result<Ended> {
        ensure!(self.relay.interrupted.is_none(), "the run was interrupted");
        let shadow =
            Shadow::new(&self.hidden).context("cannot make a temporary directory; check TMPDIR")?;
        let mut streams = Streams::new(self.inherited, shadow.root())?;
        if let Some(file) = observer.standard_error(shadow.root())? {
            streams.send_errors_to(file);
        }
        let filter = Filter::new(O::STOPS_AT);
        // What orphans have used then counts too.
        prctl::set_child_subreaper(true)?;
        let held = command.hold(&self.relay.original_mask, || {
            observer.prepare().and_then(|()| streams.install()).and_then(|()| filter.install())
        })?;
        let guard =
            Guard::new(shadow, streams, Leftovers::new(self.first_run.clone()), observer.channel());
        Tracer::run(held, guard, observer, self.relay)
    }
}
