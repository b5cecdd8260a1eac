//! Following a repeat with ptrace, so that the guard sees its calls and no process ends unnoticed.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::ptrace::{self, Options};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::guard::Guard;
use super::processes::Processes;
use super::thread::Thread;
use super::tracee::{Stop, Tracee};
use super::verdict::{Change, Refusal, Stopped};
use super::{Ended, Observer};
use crate::child::Held;
use crate::procfs::Io;
use crate::signals::Relay;
use crate::tree::Usage;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// A busy command never leaves the tracer idle, so other things are looked after this often too.
const STOPS_BETWEEN_PAUSES: u64 = 1024;
/// A process that waits in the kernel may never end.
const TIME_TO_DIE: Duration = Duration::from_secs(5);

pub struct Tracer<'a, O> {
    guard: Guard,
    observer: &'a mut O,
    command: Pid,
    threads: FxHashMap<i32, Thread>,
    /// Threads that were heard of before their parents told of them.
    early: FxHashSet<i32>,
    processes: Processes,
    used: Usage,
    has_started: bool,
    exit: Option<(ExitStatus, Instant)>,
}

impl<'a, O: Observer> Tracer<'a, O> {
    /// Runs the command to its end, and leaves none of its processes behind.
    pub fn run(
        mut held: Held,
        guard: Guard,
        observer: &'a mut O,
        relay: &mut Relay,
    ) -> Result<Ended> {
        let options = Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACESECCOMP
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_EXITKILL;
        ptrace::seize(held.pid, options).map_err(|e| {
            anyhow!(
                "the command is not repeated, since ptrace is not allowed here ({}); probe it on \
                 another machine",
                e.desc()
            )
        })?;
        let mut tracer = Self {
            guard,
            observer,
            command: held.pid,
            threads: FxHashMap::default(),
            early: FxHashSet::default(),
            processes: Processes::default(),
            used: Usage::default(),
            has_started: false,
            exit: None,
        };
        tracer.welcome(held.pid.as_raw());
        held.open_gate();
        let exit = tracer.follow(relay);
        let signals = std::mem::take(&mut tracer.guard.signals);
        let processes = Processes { signals, ..std::mem::take(&mut tracer.processes) };
        tracer.kill(relay);
        let exit = exit?;
        if let Some(errno) = (!tracer.has_started).then(|| held.failure()).flatten() {
            bail!("a repeat could not start ({}); it needs seccomp, and its program", errno.desc());
        }
        let Guard { shadow, leftovers, .. } = &tracer.guard;
        Ok(Ended {
            exit,
            processes,
            used: tracer.used,
            leftovers: leftovers.found(shadow),
            remade: shadow.remade(),
        })
    }

    fn follow(&mut self, relay: &mut Relay) -> Result<ExitStatus> {
        loop {
            let mut is_idle = false;
            for _ in 0..STOPS_BETWEEN_PAUSES {
                let Some((pid, status)) = self.next_event() else {
                    is_idle = true;
                    break;
                };
                if libc::WIFSTOPPED(status) {
                    self.stopped(Tracee(pid), status)?;
                }
            }
            self.guard.streams.drain();
            let pause = self.observer.look_after()?;
            if let Some((exit, since)) = self.exit {
                let mut left = self.processes.running.values();
                if !left.any(|process| self.observer.awaits(process, since.elapsed())) {
                    return Ok(exit);
                }
            }
            // Once the command has been reaped, its id may be another's.
            let target = self.exit.is_none().then_some(self.command);
            relay.wait(target, if is_idle { pause } else { Duration::ZERO });
            ensure!(relay.interrupted.is_none(), "the run was interrupted");
        }
    }

    /// No thread is resumed, so a call that was refused is never made.
    fn kill(&mut self, relay: &mut Relay) {
        let started = Instant::now();
        loop {
            while let Some((pid, status)) = self.next_event() {
                if libc::WIFSTOPPED(status) {
                    self.threads.entry(pid).or_default();
                }
            }
            if self.threads.is_empty() || started.elapsed() > TIME_TO_DIE {
                return;
            }
            for pid in self.threads.keys() {
                let _ = kill(Pid::from_raw(*pid), Signal::SIGKILL);
            }
            relay.wait(None, Duration::from_millis(5));
        }
    }

    /// The next thread that has stopped or ended, with its status.
    fn next_event(&mut self) -> Option<(i32, i32)> {
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        // SAFETY: all zeroes is valid, and the kernel fills it in.
        let (pid, has_stopped) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_ALL, 0, &raw mut info, flags);
            (info.si_pid(), info.si_code == libc::CLD_TRAPPED)
        };
        if pid == 0 {
            return None;
        }
        // SAFETY: all zeroes is a valid rusage.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        let mut collect = || {
            let (mut status, flags) = (0, libc::WNOHANG | libc::__WALL);
            // SAFETY: the pointers are to live values.
            let found = unsafe { libc::wait4(pid, &raw mut status, flags, &raw mut usage) };
            (found == pid).then_some(status)
        };
        let status = if has_stopped || !self.guard.processes.contains(&pid) {
            collect()?
        } else {
            add_reaped(&mut self.used, collect)?
        };
        if !libc::WIFSTOPPED(status) {
            let largest_mib = &mut self.used.largest_resident_mib;
            *largest_mib = largest_mib.max(usage.ru_maxrss as f64 / 1024.0);
            self.threads.remove(&pid);
            self.processes.end(pid, ExitStatus::from_raw(status));
            if pid == self.command.as_raw() {
                self.exit.get_or_insert((ExitStatus::from_raw(status), Instant::now()));
            }
        }
        Some((pid, status))
    }

    fn welcome(&mut self, pid: i32) {
        self.threads.insert(pid, Thread::default());
        self.guard.processes.insert(pid);
        if Tracee(pid).process().is_none_or(|process| process == pid) {
            self.processes.start(pid, Tracee(pid).parent().unwrap_or(0));
        } else {
            self.processes.threads += 1;
        }
    }

    /// After an error the thread stays stopped.
    fn stopped(&mut self, tracee: Tracee, status: i32) -> Result<()> {
        let pid = Pid::from_raw(tracee.0);
        if !self.threads.contains_key(&tracee.0) {
            self.early.insert(tracee.0);
            self.welcome(tracee.0);
        }
        let (mut request, mut deliver) = (None, 0);
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_EXEC, _) => {
                // A thread that calls exec takes over the id of its process.
                self.threads.remove(&ptrace::getevent(pid).map_or(0, |former| former as i32));
                self.threads.insert(tracee.0, Thread::default());
                if let Some(process) = self.processes.running.get_mut(&tracee.0) {
                    process.exec(self.observer.program(tracee), &tracee.words_of_command());
                }
                self.has_started = true;
                self.observer.exec(tracee);
            }
            (event @ libc::PTRACE_EVENT_FORK..=libc::PTRACE_EVENT_CLONE, _) => {
                let child = ptrace::getevent(pid).ok().map(|child| child as i32);
                if let Some(child) = child.filter(|child| !self.early.remove(child)) {
                    self.welcome(child);
                }
                if event != libc::PTRACE_EVENT_CLONE {
                    self.observer.fork();
                }
            }
            // Job control stopped it, and it stays so until it is continued.
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => {
                request = Some(libc::PTRACE_LISTEN);
            }
            (libc::PTRACE_EVENT_SECCOMP, _) | (0, SYSCALL_STOP) => self.in_call(tracee)?,
            (0, signal) => {
                // The kernel would write the core among the real files.
                tracee.forbid_core();
                deliver = signal;
            }
            _ => {}
        }
        let is_in_a_call = self.threads.get(&tracee.0).is_some_and(Thread::is_in_a_call);
        let sees_next = is_in_a_call || (O::SEES_EVERY_CALL && self.has_started);
        let request =
            request.unwrap_or(if sees_next { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT });
        // SAFETY: no such request takes a pointer. It fails only if the thread has just been killed.
        unsafe { libc::ptrace(request, tracee.0, 0_usize, deliver as usize) };
        Ok(())
    }

    fn in_call(&mut self, tracee: Tracee) -> Result<()> {
        let thread = self.threads.entry(tracee.0).or_default();
        match tracee.stop() {
            // The filter stops a call once more, after it has been seen at its entry.
            Ok(Stop::Entry(_)) if thread.is_in_a_call() => {}
            Ok(Stop::Entry(call)) => {
                let sees_exit = O::SEES_EVERY_CALL && self.has_started;
                let decided = self.guard.decide(tracee, &call);
                let made = match decided
                    .and_then(|change| thread.enter(tracee, &call, change, sees_exit))
                {
                    Ok(made) => made,
                    Err(Refusal::Stop(stopped)) => return Err(stopped.into()),
                    Err(Refusal::Return(result)) => {
                        let (number, result) = (Some(libc::SYS_getpid), Some(result));
                        let harmless = Change { number, result, ..Change::default() };
                        // It fails only if the thread has just been killed.
                        thread.enter(tracee, &call, harmless, sees_exit).unwrap_or(None)
                    }
                };
                if let Some(made) = made.filter(|_| self.has_started) {
                    self.observer.enter(tracee, &made);
                }
            }
            Ok(Stop::Exit(given)) => {
                check_room(tracee, given)?;
                if let Some(result) = thread.leave(tracee, given)? {
                    self.observer.leave(tracee, u64::try_from(result).ok(), &self.guard.shadow);
                }
            }
            Err(nix::Error::ESRCH) => {}
            Err(_) => bail!(
                "the command is not repeated, since this kernel's ptrace is older than Linux 5.3; \
                 probe it on another machine"
            ),
        }
        Ok(())
    }
}

/// A program whose copies do not fit may fail where no exit code shows it.
fn check_room(tracee: Tracee, result: i64) -> Result<(), Stopped> {
    let is_dev_full = || {
        let fd = ptrace::getregs(Pid::from_raw(tracee.0)).map(|registers| registers.rdi);
        fd.is_ok_and(|fd| tracee.file(fd).is_ok_and(|file| file.file_type().is_char_device()))
    };
    if ![libc::ENOSPC, libc::EDQUOT].map(|errno| -i64::from(errno)).contains(&result)
        || is_dev_full()
    {
        return Ok(());
    }
    let remedy = "set TMPDIR to a directory with room for all that the command writes";
    Err(Stopped::new(tracee, "runs out of room for the copies of its files", remedy))
}

/// Adds what the kernel hands on to the profiler during `reap`: nothing for a process that has
/// another parent, which gets it instead.
fn add_reaped<T>(used: &mut Usage, reap: impl FnOnce() -> T) -> T {
    let times = || {
        let all = getrusage(UsageWho::RUSAGE_CHILDREN);
        all.map_or([0; 2], |all| [all.user_time(), all.system_time()].map(|t| t.num_microseconds()))
    };
    let before = times();
    let (result, io) = Io::inherited_during(reap);
    let [user_s, system_s] = [0, 1].map(|kind| (times()[kind] - before[kind]) as f64 / 1e6);
    used.user_s += user_s;
    used.system_s += system_s;
    used.add_io(io);
    result
}
