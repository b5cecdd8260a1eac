//! A request for an `fcntl` lock, and what it does to a file's locks.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::OFlags;
use virtiofsd::fuse::FileLock;

use crate::descriptors::Kept;
use crate::fail;
use crate::handles::Handle;
use crate::locks::{BYTE_IN_GUEST, EOF, Holder, Locks, READ, UNLOCK, WRITE, flock, set};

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
