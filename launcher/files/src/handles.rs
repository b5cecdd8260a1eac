//! The guest's open files. Each has one open file on the node.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use virtiofsd::filesystem::OpenOptions;

use crate::fail;
use crate::nodes::Node;

pub struct Handle {
    pub id: u64,
    pub node: Arc<Node>,
    pub file: File,
    pub flags: OFlags,
    /// Whether some owner's record locks are held by this very open file.
    pub holds_locks: AtomicBool,
    appends: Mutex<bool>,
}

impl Handle {
    /// Runs `write` with `O_APPEND` on or off. The guest's `fcntl` changes it without telling, and
    /// pages of a shared mapping are written through any open file.
    pub fn appending<T>(&self, on: bool, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let mut appends = self.appends.lock();
        if *appends != on {
            let others = self.flags - OFlags::APPEND;
            fcntl_setfl(&self.file, if on { others | OFlags::APPEND } else { others })?;
            *appends = on;
        }
        write()
    }
}

#[derive(Default)]
pub struct Handles {
    open: Mutex<HashMap<u64, Arc<Handle>>>,
    last_id: AtomicU64,
}

impl Handles {
    /// Returns the handle's number, and how the guest may cache the file.
    pub fn add(&self, node: Arc<Node>, file: File, flags: OFlags) -> (Option<u64>, OpenOptions) {
        let options = if node.is_trusted() {
            OpenOptions::KEEP_CACHE | OpenOptions::NOFLUSH
        } else {
            OpenOptions::DIRECT_IO
        };
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        let appends = flags.contains(OFlags::APPEND).into();
        let handle = Handle { id, node, file, flags, holds_locks: false.into(), appends };
        self.open.lock().insert(id, Arc::new(handle));
        (Some(id), options)
    }

    pub fn get(&self, id: u64) -> io::Result<Arc<Handle>> {
        self.open.lock().get(&id).cloned().map_or_else(|| fail(libc::EBADF), Ok)
    }

    pub fn remove(&self, id: u64) -> io::Result<Arc<Handle>> {
        self.open.lock().remove(&id).map_or_else(|| fail(libc::EBADF), Ok)
    }
}

/// The guest's flags for `open` that mean something here. `O_DIRECT` is not among them: a bounce
/// buffer need not be aligned.
pub fn open_flags(flags: u32) -> OFlags {
    let kept = OFlags::ACCMODE | OFlags::APPEND | OFlags::TRUNC | OFlags::SYNC | OFlags::NOATIME;
    OFlags::from_bits_retain(flags) & kept
}
