//! The guest's `fcntl` locks, held on the node so that they bind everybody.
//!
//! The node sees this server as one process. So each owner in the guest gets an open file of its
//! own, and its locks are that file's OFD locks.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use virtiofsd::fuse::FileLock;

use crate::fail;
use crate::handles::Handle;

const READ: u32 = libc::F_RDLCK as u32;
const WRITE: u32 = libc::F_WRLCK as u32;
const UNLOCK: u32 = libc::F_UNLCK as u32;
/// The end of a lock that has none.
const EOF: u64 = i64::MAX as u64;
/// Each user of a write-ahead log holds a read lock on this byte of its index
/// (`UNIX_SHM_DMS` in SQLite's os_unix.c). They share the index as memory, which two kernels
/// cannot do. So the guest holds that byte exclusively, and its processes lock another instead.
const WAL_BYTE: u64 = 128;
const WAL_BYTE_IN_GUEST: u64 = 1 << 40;

/// One process's, or for OFD locks one open file's, locks on one file.
struct Holder {
    file: File,
    /// The handle through which it first locked.
    handle: u64,
    pid: u32,
    wal_guard: Option<Arc<File>>,
}

#[derive(Default)]
pub struct Locks {
    /// By node, then by owner.
    holders: Mutex<HashMap<u64, HashMap<u64, Holder>>>,
}

impl Locks {
    /// `F_SETLK`.
    pub fn set(&self, handle: &Handle, owner: u64, lock: FileLock) -> io::Result<()> {
        let mut all = self.holders.lock();
        let known = all.get(&handle.node.id).is_some_and(|holders| holders.contains_key(&owner));
        if !known && lock.type_ == UNLOCK {
            return Ok(());
        }
        let holders = all.entry(handle.node.id).or_default();
        let wal_guard = if is_wal_byte(handle, lock) && lock.type_ != UNLOCK {
            let held = holders.values().find_map(|holder| holder.wal_guard.clone());
            Some(held.map_or_else(|| guard_wal(handle), Ok)?)
        } else {
            None
        };
        let holder = match holders.entry(owner) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => {
                let file = own_file(handle)?;
                new.insert(Holder { file, handle: handle.id, pid: lock.pid, wal_guard: None })
            }
        };
        holder.wal_guard = wal_guard.or(holder.wal_guard.take());
        set(&holder.file, on_node(handle, lock))
    }

    /// `F_GETLK`. A holder outside the guest has process id 0.
    pub fn get(&self, handle: &Handle, owner: u64, lock: FileLock) -> io::Result<FileLock> {
        let all = self.holders.lock();
        let holders = all.get(&handle.node.id);
        let mut asked = flock(on_node(handle, lock));
        match holders.and_then(|holders| holders.get(&owner)) {
            Some(own) => fcntl(&own.file, FcntlArg::F_OFD_GETLK(&mut asked))?,
            // As a process, this server owns no lock, and so it is told of all.
            None => fcntl(&handle.file, FcntlArg::F_GETLK(&mut asked))?,
        };
        let start = asked.l_start as u64;
        let end = if asked.l_len == 0 { EOF } else { start + asked.l_len as u64 - 1 };
        let mut found = FileLock { start, end, type_: asked.l_type as u32, pid: 0 };
        let is_it =
            |held: &FileLock| (held.start, held.end, held.type_) == (start, end, found.type_);
        let mut others = holders.into_iter().flatten().filter(|(other, _)| **other != owner);
        if found.type_ != UNLOCK {
            let holder = others.find(|(_, holder)| holder.held().iter().any(is_it));
            found.pid = holder.map_or(0, |(_, holder)| holder.pid);
        }
        if is_wal_byte(handle, lock) {
            (found.start, found.end) = (WAL_BYTE, WAL_BYTE);
        }
        Ok(found)
    }

    /// The other owners in the guest that are in the way of a lock.
    pub fn blockers(&self, handle: &Handle, owner: u64, lock: FileLock) -> Vec<u64> {
        let conflicts = |held: &FileLock| {
            held.start <= lock.end
                && lock.start <= held.end
                && (held.type_, lock.type_) != (READ, READ)
        };
        let all = self.holders.lock();
        let holders = all.get(&handle.node.id).into_iter().flatten();
        holders
            .filter(|(other, holder)| **other != owner && holder.held().iter().any(conflicts))
            .map(|(other, _)| *other)
            .collect()
    }

    /// A process loses its locks on a file when it closes any descriptor of it.
    pub fn closed_by(&self, handle: &Handle, owner: u64) {
        self.keep(handle, |other, _| other != owner);
    }

    /// An OFD lock lasts until its file's last close.
    pub fn released(&self, handle: &Handle) {
        self.keep(handle, |_, holder| holder.handle != handle.id);
    }

    fn keep(&self, handle: &Handle, wanted: impl Fn(u64, &Holder) -> bool) {
        let mut all = self.holders.lock();
        if let Some(holders) = all.get_mut(&handle.node.id) {
            holders.retain(|owner, holder| wanted(*owner, holder));
            if holders.is_empty() {
                all.remove(&handle.node.id);
            }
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
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.file.as_raw_fd()));
        info.unwrap_or_default().lines().filter_map(parse).collect()
    }
}

impl Drop for Holder {
    /// Closing is not enough if the file is the handle's.
    fn drop(&mut self) {
        let _ = set(&self.file, FileLock { start: 0, end: EOF, type_: UNLOCK, pid: 0 });
    }
}

/// An open file for one owner, who may later lock for writing through another descriptor.
fn own_file(handle: &Handle) -> io::Result<File> {
    let both = handle.node.is_writable().then(|| handle.node.open(OFlags::RDWR).ok()).flatten();
    if let Some(file) = both.or_else(|| handle.node.open(handle.flags & OFlags::ACCMODE).ok()) {
        return Ok(file);
    }
    // Its mode may forbid opening it again.
    if handle.holds_locks.swap(true, Relaxed) {
        fail(libc::ENOLCK)
    } else {
        handle.file.try_clone()
    }
}

fn guard_wal(handle: &Handle) -> io::Result<Arc<File>> {
    let file = handle.node.open(OFlags::RDWR).or_else(|_| fail(libc::ENOLCK))?;
    set(&file, FileLock { start: WAL_BYTE, end: WAL_BYTE, type_: WRITE, pid: 0 })?;
    Ok(Arc::new(file))
}

fn is_wal_byte(handle: &Handle, lock: FileLock) -> bool {
    handle.node.is_wal_index && (lock.start, lock.end) == (WAL_BYTE, WAL_BYTE)
}

fn on_node(handle: &Handle, lock: FileLock) -> FileLock {
    let moved = FileLock { start: WAL_BYTE_IN_GUEST, end: WAL_BYTE_IN_GUEST, ..lock };
    if is_wal_byte(handle, lock) { moved } else { lock }
}

fn set(file: &File, lock: FileLock) -> io::Result<()> {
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
