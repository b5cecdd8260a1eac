//! The guest's disks.

use std::fs;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use teesched_bundle::disk::{BLOCK_BYTES, Disk};

use crate::mapper::Device;

pub const READ_ONLY: MsFlags =
    MsFlags::MS_RDONLY.union(MsFlags::MS_NOSUID).union(MsFlags::MS_NODEV);
/// Options for [`verified`]. A script might go on after a failed read, so that stops the guest.
pub const STOP_ON_FAULT: &str = "2 panic_on_corruption panic_on_error";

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
