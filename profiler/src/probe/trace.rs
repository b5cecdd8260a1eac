//! Counting system calls with ptrace: exact and open to any user, but too slow for a timed run.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use crate::child::Held;
use crate::signals::Relay;
use crate::tracepoints::Calls;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// A busy command never leaves the tracer idle, so signals are looked for this often as well.
const STOPS_BETWEEN_SIGNAL_CHECKS: u64 = 1024;

/// The number of the call that `pid` is entering, if it is entering one. It needs Linux 5.3.
fn entering(pid: i32) -> Option<libc::c_long> {
    // SAFETY: all zeroes is valid, and the kernel writes at most the stated size.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, pid, size_of_val(&info), &raw mut info);
        (info.op == libc::PTRACE_SYSCALL_INFO_ENTRY).then_some(info.u.entry.nr as libc::c_long)
    }
}

/// Runs the command to its end. What it leaves running stays traced until the profiler exits.
pub fn count(mut held: Held, relay: &mut Relay) -> Result<(Calls, ExitStatus)> {
    let options = Options::PTRACE_O_TRACESYSGOOD
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEEXEC;
    let command = held.pid;
    ptrace::seize(command, options)
        .map_err(|e| anyhow!("ptrace is not allowed here ({})", e.desc()))?;
    held.open_gate();
    let mut calls = Calls::default();
    let mut stops = 0;
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a live value.
        let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) };
        stops += 1;
        if pid <= 0 {
            relay.wait(command, Duration::from_secs(1));
        } else if libc::WIFSTOPPED(status) {
            resume(pid, status, &mut calls);
            if stops % STOPS_BETWEEN_SIGNAL_CHECKS == 0 {
                relay.wait(command, Duration::ZERO);
            }
        } else if Pid::from_raw(pid) == command {
            anyhow::ensure!(calls.syscalls > 1, "this kernel's ptrace is older than Linux 5.3");
            return Ok((calls, ExitStatus::from_raw(status)));
        }
    }
}

fn resume(pid: i32, status: i32, calls: &mut Calls) {
    let mut request = libc::PTRACE_SYSCALL;
    let mut deliver = 0;
    match (status >> 16, libc::WSTOPSIG(status)) {
        // Counting starts with the command's own exec.
        (libc::PTRACE_EVENT_EXEC, _) => calls.syscalls = calls.syscalls.max(1),
        (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK, _) => calls.forks += 1,
        // Job control stopped it, and it stays so until it is continued.
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => {
            request = libc::PTRACE_LISTEN;
        }
        (0, SYSCALL_STOP) if calls.syscalls > 0 => match entering(pid) {
            None | Some(libc::SYS_exit | libc::SYS_exit_group) => {}
            Some(number) => {
                calls.syscalls += 1;
                calls.futex_calls += u64::from(number == libc::SYS_futex);
            }
        },
        (0, signal) if signal != SYSCALL_STOP => deliver = signal,
        _ => {}
    }
    // SAFETY: neither request takes a pointer. It fails only if the thread has just been killed.
    unsafe { libc::ptrace(request, pid, 0_usize, deliver as usize) };
}
