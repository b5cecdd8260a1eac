//! Following the process through `fork`, `execve` and its end.

use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{ForkResult, fork, pipe, read};
use rustix::rand::{GetRandomFlags, getrandom};

use super::names::Name;
use super::{Twin, refusals};
use crate::descriptors::Own;
use crate::link::Listener;
use crate::mappings::Mappings;
use crate::wire::Lack;
use crate::{program, report};

/// How long the job's first process waits for the others. What natively ends a moment after the
/// script, as `tee` does in `exec > >(tee log)`, takes longer in an enclave.
const LINGER_MS: u16 = 5000;

impl Twin {
    pub(super) fn start(&mut self, pid: i64, on_node: i64) -> nix::Result<()> {
        if self.pid == 0 {
            // The job's first process leads a group.
            self.pid = pid;
            self.meter.begin(pid, on_node, false);
            self.groups.join(pid, pid);
        }
        let mut next = self.next_program.take().ok_or(Errno::ENOEXEC)?;
        next.start.takes_turns = self.encrypts_pipes.into();
        next.start.id_offset = self.id_offset;
        next.start.is_lacking = refusals::lacking_calls();
        (self.program, self.refusal, self.mappings) = (next.path, None, Mappings::default());
        report::runs(self.program.display());
        self.response.push(bytemuck::bytes_of(&*next.start));
        self.response.push(bytemuck::cast_slice(&self.files.numbers()));
        Ok(())
    }

    pub(super) fn exec(
        &mut self,
        folder: RawFd,
        path: &Path,
        flags: i32,
        carried: &[u8],
    ) -> nix::Result<()> {
        let by_descriptor = PathBuf::from(format!("/dev/fd/{folder}"));
        let name = if path.as_os_str().is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            by_descriptor
        } else if folder >= 0 {
            by_descriptor.join(path)
        } else {
            path.into()
        };
        let Name::Node(on_node) = self.name(libc::AT_FDCWD, &name, true)? else {
            return Err(Errno::EACCES);
        };
        let (mut next, words) = program::prepare(&on_node, &name)?;
        next.start.carried = bytemuck::pod_read_unaligned(carried);
        self.next_program = Some(next);
        for word in &words {
            self.response.push(word);
            self.response.push(&[0]);
        }
        Ok(())
    }

    pub(super) fn await_signals(&mut self) -> i64 {
        let awaited;
        (self.signals_at_fork, awaited) = self.groups.before_fork(self.pid);
        awaited as i64
    }

    pub(super) fn fork(&mut self, runs_a_program: bool) -> nix::Result<Option<i64>> {
        if self.mappings.shares_memory() && !runs_a_program {
            self.stop(Lack::SharedMemory);
        }
        let ended =
            || waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().and_then(|status| status.pid());
        while let Some(twin) = ended() {
            self.children.retain(|_, child| *child != twin);
        }
        let listener = Listener::new().map_err(|_| Errno::EAGAIN)?;
        self.files.share_all();
        let (birth_heard, birth_told) = pipe()?;
        // SAFETY: a twin has one thread.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            Own::Birth.set(&birth_heard)?;
            self.newest_child = Some(child);
            self.response.push(bytemuck::bytes_of(&listener.invitation));
            return Ok(Some(0));
        }
        drop(birth_heard);
        self.children.clear();
        self.meter.forget();
        // Until the child says its id.
        self.pid = 0;
        (self.is_first, self.newest_child, self.refusal) = (false, None, None);
        let is_ready = Own::Birth.set(&birth_told).and(Own::Link.clear()).is_ok();
        if !is_ready || listener.accept().is_err() {
            std::process::exit(1);
        }
        Ok(None)
    }

    /// Both sides of a fork say the child's id. The parent goes on once the child is in its group,
    /// or dead. The child is told what that group was sent during the fork.
    pub(super) fn adopt(&mut self, pid: i64, on_node: i64) -> nix::Result<i64> {
        let mut missed = 0;
        if let Some(twin) = self.newest_child.take() {
            self.children.insert(pid, twin);
            while read(Own::Birth.fd(), &mut [0]) == Err(Errno::EINTR) {}
        } else {
            self.pid = pid;
            self.meter.begin(pid, on_node, true);
            missed = self.groups.after_fork(pid, &self.signals_at_fork);
        }
        Own::Birth.clear().map(|()| missed as i64)
    }

    /// A child's locks are gone when this returns, as they are when `wait` does.
    pub(super) fn bury(&mut self, pid: i64, was_killed: bool) -> i64 {
        if let Some(twin) = self.children.remove(&pid).filter(|_| was_killed) {
            // It has not been reaped, so the id is still its own.
            let _ = kill(twin, Signal::SIGKILL);
            let _ = waitpid(twin, None);
        }
        self.groups.remove(pid);
        self.response.push(bytemuck::bytes_of(&self.meter.add_child(pid)));
        pid
    }

    pub(super) fn tell_usage(&mut self, thread: i64) -> nix::Result<()> {
        self.response.push(bytemuck::bytes_of(&self.meter.read(thread)?));
        Ok(())
    }

    pub(super) fn join(&mut self, pid: i64, group: i64) -> nix::Result<()> {
        if pid != self.pid && !self.children.contains_key(&pid) {
            return Err(Errno::ESRCH);
        }
        self.groups.join(pid, group);
        Ok(())
    }

    /// Returns how many there are.
    pub(super) fn members(&mut self, group: i64) -> i64 {
        let group = if group == 0 { self.groups.of(self.pid) } else { group };
        let members = Vec::from_iter(self.groups.begin_signal(group));
        self.response.push(bytemuck::cast_slice(&members));
        members.len() as i64
    }

    /// Whether the process should linger.
    pub(super) fn exit(&mut self, code: i64) -> nix::Result<bool> {
        self.check_exit(code);
        self.files.close_all();
        self.mappings = Mappings::default();
        self.groups.leave(self.pid);
        self.meter.end();
        Own::Alive.clear()?;
        Ok(self.is_first && !others_end_within(0))
    }
}

/// A job's own offset for its process ids. It is above Gramine's ids, and leaves them eight digits.
pub fn id_offset() -> std::io::Result<i64> {
    const GRAMINES_IDS: u32 = 1 << 22;
    let mut random = [0; 4];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok((GRAMINES_IDS + u32::from_ne_bytes(random) % (100_000_000 - 2 * GRAMINES_IDS)).into())
}

/// Whether the others have ended.
pub fn linger() -> bool {
    let have_ended = others_end_within(LINGER_MS);
    if !have_ended {
        report::note(
            "the job left processes running, and they were ended; `wait` for those it needs",
        );
    }
    have_ended
}

fn others_end_within(ms: u16) -> bool {
    poll(&mut [PollFd::new(Own::Others.fd(), PollFlags::POLLIN)], ms) == Ok(1)
}
