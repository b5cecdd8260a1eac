//! The guest's `fcntl` locks, held on the node so that they bind everybody.
//!
//! The node sees this server as one process. So each owner in the guest gets an open file of its
//! own, and its locks are that file's OFD locks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, io};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use virtiofsd::fuse::FileLock;

use crate::descriptors::{Kept, made};
use crate::fail;
use crate::handles::Handle;

const READ: u32 = libc::F_RDLCK as u32;
const WRITE: u32 = libc::F_WRLCK as u32;
const UNLOCK: u32 = libc::F_UNLCK as u32;
/// The end of a lock that has none.
const EOF: u64 = i64::MAX as u64;
/// The endings of the names of files that a database's users share as memory, which two kernels
/// cannot do. Each user holds a read lock on the given byte. So the guest holds that byte
/// exclusively, and its processes lock another instead. These are SQLite's index of a write-ahead
/// log (`UNIX_SHM_DMS` in os_unix.c), and LMDB's lock file (`mdb_env_excl_lock` in mdb.c).
const SHARED_MEMORY: [(&[u8], u64); 3] = [(b"-shm", 128), (b"lock.mdb", 0), (b"-lock", 0)];
const BYTE_IN_GUEST: u64 = 1 << 40;

/// One process's, or for OFD locks one open file's, locks on one file.
struct Holder {
    file: Kept,
    /// The handle through which it first locked.
    handle: u64,
    pid: u32,
    guard: Option<Kept>,
}

/// One file's locks.
pub struct Locks {
    /// By owner.
    holders: Mutex<HashMap<u64, Holder>>,
    guarded_byte: Option<u64>,
    is_guarded: AtomicBool,
}

impl Locks {
    pub fn for_file(name: &CStr) -> Self {
        let known = SHARED_MEMORY.iter().find(|(ending, _)| name.to_bytes().ends_with(ending));
        let guarded_byte = known.map(|(_, byte)| *byte);
        Self { holders: Mutex::default(), guarded_byte, is_guarded: false.into() }
    }

    /// Whether the file is a database's shared memory, which nobody outside the guest can be using.
    pub fn keep_others_out(&self) -> bool {
        self.is_guarded.load(Relaxed)
    }

    pub fn has_holder(&self, wanted: impl Fn(u64, u64) -> bool) -> bool {
        self.holders.lock().iter().any(|(owner, holder)| wanted(*owner, holder.handle))
    }

    /// Ends the locks of each owner that is `unwanted`, given the handle that it first used.
    pub fn end(&self, unwanted: impl Fn(u64, u64) -> bool) {
        let mut holders = self.holders.lock();
        holders.retain(|owner, holder| !unwanted(*owner, holder.handle));
        self.note_guard(&holders);
    }

    fn note_guard(&self, holders: &HashMap<u64, Holder>) {
        self.is_guarded.store(holders.values().any(|holder| holder.guard.is_some()), Relaxed);
    }
}

/// A request to lock, to unlock or to test.
#[derive(Clone)]
pub struct Wish {
    pub handle: Arc<Handle>,
    pub owner: u64,
    pub lock: FileLock,
    pub blocks: bool,
}

impl Wish {
    /// Whether it may let others in.
    pub fn may_release(&self) -> bool {
        self.lock.type_ != WRITE && self.locks().has_holder(|owner, _| owner == self.owner)
    }

    pub fn acquires(&self) -> bool {
        self.lock.type_ != UNLOCK
    }

    fn locks(&self) -> &Locks {
        &self.handle.node.locks
    }

    /// `F_SETLK`.
    pub fn grant(&self) -> io::Result<()> {
        let (lock, mut holders) = (self.lock, self.locks().holders.lock());
        if !self.acquires() && !holders.contains_key(&self.owner) {
            return Ok(());
        }
        let covers = |byte| (lock.start..=lock.end).contains(&byte) && lock.start != lock.end;
        // It would wait for the guest's own guard. Neither database takes such a lock.
        if self.acquires()
            && self.locks().keep_others_out()
            && self.locks().guarded_byte.is_some_and(covers)
        {
            return fail(libc::ENOLCK);
        }
        let guard = if self.is_guarded_byte() && self.acquires() {
            let held = holders.values().find_map(|holder| holder.guard.clone());
            Some(held.map_or_else(|| self.guard(), Ok)?)
        } else {
            None
        };
        let holder = match holders.entry(self.owner) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let file = own_file(&self.handle)?;
                new.insert(Holder { file, handle: self.handle.id, pid: lock.pid, guard: None })
            }
        };
        set(holder.file.lend(), self.on_node())?;
        let moved = self.on_node();
        if guard.is_some() || (moved.start..=moved.end).contains(&BYTE_IN_GUEST) && !self.acquires()
        {
            holder.guard = guard;
            self.locks().note_guard(&holders);
        }
        Ok(())
    }

    /// `F_GETLK`. A holder outside the guest has process id 0.
    pub fn test(&self) -> io::Result<FileLock> {
        let (holders, mut asked) = (self.locks().holders.lock(), flock(self.on_node()));
        match holders.get(&self.owner) {
            Some(own) => fcntl(own.file.lend(), FcntlArg::F_OFD_GETLK(&mut asked))?,
            // As a process, this server owns no lock, and so it is told of all.
            None => fcntl(self.handle.file.lend(), FcntlArg::F_GETLK(&mut asked))?,
        };
        let start = asked.l_start as u64;
        let end = if asked.l_len == 0 { EOF } else { start + asked.l_len as u64 - 1 };
        let mut found = FileLock { start, end, type_: asked.l_type as u32, pid: 0 };
        let is_it =
            |held: &FileLock| (held.start, held.end, held.type_) == (start, end, found.type_);
        let mut others = holders.iter().filter(|(other, _)| **other != self.owner);
        if found.type_ != UNLOCK {
            let holder = others.find(|(_, holder)| holder.held().iter().any(is_it));
            found.pid = holder.map_or(0, |(_, holder)| holder.pid);
        }
        if self.is_guarded_byte() {
            (found.start, found.end) = (self.lock.start, self.lock.end);
        }
        Ok(found)
    }

    /// The other owners in the guest that are in its way.
    pub fn blockers(&self) -> Vec<u64> {
        let lock = self.lock;
        let conflicts = |held: &FileLock| {
            held.start <= lock.end
                && lock.start <= held.end
                && (held.type_, lock.type_) != (READ, READ)
        };
        let holders = self.locks().holders.lock();
        holders
            .iter()
            .filter(|(other, holder)| **other != self.owner && holder.held().iter().any(conflicts))
            .map(|(other, _)| *other)
            .collect()
    }

    fn is_guarded_byte(&self) -> bool {
        self.locks().guarded_byte == Some(self.lock.start) && self.lock.start == self.lock.end
    }

    fn on_node(&self) -> FileLock {
        let moved = FileLock { start: BYTE_IN_GUEST, end: BYTE_IN_GUEST, ..self.lock };
        if self.is_guarded_byte() { moved } else { self.lock }
    }

    fn guard(&self) -> io::Result<Kept> {
        let file = self.handle.node.open(OFlags::RDWR).or_else(|_| fail(libc::ENOLCK))?;
        match set(&file, FileLock { type_: WRITE, ..self.lock }) {
            // On the node it would not have had to wait, and here it might for good.
            Err(_) if self.blocks && self.lock.type_ == READ => fail(libc::ENOLCK),
            outcome => outcome.map(|()| Kept::new(file)),
        }
    }
}

impl Holder {
    /// From lines such as `lock: 1: OFDLCK ADVISORY WRITE -1 08:01:1234 0 EOF`.
    fn held(&self) -> Vec<FileLock> {
        let parse = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["lock:", _, "OFDLCK", _, kind, _, _, start, end] => Some(FileLock {
                start: start.parse().ok()?,
                end: end.parse().unwrap_or(EOF),
                type_: if kind == "READ" { READ } else { WRITE },
                pid: self.pid,
            }),
            _ => None,
        };
        let file = self.file.lend();
        let info = made(fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())));
        info.unwrap_or_default().lines().filter_map(parse).collect()
    }
}

impl Drop for Holder {
    /// Closing is not enough if the file is the handle's.
    fn drop(&mut self) {
        let _ = set(self.file.lend(), FileLock { start: 0, end: EOF, type_: UNLOCK, pid: 0 });
    }
}

/// An open file for one owner, who may later lock for writing through another descriptor.
fn own_file(handle: &Handle) -> io::Result<Kept> {
    let both = handle.node.is_writable().then(|| handle.node.open(OFlags::RDWR).ok()).flatten();
    if let Some(file) = both.or_else(|| handle.node.open(handle.flags & OFlags::ACCMODE).ok()) {
        return Ok(Kept::new(file));
    }
    // Its mode may forbid opening it again.
    if handle.holds_locks.swap(true, Relaxed) {
        fail(libc::ENOLCK)
    } else {
        Ok(handle.file.clone())
    }
}

fn set(file: impl AsFd, lock: FileLock) -> io::Result<()> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&flock(lock))) {
        // Some file systems say this for a lock that is taken.
        Err(Errno::EACCES) => fail(libc::EAGAIN),
        result => Ok(result.map(drop)?),
    }
}

fn flock(lock: FileLock) -> libc::flock {
    libc::flock {
        l_type: lock.type_ as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.start as i64,
        l_len: if lock.end >= EOF {
            0
        } else {
            (lock.end.wrapping_sub(lock.start) as i64).saturating_add(1)
        },
        l_pid: 0,
    }
}
