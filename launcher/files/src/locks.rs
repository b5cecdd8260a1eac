//! The guest's `fcntl` locks, held on the node so that they bind everybody.
//!
//! The node sees this server as one process. So each owner in the guest gets an open file of its
//! own, and its locks are that file's OFD locks.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, io};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use virtiofsd::fuse::FileLock;

use crate::descriptors::{Kept, made};
use crate::fail;

pub const READ: u32 = libc::F_RDLCK as u32;
pub const WRITE: u32 = libc::F_WRLCK as u32;
pub const UNLOCK: u32 = libc::F_UNLCK as u32;
/// The end of a lock that has none.
pub const EOF: u64 = i64::MAX as u64;
/// The endings of the names of files that a database's users share as memory, which two kernels
/// cannot do. Each user holds a read lock on the given byte. So the guest holds that byte
/// exclusively, and its processes lock another instead. These are SQLite's index of a write-ahead
/// log (`UNIX_SHM_DMS` in os_unix.c), and LMDB's lock file (`mdb_env_excl_lock` in mdb.c).
const SHARED_MEMORY: [(&[u8], u64); 3] = [(b"-shm", 128), (b"lock.mdb", 0), (b"-lock", 0)];
pub const BYTE_IN_GUEST: u64 = 1 << 40;

/// One process's, or for OFD locks one open file's, locks on one file.
pub struct Holder {
    pub file: Kept,
    /// The handle through which it first locked.
    pub handle: u64,
    pub pid: u32,
    pub guard: Option<Kept>,
}

/// One file's locks.
pub struct Locks {
    /// By owner.
    pub holders: Mutex<HashMap<u64, Holder>>,
    pub guarded_byte: Option<u64>,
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

    pub fn note_guard(&self, holders: &HashMap<u64, Holder>) {
        self.is_guarded.store(holders.values().any(|holder| holder.guard.is_some()), Relaxed);
    }
}

impl Holder {
    /// From lines such as `lock: 1: OFDLCK ADVISORY WRITE -1 08:01:1234 0 EOF`.
    pub fn held(&self) -> Vec<FileLock> {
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

pub fn set(file: impl AsFd, lock: FileLock) -> io::Result<()> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&flock(lock))) {
        // Some file systems say this for a lock that is taken.
        Err(Errno::EACCES) => fail(libc::EAGAIN),
        result => Ok(result.map(drop)?),
    }
}

pub fn flock(lock: FileLock) -> libc::flock {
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
