//! Sharing through QEMU's own 9p server, for a site that asks for it. ninep.c belongs to it.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Result, ensure};
use teesched_protocol::Share;

pub const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ninep.so"));
/// Each takes one of the 30 free slots of the guest's PCI bus.
const MAX_SHARES: usize = 24;

/// QEMU opens a share for reading.
pub fn can_share(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok()
}

/// The values of QEMU's `-fsdev` and `-device` for each share.
pub fn options(shares: &[Share]) -> Result<Vec<(OsString, String)>> {
    ensure!(
        shares.len() <= MAX_SHARES,
        "9p can share {MAX_SHARES} directories, not {}; list their parents in `shared_paths`",
        shares.len()
    );
    Ok(shares.iter().map(of_share).collect())
}

/// QEMU reaches files as the job's user, so the host's own permissions apply.
fn of_share(Share { tag, path, writable }: &Share) -> (OsString, String) {
    let access = if *writable { "" } else { ",readonly=on" };
    let mut export =
        format!("local,id={tag},security_model=none,multidevs=remap{access},path=").into_bytes();
    for byte in path.as_encoded_bytes() {
        // A comma would start another option.
        export.extend(std::iter::repeat_n(byte, if *byte == b',' { 2 } else { 1 }));
    }
    (OsString::from_vec(export), format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"))
}
