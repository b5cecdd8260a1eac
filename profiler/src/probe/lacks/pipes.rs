//! Whether processes share an end of a pipe, which Gramine's encrypted pipes do not allow.

use std::io;
use std::os::unix::fs::MetadataExt;

use rustc_hash::FxHashMap;

use crate::repeat::Tracee;

/// A pipe's inode number, and whether this is its writing end.
type End = (u64, bool);

#[derive(Default)]
pub struct Pipes {
    pub are_shared: bool,
    /// The ends of the pipes that the job made, and the process that has used each.
    users: FxHashMap<End, Option<i32>>,
    /// By process and descriptor: a pipe that may have held more than the last read took.
    half_read: FxHashMap<(i32, u64), u64>,
    /// Each thread's process.
    processes: FxHashMap<i32, i32>,
}

impl Pipes {
    /// `fds` is where `pipe` has put its two descriptors.
    pub fn made(&mut self, tracee: Tracee, fds: u64) -> io::Result<()> {
        let inode = tracee.file(tracee.words::<1>(fds)?[0])?.ino();
        self.users.extend([((inode, false), None), ((inode, true), None)]);
        Ok(())
    }

    pub fn are_of_interest(&self) -> bool {
        !self.are_shared && !self.users.is_empty()
    }

    /// `took_all` says whether the call moved as much as it asked to.
    pub fn used(
        &mut self,
        tracee: Tracee,
        fd: u64,
        writes: bool,
        took_all: bool,
    ) -> io::Result<()> {
        let Some(inode) = tracee.pipe(fd)? else { return Ok(()) };
        let process = self.process(tracee);
        let Some(user) = self.users.get_mut(&(inode, writes)) else { return Ok(()) };
        self.are_shared |= *user.get_or_insert(process) != process;
        if took_all && !writes {
            self.half_read.insert((process, fd), inode);
        } else {
            self.half_read.remove(&(process, fd));
        }
        Ok(())
    }

    /// Gramine cannot copy a session in the middle of a record.
    pub fn forks(&mut self, tracee: Tracee) {
        let own = self.process(tracee);
        let is_open = |fd, inode| tracee.pipe(fd).is_ok_and(|pipe| pipe == Some(inode));
        self.half_read.retain(|&(process, fd), inode| process != own || is_open(fd, *inode));
        self.are_shared |= self.half_read.keys().any(|(process, _)| *process == own);
    }

    fn process(&mut self, tracee: Tracee) -> i32 {
        *self.processes.entry(tracee.0).or_insert_with(|| tracee.process().unwrap_or(tracee.0))
    }
}
