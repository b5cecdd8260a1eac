//! A file that the guest knows of: whether it may write it, and how long it may trust what it was
//! told.
//!
//! A node holds its file open with `O_PATH`, so it stays that file whatever happens to its name.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags, Statx};
use virtiofsd::fuse::{ATTR_SUBMOUNT, Attr};

use crate::attributes::{self, changed_at, status};
use crate::descriptors::{self, Kept, Lent, open_at, reopen};
use crate::fail;
use crate::identity::{Found, Volume, Volumes};
use crate::locks::Locks;

/// How long the guest may trust the name and attributes of a file that it cannot write.
pub const TRUST: Duration = Duration::from_secs(1);
/// Long enough to check a directory's permissions without asking again, after looking it up.
const ONE_WALK: Duration = Duration::from_millis(10);
/// A file that has changed so lately may well change again.
const RECENT: Duration = Duration::from_secs(3);

pub struct Node {
    pub id: u64,
    pub kind: FileType,
    pub locks: Locks,
    held: Mutex<Held>,
    /// The guest mounts it, which gives it a device number of its own. But Linux 6.12 has no ACLs
    /// in such a mount: it refuses what they grant, and applies the umask in spite of them.
    is_submount: bool,
    pub is_in_submount: bool,
    changed_at: (i64, u32),
    writable: AtomicBool,
    /// The guest may cache it. Once lost, this never returns.
    trusted: AtomicBool,
}

struct Held {
    /// None once the file has made way for its own removal.
    fd: Option<Kept>,
    volume: Arc<Volume>,
    /// The parent and name of a directory on which the node has yet to mount something.
    trigger: Option<(Arc<Node>, CString)>,
    /// The guest's open files, and how many of those can be mapped for writing.
    opens: usize,
    read_write: usize,
}

impl Node {
    pub fn new(
        id: u64,
        parent: Option<&Arc<Self>>,
        name: &CStr,
        found: &Found,
        may_trust: bool,
    ) -> Self {
        let (kind, changed_at) = (found.kind(), changed_at(&found.status));
        // An empty file may be one whose size says nothing, as in /proc.
        let is_settled = found.status.stx_size > 0 && attributes::age(&found.status) > RECENT;
        let trigger = parent.filter(|_| found.is_trigger()).map(|up| (Arc::clone(up), name.into()));
        let crosses = trigger.is_some() || parent.is_some_and(|up| up.is_below_mount(found));
        let was_in_submount = parent.is_some_and(|up| up.is_in_submount);
        let is_submount = crosses && (was_in_submount || !found.may_hold_acls());
        let (fd, volume) = (Some(found.fd.clone()), Arc::clone(&found.volume));
        Self {
            id,
            kind,
            locks: Locks::for_file(name),
            is_submount,
            is_in_submount: is_submount || was_in_submount,
            held: Mutex::new(Held { fd, volume, trigger, opens: 0, read_write: 0 }),
            changed_at,
            writable: false.into(),
            trusted: (may_trust && (is_settled || kind != FileType::RegularFile)).into(),
        }
    }

    pub fn volume(&self) -> Arc<Volume> {
        Arc::clone(&self.held.lock().volume)
    }

    /// Whether a child of this directory is the root of another file system.
    pub fn is_below_mount(&self, child: &Found) -> bool {
        child.kind() == FileType::Directory && self.volume().mount != child.volume.mount
    }

    pub fn is_trigger(&self) -> bool {
        self.held.lock().trigger.is_some()
    }

    pub fn fd(&self) -> io::Result<Lent> {
        let kept = self.held.lock().fd.clone();
        kept.map_or_else(|| fail(libc::ESTALE), |kept| Ok(kept.lend()))
    }

    /// The same, to work inside a directory. Only this wakes the node's automounter.
    pub fn entered(&self, volumes: &Volumes) -> io::Result<Lent> {
        let trigger = self.held.lock().trigger.clone();
        if let Some((parent, name)) = trigger {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::DIRECTORY;
            self.hold(&volumes.examine(open_at(parent.fd()?, &*name, flags)?)?);
        }
        self.fd()
    }

    /// Takes the descriptor of a new look-up, if that is better than its own.
    pub fn refresh(&self, found: &Found) {
        let held = self.held.lock();
        if held.fd.is_none() || (held.trigger.is_some() && !found.is_trigger()) {
            drop(held);
            self.hold(found);
        }
    }

    fn hold(&self, found: &Found) {
        let mut held = self.held.lock();
        held.volume = Arc::clone(&found.volume);
        let old = (held.fd.replace(found.fd.clone()), held.trigger.take());
        drop(held);
        drop(old);
    }

    /// Closes its descriptor, unless the guest has the file open.
    pub fn let_go(&self) {
        let mut held = self.held.lock();
        let old = if held.opens == 0 { held.fd.take() } else { None };
        drop(held);
        drop(old);
    }

    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        // The guest's kernel handles FIFOs and devices by itself.
        if !matches!(self.kind, FileType::RegularFile | FileType::Directory) {
            return fail(libc::ENXIO);
        }
        reopen(self.fd()?, flags)
    }

    /// Counts one more of the guest's open files.
    pub fn opened(&self, file: &File, flags: OFlags) {
        let mut held = self.held.lock();
        held.opens += 1;
        held.read_write += usize::from(flags.contains(OFlags::RDWR));
        if held.fd.is_none() {
            held.fd = reopen(file, OFlags::PATH).ok().map(Kept::new);
        }
    }

    pub fn closed(&self, flags: OFlags) {
        let mut held = self.held.lock();
        held.opens -= 1;
        held.read_write -= usize::from(flags.contains(OFlags::RDWR));
    }

    pub fn is_open(&self) -> bool {
        self.held.lock().opens > 0
    }

    /// Whether the guest could have a shared mapping of it that it can write to.
    pub fn is_open_both_ways(&self) -> bool {
        self.held.lock().read_write > 0
    }

    /// Its path now. Empty if it has none.
    pub fn name(&self) -> PathBuf {
        self.fd().and_then(descriptors::name).unwrap_or_default()
    }

    pub fn is_writable(&self) -> bool {
        self.writable.load(Relaxed)
    }

    pub fn make_writable(&self) {
        self.writable.store(true, Relaxed);
        self.distrust();
    }

    pub fn is_trusted(&self) -> bool {
        self.trusted.load(Relaxed)
    }

    /// Stops the guest from caching it, and says whether it could until now.
    pub fn distrust(&self) -> bool {
        self.trusted.swap(false, Relaxed)
    }

    /// Whether a file that the guest trusted has turned out to change.
    pub fn betrays_trust(&self, status: &Statx) -> bool {
        self.kind != FileType::Directory && changed_at(status) != self.changed_at && self.distrust()
    }

    pub fn status(&self) -> io::Result<Statx> {
        status(self.fd()?)
    }

    /// How long the guest may keep these attributes.
    pub fn lifetime(&self, status: &Statx) -> Duration {
        self.betrays_trust(status);
        match self.kind {
            _ if self.is_trigger() => Duration::ZERO,
            _ if self.is_trusted() => TRUST,
            FileType::Directory => ONE_WALK,
            _ => Duration::ZERO,
        }
    }

    /// Keeps the inode numbers of file systems that share the guest's first device from clashing.
    pub fn inode_mask(&self) -> u64 {
        if self.is_in_submount { 0 } else { self.volume().inode_mask }
    }

    pub fn describe(&self, status: &Statx) -> (Attr, Duration) {
        let mut attributes = attributes::plain(status);
        attributes.ino ^= self.inode_mask();
        attributes.flags = if self.is_submount { ATTR_SUBMOUNT } else { 0 };
        (attributes, self.lifetime(status))
    }
}
