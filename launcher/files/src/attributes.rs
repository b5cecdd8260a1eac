//! A file's attributes on the node, and their forms in FUSE.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, Statx, StatxFlags, Timespec, Timestamps, makedev};
use virtiofsd::filesystem::{DirEntry, DirectoryIterator, SetattrValid};
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::read_dir::ReadDir;

/// `FUSE_STATX`, which alone carries a birth time.
pub const STATX: u32 = 52;
const SHOWN: StatxFlags = StatxFlags::BASIC_STATS.union(StatxFlags::BTIME);

pub fn status(fd: impl AsFd) -> io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    Ok(fs::statx(fd, c"", flags, SHOWN | StatxFlags::MNT_ID)?)
}

/// Unless it is `fresh`, it is the size that this machine last saw.
pub fn size(fd: impl AsFd, fresh: bool) -> io::Result<u64> {
    let how = if fresh { AtFlags::STATX_SYNC_AS_STAT } else { AtFlags::STATX_DONT_SYNC };
    Ok(fs::statx(fd, c"", AtFlags::EMPTY_PATH | how, StatxFlags::SIZE)?.stx_size)
}

pub fn changed_at(status: &Statx) -> (i64, u32) {
    (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec)
}

/// How long ago the file changed, to the second.
pub fn age(status: &Statx) -> Duration {
    let changed = UNIX_EPOCH + Duration::from_secs(status.stx_ctime.tv_sec.max(0) as u64);
    changed.elapsed().unwrap_or_default()
}

pub fn plain(status: &Statx) -> Attr {
    Attr {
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
        flags: 0,
    }
}

/// The reply to [`STATX`]: a lifetime, 20 unused bytes, and the kernel's own structure.
pub fn extended(mut status: Statx, lifetime: Duration) -> Vec<u8> {
    status.stx_mask = (status.stx_mask | StatxFlags::BASIC_STATS.bits()) & SHOWN.bits();
    // SAFETY: the kernel has filled in every byte.
    let status: [u8; 256] = unsafe { std::mem::transmute(status) };
    let (seconds, nanoseconds) = (lifetime.as_secs(), lifetime.subsec_nanos());
    [&seconds.to_ne_bytes()[..], &nanoseconds.to_ne_bytes(), &[0; 20], &status].concat()
}

/// A directory's entries, with the inode numbers that the guest is shown.
pub struct Listing {
    pub entries: ReadDir<Vec<u8>>,
    pub inode_mask: u64,
}

impl DirectoryIterator for Listing {
    fn next(&mut self) -> Option<DirEntry<'_>> {
        self.entries.next().map(|entry| DirEntry { ino: entry.ino ^ self.inode_mask, ..entry })
    }
}

/// The times that a request sets.
pub fn new_times(new: &SetattrIn, valid: SetattrValid) -> Timestamps {
    let time = |given, now, seconds: u64, nanoseconds: u32| Timespec {
        tv_sec: seconds as i64,
        tv_nsec: match (valid.contains(given), valid.contains(now)) {
            (_, true) => fs::UTIME_NOW,
            (true, _) => nanoseconds.into(),
            _ => fs::UTIME_OMIT,
        },
    };
    Timestamps {
        last_access: time(SetattrValid::ATIME, SetattrValid::ATIME_NOW, new.atime, new.atimensec),
        last_modification: time(
            SetattrValid::MTIME,
            SetattrValid::MTIME_NOW,
            new.mtime,
            new.mtimensec,
        ),
    }
}
