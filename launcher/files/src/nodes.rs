//! The files that the guest knows of: whether it may write each, and how long it may trust what it
//! was told.
//!
//! A node holds its file open with `O_PATH`, so it stays that file whatever happens to its name.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Statx, StatxFlags, makedev, openat};
use rustix::process::{Resource, getrlimit};
use virtiofsd::filesystem::Entry;
use virtiofsd::fuse::{ATTR_SUBMOUNT, Attr, ROOT_ID};

use crate::{Export, fail};

/// How long the guest may trust the name and attributes of a file that it cannot write.
pub const TRUST: Duration = Duration::from_secs(1);
/// Long enough to check a directory's permissions without asking again, after looking it up.
const ONE_WALK: Duration = Duration::from_millis(10);
/// The guest unmounts whatever lies on a name that it finds changed, so it must not look.
const FOR_GOOD: Duration = Duration::from_secs(u32::MAX as u64);
/// The guest keeps trusted names until it is short of memory, and each costs a descriptor here.
const MAX_TRUSTED: u64 = 50_000;
/// Apptainer prefers this setuid helper where it exists, and setuid does not work in a guest.
const HIDDEN: &CStr = c"starter-suid";

/// A device and an inode number.
type Identity = (u64, u64);

pub struct Node {
    pub id: u64,
    pub fd: OwnedFd,
    pub kind: FileType,
    /// SQLite's index of a write-ahead log.
    pub is_wal_index: bool,
    identity: Identity,
    mount: u64,
    is_mount_root: bool,
    changed_at: (i64, u32),
    writable: AtomicBool,
    /// The guest may cache it. Once lost, this never returns.
    trusted: AtomicBool,
}

impl Node {
    /// A path by which calls that take no `O_PATH` descriptor reach this very file.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        // The guest's kernel handles FIFOs and devices by itself.
        if !matches!(self.kind, FileType::RegularFile | FileType::Directory) {
            return fail(libc::ENXIO);
        }
        Ok(openat(CWD, self.path(), flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn is_writable(&self) -> bool {
        self.writable.load(Relaxed)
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

    pub fn attributes(&self) -> io::Result<(Attr, Duration)> {
        Ok(self.describe(&status(&self.fd)?))
    }

    fn describe(&self, status: &Statx) -> (Attr, Duration) {
        self.betrays_trust(status);
        let lifetime = match self.kind {
            _ if self.is_trusted() => TRUST,
            FileType::Directory => ONE_WALK,
            _ => Duration::ZERO,
        };
        let attributes = Attr {
            ino: status.stx_ino,
            size: status.stx_size,
            blocks: status.stx_blocks,
            atime: status.stx_atime.tv_sec as u64,
            mtime: status.stx_mtime.tv_sec as u64,
            ctime: status.stx_ctime.tv_sec as u64,
            atimensec: status.stx_atime.tv_nsec,
            mtimensec: status.stx_mtime.tv_nsec,
            ctimensec: status.stx_ctime.tv_nsec,
            mode: status.stx_mode.into(),
            nlink: status.stx_nlink,
            uid: status.stx_uid.into(),
            gid: status.stx_gid.into(),
            rdev: makedev(status.stx_rdev_major, status.stx_rdev_minor) as u32,
            blksize: status.stx_blksize,
            // The guest then gives it a device number of its own, so inode numbers cannot clash.
            flags: if self.is_mount_root { ATTR_SUBMOUNT } else { 0 },
        };
        (attributes, lifetime)
    }
}

#[derive(Default)]
struct Table {
    /// With how many times the guest was given each.
    by_id: HashMap<u64, (Arc<Node>, u64)>,
    by_file: HashMap<(Identity, u64), u64>,
    last_id: u64,
}

pub struct Nodes {
    table: Mutex<Table>,
    /// Open, so that no other directory can take one's inode number.
    shares: HashMap<Identity, OwnedFd>,
    covered: HashSet<Identity>,
    max_trusted: usize,
}

impl Nodes {
    pub fn new(export: &Export) -> io::Result<Self> {
        let open = |path: &PathBuf| {
            let fd = openat(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            Some((identity(&status(&fd).ok()?), fd))
        };
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let nodes = Self {
            table: Mutex::new(Table { last_id: ROOT_ID - 1, ..Table::default() }),
            shares: export.writable.iter().filter_map(open).collect(),
            covered: export.covered.iter().filter_map(open).map(|(identity, _)| identity).collect(),
            max_trusted: MAX_TRUSTED.min(descriptors / 4) as usize,
        };
        nodes.adopt(None, c"", File::open("/")?.into())?;
        Ok(nodes)
    }

    pub fn get(&self, id: u64) -> io::Result<Arc<Node>> {
        let table = self.table.lock();
        table.by_id.get(&id).map_or_else(|| fail(libc::ESTALE), |(node, _)| Ok(Arc::clone(node)))
    }

    pub fn writable(&self, id: u64) -> io::Result<Arc<Node>> {
        self.get(id).and_then(|node| if node.is_writable() { Ok(node) } else { fail(libc::EROFS) })
    }

    pub fn look_up(&self, parent: &Node, name: &CStr) -> io::Result<Entry> {
        if name == HIDDEN && !parent.is_writable() {
            return fail(libc::ENOENT);
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = |flags| openat(&parent.fd, name, flags, Mode::empty());
        // Only an open for a directory wakes the automounter.
        let fd = match open(flags | OFlags::DIRECTORY) {
            Err(rustix::io::Errno::NOTDIR) => open(flags),
            found => found,
        };
        self.adopt(Some(parent), name, fd?)
    }

    /// Gives the guest one more reference to the file that `fd` holds.
    pub fn adopt(&self, parent: Option<&Node>, name: &CStr, fd: OwnedFd) -> io::Result<Entry> {
        let status = status(&fd)?;
        let (identity, mount) = (identity(&status), status.stx_mnt_id);
        let kind = FileType::from_raw_mode(status.stx_mode.into());
        let writable = parent.is_some_and(Node::is_writable) || self.shares.contains_key(&identity);
        let mut table = self.table.lock();
        let Table { by_id, by_file, last_id } = &mut *table;
        let id = *by_file.entry((identity, mount)).or_insert_with(|| {
            *last_id += 1;
            *last_id
        });
        let has_room = by_id.len() < self.max_trusted;
        let (node, references) = by_id.entry(id).or_insert_with(|| {
            let is_elsewhere =
                |parent: &Node| (parent.identity.0, parent.mount) != (identity.0, mount);
            let node = Node {
                id,
                fd,
                kind,
                is_wal_index: name.to_bytes().ends_with(b"-shm"),
                identity,
                mount,
                is_mount_root: kind == FileType::Directory && parent.is_some_and(is_elsewhere),
                changed_at: changed_at(&status),
                writable: false.into(),
                // An empty file may be one whose size says nothing, as in /proc.
                trusted: (has_room && (status.stx_size > 0 || kind != FileType::RegularFile))
                    .into(),
            };
            (Arc::new(node), 0)
        });
        *references += 1;
        if writable {
            node.writable.store(true, Relaxed);
            node.distrust();
        }
        let (attr, attr_timeout) = node.describe(&status);
        let entry_timeout = match node.is_trusted() {
            _ if self.covered.contains(&identity) => FOR_GOOD,
            true => TRUST,
            false => Duration::ZERO,
        };
        Ok(Entry { inode: id, generation: 0, attr, attr_timeout, entry_timeout })
    }

    pub fn forget(&self, id: u64, count: u64) {
        let mut table = self.table.lock();
        let Some((node, references)) = table.by_id.get_mut(&id) else { return };
        *references = references.saturating_sub(count);
        if *references == 0 && id != ROOT_ID {
            // Closing a deleted file frees its blocks, which should not hold up the table.
            let node = Arc::clone(node);
            table.by_id.remove(&id);
            table.by_file.remove(&(node.identity, node.mount));
            drop(table);
        }
    }
}

pub fn status(fd: impl AsFd) -> io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    Ok(rustix::fs::statx(fd, c"", flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?)
}

fn identity(status: &Statx) -> Identity {
    (makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino)
}

fn changed_at(status: &Statx) -> (i64, u32) {
    (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec)
}
