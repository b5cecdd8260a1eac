//! Running a job as a child process on the host.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

use crate::job::Job;
use crate::signals::{Event, Signals};

/// A command with the job's environment and limits and no signal blocked. It dies with the launcher.
pub fn prepare(job: &Job, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(&job.env);
    let limits = job.limits.clone();
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            limits.iter().try_for_each(|limit| limit.set())?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
    command
}

/// Waits for the child, and passes on the signals that it did not receive itself.
pub fn supervise(mut child: Child, signals: &mut Signals) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Event::ForLeader(signal) = signals.wait()? {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(child.id() as i32, signal) };
        }
    }
}

/// Writes at once and in full, even to a descriptor that somebody made non-blocking.
pub fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> nix::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(fd, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Dies of the signal that killed the job, or else returns its exit code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // A core of the launcher would overwrite the job's.
    let _ = prctl::set_dumpable(false);
    // SAFETY: no handler is installed, and the set is a live local value.
    unsafe {
        let mut set = *SigSet::empty().as_ref();
        libc::sigaddset(&raw mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}
