//! A twin's descriptors. It holds each of its process's files under the process's own number.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FcntlArg, fcntl};
use nix::sys::stat::fstat;

use crate::wire::{FIRST_RESERVED, PROGRAM_FD};

/// The twin's own descriptors, by their distance from [`FIRST_RESERVED`].
#[derive(Clone, Copy)]
pub enum Own {
    Link,
    Log,
    /// A pipe's writing end, which every twin holds while it lives.
    Alive,
    /// Its reading end.
    Others,
    /// Something that no path can open again.
    Filler,
    /// During a fork, an end of a pipe that the child's twin closes once the child is in its group.
    Birth,
    Program = (PROGRAM_FD - FIRST_RESERVED) as isize,
    Interpreter,
}

impl Own {
    pub fn number(self) -> RawFd {
        FIRST_RESERVED + self as RawFd
    }

    pub fn fd(self) -> BorrowedFd<'static> {
        borrow(self.number())
    }

    pub fn set(self, to: &impl AsRawFd) -> nix::Result<()> {
        // SAFETY: nothing else uses a reserved number.
        Errno::result(unsafe { libc::dup2(to.as_raw_fd(), self.number()) }).map(drop)
    }

    pub fn clear(self) -> nix::Result<()> {
        self.set(&Self::Filler.fd())
    }
}

pub fn borrow(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: a twin has one thread, and uses the value at once. The kernel refuses a closed number.
    unsafe { BorrowedFd::borrow_raw(number) }
}

/// Where a relative path starts. An absolute one may come with any number.
pub fn folder_at(number: RawFd) -> BorrowedFd<'static> {
    if number < 0 { AT_FDCWD } else { borrow(number) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A file or directory, on which no call waits.
    Stored,
    /// A file that Gramine must read, because it checks the content.
    Trusted,
    /// A pipe, socket or terminal.
    Stream,
}

impl Kind {
    pub fn of(number: RawFd) -> nix::Result<Self> {
        Ok(match fstat(borrow(number))?.st_mode & libc::S_IFMT {
            libc::S_IFREG | libc::S_IFDIR => Self::Stored,
            _ => Self::Stream,
        })
    }
}

#[derive(Clone)]
struct Descriptor {
    kind: Kind,
    /// Held by it and its copies, until another process may have one too.
    unshared: Option<Rc<()>>,
}

#[derive(Default)]
pub struct Descriptors(BTreeMap<RawFd, Descriptor>);

impl Descriptors {
    pub fn kind(&self, number: RawFd) -> nix::Result<Kind> {
        self.0.get(&number).map(|descriptor| descriptor.kind).ok_or(Errno::EBADF)
    }

    /// Whether no other descriptor, here or elsewhere, has the same position.
    pub fn is_private(&self, number: RawFd) -> bool {
        let unshared = self.0.get(&number).and_then(|descriptor| descriptor.unshared.as_ref());
        unshared.is_some_and(|holders| Rc::strong_count(holders) == 1)
    }

    pub fn share_all(&mut self) {
        self.0.values_mut().for_each(|descriptor| descriptor.unshared = None);
    }

    pub fn numbers(&self) -> Vec<RawFd> {
        self.0.keys().copied().collect()
    }

    pub fn insert(&mut self, number: RawFd, kind: Kind) {
        self.0.insert(number, Descriptor { kind, unshared: Some(Rc::default()) });
    }

    /// Makes `number` the lowest free one, so that the next file gets it. Opening a file elsewhere
    /// and moving it would not do: closing any descriptor of a file drops the process's locks on it.
    pub fn make_next(&mut self, number: RawFd) -> nix::Result<()> {
        let _ = self.close(number);
        while fcntl(Own::Filler.fd(), FcntlArg::F_DUPFD(0))? < number {}
        nix::unistd::close(number)
    }

    pub fn duplicate(&mut self, number: RawFd, new: RawFd) -> nix::Result<()> {
        let copy = self.0.get(&number).ok_or(Errno::EBADF)?.clone();
        // SAFETY: the shim never names a reserved number.
        Errno::result(unsafe { libc::dup2(number, new) })?;
        self.0.insert(new, copy);
        Ok(())
    }

    pub fn close(&mut self, number: RawFd) -> nix::Result<()> {
        self.0.remove(&number);
        nix::unistd::close(number)
    }

    /// As at the end of a process, which learns of no error.
    pub fn close_all(&mut self) {
        for number in self.numbers() {
            let _ = self.close(number);
        }
    }
}
