//! Signals for the job, and whom they were meant for.
//!
//! `scancel`, a time limit and a terminal's ^C signal every process, while `scancel -b` and
//! `--signal=B:` signal only the first, which is the launcher. The signals look alike, so an idle
//! child stands witness: what it received too was sent to everybody.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

/// How long a sender may take to get from the launcher to the witness.
const SENDER_DELAY: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 200_000_000 };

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

pub struct Signals {
    fd: SignalFd,
    witness: Pid,
    line: UnixStream,
}

impl Signals {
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
        let (line, far_end) = UnixStream::pair()?;
        // SAFETY: the process has one thread.
        match unsafe { fork() }? {
            ForkResult::Child => {
                drop(line);
                witness(far_end)
            }
            ForkResult::Parent { child } => {
                let fd = SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC)?;
                Ok(Self { fd, witness: child, line })
            }
        }
    }

    /// Waits for the next event. Poll [`AsFd::as_fd`] to know that there is one.
    pub fn wait(&mut self) -> io::Result<Event> {
        let info = self.fd.read_signal()?.ok_or(io::ErrorKind::WouldBlock)?;
        let number = info.ssi_signo as i32;
        if number == libc::SIGCHLD {
            return Ok(Event::Child);
        }
        let mut seen = [0];
        let asked =
            self.line.write_all(&[number as u8]).and_then(|()| self.line.read_exact(&mut seen));
        Ok(if asked.is_ok() && seen == [1] {
            Event::ForAll(number)
        } else {
            Event::ForLeader(number)
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let _ = kill(self.witness, Signal::SIGKILL);
        let _ = waitpid(self.witness, None);
    }
}

/// Answers "did you get this signal too?" until the launcher goes away.
fn witness(mut line: UnixStream) -> ! {
    let mut number = [0];
    // SAFETY: plain system calls on this process's own descriptors and on live local values.
    unsafe {
        for stream in (0..=libc::STDERR_FILENO).filter(|fd| *fd != line.as_raw_fd()) {
            libc::close(stream);
        }
        while line.read_exact(&mut number).is_ok() {
            let mut set = *SigSet::empty().as_ref();
            libc::sigaddset(&raw mut set, number[0].into());
            let seen = libc::sigtimedwait(&raw const set, std::ptr::null_mut(), &SENDER_DELAY) > 0;
            let _ = line.write_all(&[seen.into()]);
        }
        libc::_exit(0)
    }
}
