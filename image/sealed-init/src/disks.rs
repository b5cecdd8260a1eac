//! The guest's disks.

use std::fs;

use anyhow::{Context, Result};

/// The device of a disk. The host names the disks, so what is on them is checked anyway.
pub fn find(serial: &str) -> Result<String> {
    let has_it = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("serial")).is_ok_and(|text| text == serial)
    };
    let entry = fs::read_dir("/sys/block")?.flatten().find(has_it);
    let name = entry.with_context(|| format!("the guest has no {serial} disk"))?.file_name();
    Ok(format!("/dev/{}", name.to_string_lossy()))
}
