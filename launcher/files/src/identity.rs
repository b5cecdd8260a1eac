//! Telling files apart.
//!
//! On a local disk a device and an inode number do that, for as long as the file is held open. On a
//! network file system they do not: a snapshot may keep the numbers, and the server may reuse them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FileType, Statx, StatxAttributes, getxattr, makedev};

use crate::attributes::{changed_at, status};
use crate::descriptors::{self, Kept};

/// `ZFS_SUPER_MAGIC`, from OpenZFS.
const ZFS: libc::c_long = 0x2fc1_2fc1;
const LOCAL: [libc::c_long; 6] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
    ZFS,
];
/// `MAX_HANDLE_SZ`.
const HANDLE_BYTES: usize = 128;
/// Above the inode numbers of most file systems, and low enough for JavaScript's numbers.
const FIRST_MASK_BIT: u32 = 44;

/// One mount of one device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mount(u64, u64);

pub struct Volume {
    pub mount: Mount,
    /// Mixed into its inode numbers where the guest gives it no device number of its own.
    pub inode_mask: u64,
    kind: libc::c_long,
    pub has_acls: bool,
}

impl Volume {
    pub fn is_local(&self) -> bool {
        LOCAL.contains(&self.kind)
    }

    pub fn is_in_memory(&self) -> bool {
        self.kind == libc::TMPFS_MAGIC
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    device: u64,
    inode: u64,
    /// The file system's own name for the file, where that is needed and it has one.
    handle: Option<Box<[u8]>>,
}

/// A file that has just been looked up.
pub struct Found {
    /// With `O_PATH`.
    pub fd: Kept,
    pub status: Statx,
    pub identity: Identity,
    pub volume: Arc<Volume>,
}

impl Found {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.status.stx_mode.into())
    }

    /// Whether entering it may mount something.
    pub fn is_trigger(&self) -> bool {
        self.kind() == FileType::Directory
            && (self.volume.kind == libc::AUTOFS_SUPER_MAGIC
                || self.status.stx_attributes.contains(StatxAttributes::AUTOMOUNT))
    }

    /// Whether files with POSIX ACLs are to be expected in it.
    pub fn may_hold_acls(&self) -> bool {
        self.is_trigger() || (self.volume.has_acls && !self.volume.is_in_memory())
    }

    /// Whether an equal [`Identity`] proves that a file is this one.
    pub fn is_unmistakable(&self) -> bool {
        self.volume.is_local() || self.identity.handle.is_some()
    }

    /// Whether nothing tells `other` from this file. Taking one file for two does little harm.
    pub fn looks_like(&self, other: &File) -> bool {
        let own = self.fd.lend();
        let Ok(theirs) = status(other) else { return false };
        if self.kind() == FileType::Directory || self.status.stx_nlink < 2 {
            return descriptors::name(&own).ok() == descriptors::name(other).ok();
        }
        // It may be changing, so it is compared from before and after.
        let during = changed_at(&theirs);
        status(&own)
            .is_ok_and(|now| (changed_at(&self.status)..=changed_at(&now)).contains(&during))
    }
}

#[derive(Default)]
pub struct Volumes {
    /// Those on which some file is held. Only these are sure to keep their numbers.
    held: Mutex<HashMap<Mount, Weak<Volume>>>,
    /// Every device so far, in the order met.
    devices: Mutex<HashMap<u64, u64>>,
}

impl Volumes {
    pub fn examine(&self, file: File) -> io::Result<Found> {
        let status = status(&file)?;
        let device = makedev(status.stx_dev_major, status.stx_dev_minor);
        let volume = self.volume(&file, Mount(device, status.stx_mnt_id));
        let handle = if volume.is_local() { None } else { handle(&file) };
        let identity = Identity { device, inode: status.stx_ino, handle };
        Ok(Found { fd: Kept::new(file), status, identity, volume })
    }

    fn volume(&self, file: &File, mount: Mount) -> Arc<Volume> {
        let known = self.held.lock().get(&mount).and_then(Weak::upgrade);
        known.unwrap_or_else(|| {
            let kind = rustix::fs::fstatfs(file).map_or(0, |figures| figures.f_type);
            let acl = getxattr(descriptors::path(file), c"system.posix_acl_access", &mut [0_u8; 0]);
            let has_acls = matches!(acl, Ok(_) | Err(rustix::io::Errno::NODATA));
            let mut devices = self.devices.lock();
            let count = devices.len() as u64;
            let inode_mask = *devices.entry(mount.0).or_insert(count) << FIRST_MASK_BIT;
            let volume = Arc::new(Volume { mount, inode_mask, kind, has_acls });
            let mut all = self.held.lock();
            all.retain(|_, volume| volume.strong_count() > 0);
            all.insert(mount, Arc::downgrade(&volume));
            volume
        })
    }
}

fn handle(file: impl AsFd) -> Option<Box<[u8]>> {
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        bytes: [u8; HANDLE_BYTES],
    }
    let mut handle = Handle { length: HANDLE_BYTES as u32, kind: 0, bytes: [0; HANDLE_BYTES] };
    let (call, fd, mut mount) = (libc::SYS_name_to_handle_at, file.as_fd().as_raw_fd(), 0);
    // SAFETY: the pointers are to live values of the types that the call takes.
    let result = unsafe {
        libc::syscall(call, fd, c"".as_ptr(), &raw mut handle, &raw mut mount, libc::AT_EMPTY_PATH)
    };
    (result == 0).then(|| handle.bytes[..handle.length as usize].into())
}
