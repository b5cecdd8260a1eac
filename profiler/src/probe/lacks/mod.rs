//! Finding, among the system calls of a traced run, what an enclave lacks.
//!
//! A call's arguments are read as it starts, and it counts only if it then succeeds: what fails
//! natively is nothing that the job relies on. A call that would reach outside the repeat is never
//! made, so the guard that refuses it names its lack.

mod files;
mod pipes;
mod programs;
mod sockets;

use std::fs::{self, Metadata};
use std::io;

use rustc_hash::FxHashMap;
use teesched_common::enclave;
use teesched_common::profile::{Facility, Lack};

use self::pipes::Pipes;
use crate::repeat::{Call, Shadow, Tracee};

const NEW_NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWTIME;

/// A lack and its detail, before it is known whose it is.
type Use = (Facility, Option<&'static str>);

/// What a call under way will have done if it succeeds.
enum Pending {
    Use(Use),
    /// The file that it maps shared, for writing.
    Map(u64),
    Open {
        flags: i32,
    },
    Exec(Metadata),
    /// Where the two descriptors go.
    Pipe(u64),
    Transfer {
        fd: u64,
        writes: bool,
        size: u64,
    },
}

#[derive(Default)]
pub struct Watch {
    pub lacks: Vec<Lack>,
    /// A program that the tracer could not look into, if there was one.
    pub unseen: Option<String>,
    /// By thread.
    pending: FxHashMap<i32, Pending>,
    pub pipes: Pipes,
    /// Until a process has mapped shared memory, a fork needs no look at its mappings.
    has_shared_mappings: bool,
}

impl Watch {
    pub fn enter(&mut self, tracee: Tracee, call: &Call) {
        self.pending.remove(&tracee.0);
        if call.number == libc::SYS_ptrace {
            // It fails under our own tracing, whatever it would have done.
            self.note(tracee, (Facility::Ptrace, None));
        } else {
            let intent = self.intent(tracee, call);
            if let Some(pending) = self.seen(tracee, intent) {
                self.pending.insert(tracee.0, pending);
            }
        }
    }

    /// The thread's call has ended, with this result if it succeeded.
    pub fn leave(&mut self, tracee: Tracee, result: Option<u64>, shadow: &Shadow) {
        let Some((pending, result)) = self.pending.remove(&tracee.0).zip(result) else { return };
        let look = match pending {
            Pending::Use(found) => Ok(Some(found)),
            Pending::Map(fd) => files::mapped(tracee, fd, shadow),
            Pending::Open { flags } => files::opened(tracee, result, flags),
            Pending::Pipe(fds) => self.pipes.made(tracee, fds).map(|()| None),
            Pending::Transfer { fd, writes, size } => {
                self.pipes.used(tracee, fd, writes, result == size).map(|()| None)
            }
            Pending::Exec(_) => Ok(None),
        };
        if let Some(found) = self.seen(tracee, look) {
            self.note(tracee, found);
        }
    }

    /// The thread has become another program.
    pub fn exec(&mut self, tracee: Tracee) {
        let asked = match self.pending.remove(&tracee.0) {
            Some(Pending::Exec(file)) => Some(file),
            _ => None,
        };
        if let Some(what) = self.seen(tracee, programs::needs(tracee, asked.as_ref())) {
            self.note(tracee, (what, None));
        }
    }

    fn intent(&mut self, tracee: Tracee, call: &Call) -> io::Result<Option<Pending>> {
        let [first, second, third, fourth, fifth, _] = call.arguments;
        let open = |flags: u64| Ok(Some(Pending::Open { flags: flags as i32 }));
        let found = match call.number {
            libc::SYS_read | libc::SYS_write | libc::SYS_readv | libc::SYS_writev => {
                let writes = [libc::SYS_write, libc::SYS_writev].contains(&call.number);
                let transfer = Pending::Transfer { fd: first, writes, size: third };
                return Ok(self.pipes.are_of_interest().then_some(transfer));
            }
            libc::SYS_pipe | libc::SYS_pipe2 => return Ok(Some(Pending::Pipe(first))),
            libc::SYS_open => return open(second),
            libc::SYS_creat => return open(libc::O_CREAT as u64),
            libc::SYS_openat => return open(third),
            libc::SYS_execve => {
                return Ok(fs::metadata(tracee.path_at(first)?).ok().map(Pending::Exec));
            }
            libc::SYS_sendmsg => sockets::sending(tracee, second, 1)?,
            libc::SYS_sendmmsg => sockets::sending(tracee, second, (third as u32).into())?,
            libc::SYS_socket if !sockets::is_ordinary(first as i32, second as i32) => {
                Some((Facility::SystemCall, Some("socket")))
            }
            libc::SYS_socketpair if !sockets::is_stream(second as i32) => {
                Some((Facility::SystemCall, Some("socketpair")))
            }
            libc::SYS_unshare if first as i32 & NEW_NAMESPACES != 0 => {
                Some((Facility::Namespaces, None))
            }
            libc::SYS_fork => self.cloning(tracee, 0)?,
            libc::SYS_vfork => self.cloning(tracee, libc::CLONE_VFORK)?,
            // The lowest byte is the signal for the parent.
            libc::SYS_clone => self.cloning(tracee, first as i32 & !libc::CSIGNAL)?,
            libc::SYS_clone3 => self.cloning(tracee, tracee.words::<1>(first)?[0] as i32)?,
            libc::SYS_mmap if fourth as i32 & libc::MAP_SHARED != 0 => {
                // A mapping of /dev/zero is anonymous too.
                let is_anonymous =
                    fourth as i32 & libc::MAP_ANONYMOUS != 0 || !tracee.file(fifth)?.is_file();
                self.has_shared_mappings |= is_anonymous;
                let writes_a_file = !is_anonymous && third as i32 & libc::PROT_WRITE != 0;
                return Ok(writes_a_file.then_some(Pending::Map(fifth)));
            }
            libc::SYS_kill if (libc::SIGSTOP..=libc::SIGTTOU).contains(&(second as i32)) => {
                Some((Facility::SystemCall, Some("kill")))
            }
            libc::SYS_prlimit64 if third != 0 => {
                let is_ignored = [libc::RLIMIT_CPU, libc::RLIMIT_AS].contains(&(second as u32));
                let limits = is_ignored && tracee.words::<1>(third)?[0] != libc::RLIM_INFINITY;
                limits.then_some((Facility::SystemCall, Some("setrlimit")))
            }
            // All ones only asks.
            libc::SYS_personality if first as u32 != u32::MAX => {
                Some((Facility::SystemCall, Some("personality")))
            }
            number => enclave::lacking_call(number)
                .map(|(what, name)| (what, (what == Facility::SystemCall).then_some(name))),
        };
        Ok(found.map(Pending::Use))
    }

    fn cloning(&mut self, tracee: Tracee, flags: i32) -> io::Result<Option<Use>> {
        if flags & NEW_NAMESPACES != 0 {
            return Ok(Some((Facility::Namespaces, None)));
        }
        if flags & libc::CLONE_THREAD == 0 {
            self.pipes.forks(tracee);
        }
        let forks = flags & (libc::CLONE_VM | libc::CLONE_VFORK) == 0;
        let shares = forks && self.has_shared_mappings && tracee.shares_anonymous_memory()?;
        Ok(shares.then_some((Facility::SharedMemory, Some("mmap"))))
    }

    /// What a look into the thread found. Other errors than a refusal mean that the call will fail
    /// as well, or that the thread has been killed.
    fn seen<T>(&mut self, tracee: Tracee, look: io::Result<Option<T>>) -> Option<T> {
        look.unwrap_or_else(|error| {
            let is_refusal =
                matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS));
            if is_refusal && self.unseen.is_none() {
                self.unseen = Some(tracee.program().unwrap_or_else(|| "a program".into()));
            }
            None
        })
    }

    fn note(&mut self, tracee: Tracee, (what, detail): Use) {
        let program = tracee.program();
        if !program.as_ref().zip(detail).is_some_and(|(by, call)| does_without(by, call)) {
            Lack::new(what, detail, program.as_deref()).add_to(&mut self.lacks);
        }
    }
}

/// Whether this program is known to go on without a call that others need: `tail -f` polls.
fn does_without(program: &str, call: &str) -> bool {
    (program, call) == ("tail", "inotify_add_watch")
}
