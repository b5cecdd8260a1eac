//! Running a child process on the host, and handling its descriptors.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use teesched_protocol::Limit;

use crate::job::Job;
use crate::signals::{Event, SignalWatcher};

/// A command with the job's environment and limits and no signal blocked. It dies with the launcher.
pub fn prepare(job: &Job, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(&job.env);
    limit(&mut command, job.limits.clone());
    command
}

/// Gives a command these limits, and no blocked signal. It dies with the thread that starts it.
pub fn limit(command: &mut Command, limits: Vec<Limit>) {
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            limits.iter().try_for_each(|limit| limit.set())?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
}

/// Waits for the child, and passes on the signals that it did not receive itself.
pub fn supervise(mut child: Child, signals: &mut SignalWatcher) -> io::Result<ExitStatus> {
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

/// The bytes in a file that cannot change, and that goes when the launcher does.
pub fn read_only_copy(name: &str, bytes: &[u8]) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create(name, flags)?);
    file.write_all(bytes)?;
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    // Some kernels refuse to execute a file that is open for writing.
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Has `command` load this library first. Keep the result until it has started.
pub fn preload(command: &mut Command, library: &[u8]) -> io::Result<File> {
    let file = read_only_copy("preload.so", library)?;
    command.env("LD_PRELOAD", format!("/proc/self/fd/{}", file.as_raw_fd()));
    inherit(command, vec![file.as_raw_fd()]);
    Ok(file)
}

/// Waits for input on any of these descriptors, and says which have some.
pub fn readable<const N: usize>(
    fds: [Option<BorrowedFd>; N],
    until: Option<Instant>,
) -> nix::Result<[bool; N]> {
    let mut polled: Vec<_> =
        fds.iter().flatten().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    let wait = until.map(|time| time.saturating_duration_since(Instant::now()));
    match poll(&mut polled, wait.map(|wait| wait.as_millis().min(60_000) as u16 + 1)) {
        Ok(_) | Err(Errno::EINTR) => {
            let mut ready = polled.iter().map(|entry| entry.any() != Some(false));
            Ok(fds.map(|fd| fd.is_some() && ready.next() == Some(true)))
        }
        Err(error) => Err(error),
    }
}

/// Lets a command keep these descriptors.
pub fn inherit(command: &mut Command, fds: Vec<RawFd>) {
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            for fd in &fds {
                nix::Error::result(libc::fcntl(*fd, libc::F_SETFD, 0))?;
            }
            Ok(())
        });
    }
}
