//! Passing signals on to the command, exactly once.
//!
//! A signal for the profiler alone (`kill PID`, Slurm's `--signal=B:`) must be forwarded. One for
//! the whole group or job step (Ctrl-C, `timeout`, `scancel`) has reached the command already.
//! They look the same, so an idle process beside the command, the witness, reports what it gets.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, raise, signal};
use nix::sys::time::TimeSpec;
use nix::sys::{prctl, resource, wait};
use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp, pipe2};

const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
/// Job control and faults act on the profiler itself.
const NOT_RELAYED: [Signal; 9] = [
    Signal::SIGTSTP,
    Signal::SIGTTIN,
    Signal::SIGTTOU,
    Signal::SIGCONT,
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGILL,
    Signal::SIGFPE,
    Signal::SIGSYS,
];
/// How far apart two processes may receive one broadcast.
const BROADCAST_SPREAD: Duration = Duration::from_millis(150);

/// The signals whose disposition the profiler or Rust's runtime changes.
const CHANGED: [Signal; 2] = [Signal::SIGPIPE, Signal::SIGCHLD];
static IGNORED_AT_START: AtomicU64 = AtomicU64::new(0);

/// Runs before `main`, because Rust's runtime ignores SIGPIPE and forgets what it was.
#[used]
#[unsafe(link_section = ".init_array")]
static REMEMBER_DISPOSITIONS: extern "C" fn() = {
    extern "C" fn remember() {
        for changed in CHANGED {
            let ignored = is_ignored(changed as i32);
            IGNORED_AT_START.fetch_or(u64::from(ignored) << changed as u64, Ordering::Relaxed);
        }
    }
    remember
};

/// Gives this process the dispositions that the profiler was started with, and `mask`.
pub fn restore(mask: &SigSet) {
    for changed in CHANGED {
        let ignored = IGNORED_AT_START.load(Ordering::Relaxed) >> changed as u64 & 1 == 1;
        // SAFETY: neither disposition runs code.
        let _ = unsafe {
            signal(changed, if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl })
        };
    }
    let _ = mask.thread_set_mask();
}

/// Ends the profiler as the command ended, so that a shell or Slurm sees the same status.
pub fn die_of(number: i32) -> ! {
    let _ = resource::setrlimit(resource::Resource::RLIMIT_CORE, 0, 0);
    let _ = prctl::set_dumpable(false);
    if let Ok(fatal) = Signal::try_from(number) {
        // SAFETY: the default disposition runs no code.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = SigSet::from(fatal).thread_unblock();
        let _ = raise(fatal);
    }
    std::process::exit(128 + number)
}

pub struct Relay {
    /// The mask that the profiler was started with.
    pub original_mask: SigSet,
    /// The signal that asked the run to end, if one did.
    pub interrupted: Option<i32>,
    relayed: SigSet,
    witness: Pid,
    reports: File,
    witnessed: HashMap<i32, Instant>,
    /// Broadcasts reach every process of a Slurm step, whatever its process group.
    in_slurm_step: bool,
}

impl Relay {
    pub fn start(in_slurm_step: bool) -> Result<Self> {
        let mut relayed = SigSet::all();
        for own in NOT_RELAYED {
            relayed.remove(own);
        }
        let (reports, report) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // SAFETY: the default disposition runs no code. Ignoring SIGCHLD would discard exit codes.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let original_mask = relayed.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let profiler = Pid::this();
        // SAFETY: the profiler has one thread.
        let forked = unsafe { fork() }.inspect_err(|_| restore(&original_mask));
        let witness = match forked.context("cannot start a process; check `ulimit -u`")? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => witness(profiler, &relayed, report.as_raw_fd()),
        };
        Ok(Self {
            original_mask,
            interrupted: None,
            relayed,
            witness,
            reports: reports.into(),
            witnessed: HashMap::new(),
            in_slurm_step,
        })
    }

    /// Sleeps until a child changes state, a signal has been dealt with, or `timeout` has passed.
    pub fn wait(&mut self, command: Pid, timeout: Duration) {
        let timeout = TimeSpec::from(timeout);
        // SAFETY: the pointers are to live values, and the kernel fills in `info`.
        let (number, sender) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let number = libc::sigtimedwait(self.relayed.as_ref(), &raw mut info, timeout.as_ref());
            (number, Pid::from_raw(info.si_pid()))
        };
        // The profiler's own failed writes raise SIGPIPE and SIGXFSZ.
        if number < 0 || number == libc::SIGCHLD || sender == Pid::this() {
            return;
        }
        // Under nohup a hang-up interrupts nothing.
        if ENDING.iter().any(|ending| *ending as i32 == number) && !is_ignored(number) {
            self.interrupted = Some(number);
        }
        let beside_witness = self.in_slurm_step || getpgid(Some(command)) == Ok(getpgrp());
        if sender != command && !(beside_witness && self.was_broadcast(number)) {
            // SAFETY: kill has no preconditions, and the command is not reaped yet.
            unsafe { libc::kill(command.as_raw(), number) };
        }
    }

    /// Notices a signal that is still waiting, once there is no command to pass it to.
    pub fn note_pending(&mut self) {
        let ending = SigSet::from_iter(ENDING);
        let at_once = TimeSpec::new(0, 0);
        // SAFETY: the pointers are to live values.
        let number =
            unsafe { libc::sigtimedwait(ending.as_ref(), std::ptr::null_mut(), at_once.as_ref()) };
        if number > 0 && !is_ignored(number) {
            self.interrupted = Some(number);
        }
    }

    fn was_broadcast(&mut self, number: i32) -> bool {
        let received = Instant::now();
        loop {
            let mut report = [0];
            while matches!(self.reports.read(&mut report), Ok(1)) {
                self.witnessed.insert(report[0].into(), Instant::now());
            }
            if self.witnessed.get(&number).is_some_and(|at| *at + BROADCAST_SPREAD > received) {
                return true;
            }
            if received.elapsed() > BROADCAST_SPREAD {
                return false;
            }
            let _ = poll(&mut [PollFd::new(self.reports.as_fd(), PollFlags::POLLIN)], 10_u8);
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // Only a witness that has not been reaped still owns its id.
        if wait::waitpid(self.witness, Some(wait::WaitPidFlag::WNOHANG))
            == Ok(wait::WaitStatus::StillAlive)
        {
            let _ = kill(self.witness, Signal::SIGKILL);
            let _ = wait::waitpid(self.witness, None);
        }
    }
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: sigaction only fills in the zeroed structure.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn witness(profiler: Pid, relayed: &SigSet, report: i32) -> ! {
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    // Under another name, so that signalling the profiler by name is not taken for a broadcast.
    let _ = prctl::set_name(c"signal-witness");
    // SAFETY: plain system calls on this process's own descriptors and a live buffer.
    unsafe {
        for stream in 0..3 {
            libc::close(stream);
        }
        while Pid::parent() == profiler {
            let number = libc::sigwaitinfo(relayed.as_ref(), std::ptr::null_mut());
            if let Ok(byte) = u8::try_from(number) {
                libc::write(report, (&raw const byte).cast(), 1);
            }
        }
        libc::_exit(0)
    }
}
