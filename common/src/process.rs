//! What the launcher and the profiler both need, in order to stand in for the command that they run.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::stat::{self, Mode};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{AccessFlags, ForkResult, Pid, access, fork, pipe2};

/// How far apart two processes may receive one broadcast.
const BROADCAST_SPREAD: Duration = Duration::from_millis(200);

/// One line on stderr. A closed or full stderr must not change how the command ends.
pub fn warn(message: impl Display) {
    let _ = io::stderr().write_all(format!("teesched: {message}\n").as_bytes());
}

/// Ends this process as the command ended, so that its parent sees the same status.
pub fn end_like(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else { std::process::exit(shell_code(status)) };
    // A core of this process would overwrite the command's.
    let _ = prctl::set_dumpable(false);
    // SAFETY: no handler is installed, and the set is a live local value.
    unsafe {
        let mut set = *SigSet::empty().as_ref();
        libc::sigaddset(&raw mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::raise(signal);
    }
    std::process::exit(128 + signal)
}

/// The status of a process that exited with `code`.
pub fn exited(code: i32) -> ExitStatus {
    ExitStatus::from_raw(code << 8)
}

/// As a shell reports it.
pub fn shell_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// Call it before any other thread makes files.
pub fn umask() -> u32 {
    let mask = stat::umask(Mode::from_bits_truncate(0o077));
    stat::umask(mask);
    mask.bits()
}

/// Lets this process open as many files as it may.
pub fn raise_file_limit() {
    let files = Resource::RLIMIT_NOFILE;
    let _ = getrlimit(files).and_then(|(_, most)| setrlimit(files, most, most));
}

/// The first executable of this name in `path`, whose relative entries start at `cwd`.
pub fn which(name: &Path, path: Option<&OsStr>, cwd: &Path) -> Option<PathBuf> {
    let folders = std::env::split_paths(path.unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref()));
    folders.map(|folder| cwd.join(folder).join(name)).find(|found| is_executable(found))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// An idle child process that tells broadcast signals from others.
///
/// `scancel`, a time limit and Ctrl-C signal every process of a job. `kill PID` and `--signal=B:`
/// signal only this process, which must pass the signal on. The two look alike, but only a
/// broadcast also reaches the witness.
pub struct Witness {
    pid: Pid,
    reports: File,
    seen: HashMap<i32, Instant>,
    /// Broadcasts that this process has yet to take, however long other signals keep it.
    waiting: HashSet<i32>,
}

impl Witness {
    /// Call it with `signals` blocked, and before starting any thread.
    pub fn start(signals: &SigSet) -> nix::Result<Self> {
        let (reports, report) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let parent = Pid::this();
        // SAFETY: the process has one thread.
        match unsafe { fork() }? {
            ForkResult::Child => report_signals(parent, signals, report.as_raw_fd()),
            ForkResult::Parent { child } => {
                let (seen, waiting) = Default::default();
                Ok(Self { pid: child, reports: reports.into(), seen, waiting })
            }
        }
    }

    /// Whether a signal that this process has just received was a broadcast.
    pub fn saw(&mut self, signal: i32) -> bool {
        let (received, has_waited) = (Instant::now(), self.waiting.remove(&signal));
        loop {
            // On a busy node the witness may have the signal, and still be waiting for a CPU.
            let asleep = || !crate::procfs::is_runnable(format!("/proc/{}/stat", self.pid));
            let is_last_look = received.elapsed() > BROADCAST_SPREAD && asleep();
            let mut report = [0];
            while matches!(self.reports.read(&mut report), Ok(1)) {
                self.seen.insert(report[0].into(), Instant::now());
            }
            self.seen.retain(|_, at| *at + BROADCAST_SPREAD > received);
            self.waiting.extend(self.seen.keys().filter(|number| is_pending(**number)));
            let saw = has_waited || self.seen.contains_key(&signal);
            if saw || is_last_look {
                return saw;
            }
            let _ = poll(&mut [PollFd::new(self.reports.as_fd(), PollFlags::POLLIN)], 10_u8);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // Only a child that has not been reaped still owns its id.
        if waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) {
            let _ = kill(self.pid, Signal::SIGKILL);
            let _ = waitpid(self.pid, None);
        }
    }
}

fn is_pending(signal: i32) -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: the set is live and initialised.
    unsafe {
        libc::sigpending(&raw mut pending) == 0
            && libc::sigismember(&raw const pending, signal) == 1
    }
}

fn report_signals(parent: Pid, signals: &SigSet, report: i32) -> ! {
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    // Under another name, so that signalling the parent by name is not taken for a broadcast.
    let _ = prctl::set_name(c"signal-witness");
    // SAFETY: plain system calls on this process's own descriptors and a live buffer.
    unsafe {
        for stream in (0..=libc::STDERR_FILENO).filter(|fd| *fd != report) {
            libc::close(stream);
        }
        while Pid::parent() == parent {
            let number = libc::sigwaitinfo(signals.as_ref(), std::ptr::null_mut());
            if let Ok(byte) = u8::try_from(number) {
                libc::write(report, (&raw const byte).cast(), 1);
            }
        }
        libc::_exit(0)
    }
}
