//! Bounding the calls that can wait for ever, so that the process can take its signals in between.

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// Signals that Slurm sends to all of a job's processes are the process's to handle, not its twin's.
pub fn take_signals() -> nix::Result<()> {
    extern "C" fn interrupt(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(interrupt), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGALRM, &action) }?;
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGALRM);
    blocked.thread_set_mask()
}

/// Makes a call that fails with `EINTR`, or stops short, once it has waited `patience_ms`.
pub fn at_most<T>(patience_ms: Option<i64>, call: impl FnOnce() -> T) -> T {
    let Some(patience_ms) = patience_ms else { return call() };
    set_timer(patience_ms);
    let result = call();
    set_timer(0);
    result
}

/// The timer repeats, since it may first fire before the call has begun.
fn set_timer(ms: i64) {
    let period = libc::timeval { tv_sec: ms / 1000, tv_usec: ms % 1000 * 1000 };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the timer is a live value, and the old one is not asked for.
    unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0) };
}
