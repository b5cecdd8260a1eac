//! The guest's disks.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::mount::MsFlags;
use teesched_bundle::disk::{BLOCK_BYTES, Disk};

use crate::mapper::Device;

pub const READ_ONLY: MsFlags =
    MsFlags::MS_RDONLY.union(MsFlags::MS_NOSUID).union(MsFlags::MS_NODEV);
/// Options for [`verified`]. A script might go on after a failed read, so that stops the guest.
pub const STOP_ON_FAULT: &str = "2 panic_on_corruption panic_on_error";

// From include/uapi/linux/loop.h in Linux.
nix::ioctl_none_bad!(free_loop, 0x4c82);
nix::ioctl_write_int_bad!(set_loop_file, 0x4c00);

/// Of its file system.
pub fn sectors(disk: &Disk) -> u64 {
    u64::from(disk.blocks) * BLOCK_BYTES / 512
}

/// A new device that gives the file system on `device`, and checks each block as it is read.
pub fn verified(name: &str, device: &str, disk: &Disk, options: &str) -> Result<String> {
    let Disk { blocks, hash } = disk;
    let sizes = format!("{BLOCK_BYTES} {BLOCK_BYTES} {blocks} {blocks}");
    let table = format!("1 {device} {device} {sizes} sha256 {hash} - {options}");
    Device::of(name, sectors(disk), "verity", &table)
}

/// The device of a disk. The host names the disks, so what is on them is checked anyway.
pub fn find(serial: &str) -> Result<String> {
    let has_it = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("serial")).is_ok_and(|text| text == serial)
    };
    let entry = fs::read_dir("/sys/block")?.flatten().find(has_it);
    let name = entry.with_context(|| format!("the guest has no {serial} disk"))?.file_name();
    Ok(format!("/dev/{}", name.to_string_lossy()))
}

/// A device that reaches a disk only through the page cache. Every encrypted disk needs one.
///
/// Before a read, Linux copies the target's old content to the memory that the host shares
/// (`swiotlb_tbl_map_single`). dm-crypt reads into its caller's own pages, and those hold plaintext
/// under `O_DIRECT`, or after a read-ahead that the host has made fail in part.
pub fn buffered(serial: &str, writable: bool) -> Result<String> {
    let path = find(serial)?;
    fs::write(path.replace("/dev/", "/sys/block/") + "/queue/read_ahead_kb", "1024")?;
    let open = |path: &str| File::options().read(true).write(writable).open(path);
    let (disk, control) = (open(&path)?, open("/dev/loop-control")?);
    // SAFETY: neither call takes a pointer.
    let device = unsafe {
        let device = format!("/dev/loop{}", free_loop(control.as_raw_fd())?);
        set_loop_file(open(&device)?.as_raw_fd(), disk.as_raw_fd())?;
        device
    };
    // The job's memory is not to hold each block twice.
    thread::spawn(move || {
        while posix_fadvise(&disk, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).is_ok() {
            thread::sleep(Duration::from_secs(1));
        }
    });
    Ok(device)
}
