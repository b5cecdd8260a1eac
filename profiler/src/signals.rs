//! Passing signals on to the command, exactly once: a broadcast has reached it already.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};
use nix::sys::time::TimeSpec;
use nix::unistd::{Pid, getpgid, getpgrp};
use teesched_common::process::Witness;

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

pub struct Relay {
    /// The mask that the profiler was started with.
    pub original_mask: SigSet,
    /// The signal that asked the run to end, if one did.
    pub interrupted: Option<i32>,
    relayed: SigSet,
    witness: Witness,
    /// Broadcasts reach every process of a Slurm step, whatever its process group.
    in_slurm_step: bool,
}

impl Relay {
    pub fn start(in_slurm_step: bool) -> Result<Self> {
        let mut relayed = SigSet::all();
        for own in NOT_RELAYED {
            relayed.remove(own);
        }
        // SAFETY: the default disposition runs no code. Ignoring SIGCHLD would discard exit codes.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let original_mask = relayed.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let witness = Witness::start(&relayed)
            .inspect_err(|_| restore(&original_mask))
            .context("cannot start a process; check `ulimit -u`")?;
        Ok(Self { original_mask, interrupted: None, relayed, witness, in_slurm_step })
    }

    /// Sleeps until a child changes state, a signal has been dealt with, or `timeout` has passed.
    pub fn wait(&mut self, command: Option<Pid>, timeout: Duration) {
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
        let Some(command) = command else { return };
        let beside_witness = self.in_slurm_step || getpgid(Some(command)) == Ok(getpgrp());
        if sender != command && !(beside_witness && self.witness.saw(number)) {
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
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: sigaction only fills in the zeroed structure.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
