//! Following every system call with ptrace: exact and open to any user, but too slow for a timed run.

use std::fs::{self, Metadata};
use std::io::{self, IsTerminal};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use super::lacks::{Call, Tracee, Watch};
use crate::child::Held;
use crate::signals::Relay;
use crate::tracepoints::Calls;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// A busy command never leaves the tracer idle, so signals are looked for this often as well.
const STOPS_BETWEEN_SIGNAL_CHECKS: u64 = 1024;

/// What a traced run has shown.
pub struct Trace {
    pub calls: Calls,
    pub watch: Watch,
    /// It read a standard input that cannot give what it gave the first run.
    pub read_spent_input: bool,
    spent_input: Option<Metadata>,
}

enum Stop {
    Entry(Call),
    /// With the result of a call that succeeded.
    Exit(Option<u64>),
}

/// Where in a system call `pid` has stopped. It needs Linux 5.3.
fn stop_of(pid: i32) -> Option<Stop> {
    // SAFETY: all zeroes is valid, the kernel writes at most the stated size, and `op` says which
    // member of the union it wrote.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, pid, size_of_val(&info), &raw mut info);
        match info.op {
            libc::PTRACE_SYSCALL_INFO_ENTRY => Some(Stop::Entry(Call {
                architecture: info.arch,
                number: info.u.entry.nr as libc::c_long,
                arguments: info.u.entry.args,
            })),
            libc::PTRACE_SYSCALL_INFO_EXIT => {
                Some(Stop::Exit((info.u.exit.is_error == 0).then_some(info.u.exit.sval as u64)))
            }
            _ => None,
        }
    }
}

impl Trace {
    pub fn new() -> Self {
        let is_stream = |input: &Metadata| {
            let kind = input.file_type();
            kind.is_fifo() || kind.is_socket() || io::stdin().is_terminal()
        };
        Self {
            calls: Calls::default(),
            watch: Watch::new(),
            read_spent_input: false,
            spent_input: fs::metadata("/proc/self/fd/0").ok().filter(is_stream),
        }
    }

    /// Runs the command to its end. What it leaves running stays traced until the profiler exits.
    pub fn run(&mut self, mut held: Held, relay: &mut Relay) -> Result<ExitStatus> {
        let options = Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXEC;
        let command = held.pid;
        ptrace::seize(command, options)
            .map_err(|e| anyhow!("ptrace is not allowed here ({})", e.desc()))?;
        held.open_gate();
        let mut stops = 0;
        loop {
            let mut status = 0;
            // SAFETY: the pointer is to a live value.
            let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) };
            stops += 1;
            if pid <= 0 {
                relay.wait(command, Duration::from_secs(1));
            } else if libc::WIFSTOPPED(status) {
                self.resume(pid, status);
                if stops % STOPS_BETWEEN_SIGNAL_CHECKS == 0 {
                    relay.wait(command, Duration::ZERO);
                }
            } else if Pid::from_raw(pid) == command {
                let saw_calls = self.calls.syscalls > 1;
                anyhow::ensure!(saw_calls, "this kernel's ptrace is older than Linux 5.3");
                return Ok(ExitStatus::from_raw(status));
            }
        }
    }

    /// Whether the command was started at all.
    pub fn has_run(&self) -> bool {
        self.calls.syscalls > 0
    }

    fn resume(&mut self, pid: i32, status: i32) {
        let mut request = libc::PTRACE_SYSCALL;
        let mut deliver = 0;
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_EXEC, _) => {
                // Counting starts with the command's own exec.
                self.calls.syscalls = self.calls.syscalls.max(1);
                self.watch.exec(Tracee(pid));
            }
            (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK, _) => self.calls.forks += 1,
            // Job control stopped it, and it stays so until it is continued.
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => {
                request = libc::PTRACE_LISTEN;
            }
            (0, SYSCALL_STOP) if self.has_run() => match stop_of(pid) {
                Some(Stop::Entry(call)) => self.enter(Tracee(pid), &call),
                Some(Stop::Exit(result)) => self.watch.leave(Tracee(pid), result),
                None => {}
            },
            (0, signal) if signal != SYSCALL_STOP => deliver = signal,
            _ => {}
        }
        // SAFETY: neither request takes a pointer. It fails only if the thread has just been killed.
        unsafe { libc::ptrace(request, pid, 0_usize, deliver as usize) };
    }

    fn enter(&mut self, tracee: Tracee, call: &Call) {
        self.watch.enter(tracee, call);
        self.calls.syscalls +=
            u64::from(!matches!(call.number, libc::SYS_exit | libc::SYS_exit_group));
        self.calls.futex_calls += u64::from(call.number == libc::SYS_futex);
        let reads = matches!(call.number, libc::SYS_read | libc::SYS_readv | libc::SYS_splice);
        if let Some(input) = self.spent_input.as_ref().filter(|_| reads && call.arguments[0] == 0) {
            let is_it = |file: Metadata| (file.dev(), file.ino()) == (input.dev(), input.ino());
            self.read_spent_input |= tracee.file(0).is_ok_and(is_it);
        }
    }
}
