//! Whether the job lost data for want of room, even if its program said nothing and the room came
//! back.

use std::fs;
use std::path::Path;

use anyhow::Result;
use nix::sys::inotify::AddWatchFlags;

use crate::opens::Opens;
use crate::refusals::{self, BUS_ERROR, Counts};
use crate::scratch::free_bytes;

/// The calls that lose data when they find no room. A sealed guest runs no 32-bit program.
#[rustfmt::skip]
const WRITES: &[i64] = &[
    libc::SYS_write, libc::SYS_pwrite64, libc::SYS_writev, libc::SYS_pwritev, libc::SYS_pwritev2,
    libc::SYS_sendfile, libc::SYS_splice, libc::SYS_copy_file_range,
];
/// Those that lose a file, or data that was written earlier.
#[rustfmt::skip]
const OTHER_LOSSES: &[i64] = &[
    libc::SYS_open, libc::SYS_openat, libc::SYS_openat2, libc::SYS_creat, libc::SYS_mkdir,
    libc::SYS_mkdirat, libc::SYS_mknod, libc::SYS_mknodat, libc::SYS_link, libc::SYS_linkat,
    libc::SYS_symlink, libc::SYS_symlinkat, libc::SYS_rename, libc::SYS_renameat,
    libc::SYS_renameat2, libc::SYS_truncate, libc::SYS_ftruncate, libc::SYS_close, libc::SYS_fsync,
    libc::SYS_fdatasync, libc::SYS_msync, libc::SYS_syncfs, libc::SYS_sync_file_range,
];
/// The kernel's counts lag, and a file system needs some room for itself.
const SLACK_BYTES: u64 = 4 << 20;

/// Grows at least as fast as writes take room, and never falls: all the memory that was ever
/// handed out or made dirty, and all that went to a disk.
fn traffic_bytes() -> Result<u64> {
    let bytes = |line: &str| {
        let (name, count) = line.split_once(' ')?;
        let is_pages = name.starts_with("pgalloc_") || name == "nr_dirtied";
        let unit = is_pages.then_some(4096).or((name == "pgpgout").then_some(1024))?;
        Some(count.parse::<u64>().ok()? * unit)
    };
    Ok(fs::read_to_string("/proc/vmstat")?.lines().filter_map(bytes).sum())
}

pub struct Room {
    is_on_disk: bool,
    /// These two are as of the last look.
    counts: Counts,
    /// The least traffic at which the room can have run out.
    ceiling: u64,
    /// While there is no room, whether a refused `fallocate` took it, as one does on ext4.
    is_probed: Option<bool>,
    dev_full: Opens,
    has_used_dev_full: bool,
    has_lost: bool,
}

impl Room {
    pub fn new(is_on_disk: bool) -> Result<Self> {
        let dev_full = Opens::new()?;
        dev_full.watch(Path::new("/dev/full"), AddWatchFlags::IN_OPEN)?;
        Ok(Self {
            is_on_disk,
            ceiling: traffic_bytes()? + free_bytes()?,
            counts: refusals::counts()?,
            is_probed: None,
            dev_full,
            has_used_dev_full: false,
            has_lost: false,
        })
    }

    /// Judges what has happened since the last look.
    pub fn look(&mut self) -> Result<()> {
        let (traffic, free, counts) = (traffic_bytes()?, free_bytes()?, refusals::counts()?);
        self.has_used_dev_full |= !self.dev_full.take()?.is_empty();
        let any = |calls: &[i64]| {
            calls.iter().any(|&call| counts[call as usize] != self.counts[call as usize])
        };
        // On tmpfs a refused `fallocate` gives back what it took, which counts as traffic.
        let has_probed = self.is_on_disk && any(&[libc::SYS_fallocate]);
        // A write to /dev/full fails in the same way, and a truncated mapping gives SIGBUS too.
        self.has_lost |= any(OTHER_LOSSES) || (any(WRITES) && !self.has_used_dev_full);
        if any(WRITES) || any(&[BUS_ERROR]) {
            let may_have_filled = traffic_bytes()? + SLACK_BYTES >= self.ceiling;
            self.has_lost |= may_have_filled || has_probed || free < SLACK_BYTES;
        }
        // A write that took the last of the room is cut short, and has no error.
        let is_probed = self.is_probed.take().map(|was| was || has_probed);
        if free == 0 {
            self.is_probed = is_probed.or(Some(has_probed));
        } else {
            self.has_lost |= is_probed == Some(false);
        }
        (self.counts, self.ceiling) = (counts, traffic + free);
        Ok(())
    }

    pub fn has_lost_data(mut self) -> Result<bool> {
        self.look().map(|()| self.has_lost || self.is_probed == Some(false))
    }
}
