//! The guest's open files. Each has one open file on the node.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use virtiofsd::filesystem::OpenOptions;

use crate::descriptors::Kept;
use crate::fail;
use crate::node::Node;

/// An append of which more is to come.
pub struct Unfinished {
    pub thread: u32,
    /// Where the guest, by its own count, will put the next part.
    pub next_offset: u64,
    /// None if init could not tell.
    pub bytes_left: Option<usize>,
    pub gathered: Vec<u8>,
    /// Where the parts that are already stored end, on the node.
    pub end: Option<u64>,
}

pub struct Handle {
    pub id: u64,
    pub node: Arc<Node>,
    pub file: Kept,
    pub flags: OFlags,
    /// Whether some owner's record locks are held by this very open file.
    pub holds_locks: AtomicBool,
    pub has_used_flock: AtomicBool,
    /// Whether pages of a mapping were stored through it, and the node may yet refuse them.
    pub is_unsettled: Mutex<bool>,
    pub long_append: Mutex<Option<Unfinished>>,
    /// Where the guest last took the file to end.
    pub known_end: AtomicU64,
    appends: Mutex<bool>,
}

impl Handle {
    /// Runs `write` with `O_APPEND` on or off. The guest's `fcntl` changes it without telling.
    pub fn appending<T>(
        &self,
        on: bool,
        write: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        let (mut appends, file) = (self.appends.lock(), self.file.lend());
        if *appends != on {
            let others = self.flags - OFlags::APPEND;
            fcntl_setfl(&file, if on { others | OFlags::APPEND } else { others })?;
            *appends = on;
        }
        write(&file)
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
        node.opened(&file, flags);
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        let handle = Handle {
            id,
            node,
            file: Kept::new(file),
            flags,
            holds_locks: false.into(),
            has_used_flock: false.into(),
            is_unsettled: false.into(),
            long_append: None.into(),
            known_end: u64::MAX.into(),
            appends: flags.contains(OFlags::APPEND).into(),
        };
        self.open.lock().insert(id, Arc::new(handle));
        (Some(id), options)
    }

    pub fn get(&self, id: u64) -> io::Result<Arc<Handle>> {
        self.open.lock().get(&id).cloned().map_or_else(|| fail(libc::EBADF), Ok)
    }

    pub fn remove(&self, handle: &Handle) {
        let removed = self.open.lock().remove(&handle.id);
        removed.inspect(|handle| handle.node.closed(handle.flags));
    }

    pub fn those(&self, wanted: impl Fn(&Handle) -> bool) -> Vec<Arc<Handle>> {
        self.open.lock().values().filter(|handle| wanted(handle)).cloned().collect()
    }

    /// Their nodes. Holding a handle would keep its file open after the guest has closed it.
    pub fn nodes(&self, wanted: impl Fn(&Node) -> bool) -> Vec<Arc<Node>> {
        let open = self.open.lock();
        open.values().map(|handle| &handle.node).filter(|node| wanted(node)).cloned().collect()
    }
}

/// The guest's flags for `open` that mean something here. `O_DIRECT` is not among them: a bounce
/// buffer need not be aligned.
pub fn open_flags(flags: u32) -> OFlags {
    let kept = OFlags::ACCMODE | OFlags::APPEND | OFlags::TRUNC | OFlags::SYNC | OFlags::NOATIME;
    OFlags::from_bits_retain(flags) & kept
}
