//! Signals for the job, and whom they were meant for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use teesched_common::process::Witness;

/// These stop a sealed job, and end a guest that is still booting.
pub const ENDINGS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
/// These keep their usual effect on the launcher: job control, and writes to a closed pipe.
const LEFT_ALONE: [Signal; 5] =
    [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT, Signal::SIGPIPE];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// A child of the launcher may have ended.
    Child,
    /// A signal for the job's first process, which only the launcher received.
    ForLeader(i32),
    /// A signal that every host process of the job received.
    ForAll(i32),
}

pub struct SignalWatcher {
    fd: SignalFd,
    witness: Witness,
}

impl SignalWatcher {
    /// Blocks signals, to be read as events. Call it before starting any thread. Children inherit
    /// the mask: see [`crate::process::prepare`].
    pub fn catch() -> io::Result<Self> {
        let mut caught = SigSet::all();
        for signal in LEFT_ALONE {
            caught.remove(signal);
        }
        caught.thread_block()?;
        // SAFETY: no handler is involved. If the caller ignored SIGCHLD, no status could be read.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        let witness = Witness::start(&caught)?;
        Ok(Self { fd: SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC)?, witness })
    }

    /// Waits for the next event. Poll [`AsFd::as_fd`] to know that there is one.
    pub fn wait(&mut self) -> io::Result<Event> {
        let info = self.fd.read_signal()?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(match info.ssi_signo as i32 {
            libc::SIGCHLD => Event::Child,
            number if self.witness.saw(number) => Event::ForAll(number),
            number => Event::ForLeader(number),
        })
    }
}

impl AsFd for SignalWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
