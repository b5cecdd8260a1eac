//! The job's data sets. Each block is checked, and then decrypted, when the script reads it.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use nix::mount::MsFlags;
use teesched_bundle::data::{Part, Source};
use teesched_bundle::disk::{BLOCK_BYTES, CIPHER};
use teesched_bundle::manifest::Manifest;
use teesched_guest::system;
use teesched_protocol::sealed::disk;

use crate::container::{self, ROOT};
use crate::disks::{self, READ_ONLY, STOP_ON_FAULT};
use crate::mapper::Device;
use crate::scratch;

/// `data seal` writes no link, and one in an analyst's set could lead a script to the owner's data.
const NO_LINKS: MsFlags = MsFlags::from_bits_retain(libc::MS_NOSYMFOLLOW);
const UNMOUNTABLE: &str = "a data set cannot be mounted; raise --mem";

/// Loads the drivers, and makes sure that the host has attached something for each set.
pub fn prepare(manifest: &Manifest) -> Result<()> {
    if !manifest.data.is_empty() {
        system::load_modules("data")?;
    }
    (0..manifest.data.len()).try_for_each(|place| disks::find(&disk::data(place)).map(drop))
}

/// `sets` are as the broker gave them.
pub fn mount(manifest: &Manifest, sets: &[Vec<Part>]) -> Result<(), &'static str> {
    let wanted = manifest.data.iter().map(|input| input.tasks().len());
    if !wanted.eq(sets.iter().map(Vec::len)) {
        return Err("the broker gave the keys of other data sets");
    }
    for (place, (input, parts)) in manifest.data.iter().zip(sets).enumerate() {
        let device = disks::buffered(&disk::data(place), false).or(Err(UNMOUNTABLE))?;
        let (whole, mut at) = (File::open(&device).or(Err(UNMOUNTABLE))?, 0);
        for (part, target) in parts.iter().zip(container::data_places(input)) {
            if !part.disk.is_in(&whole, at) {
                return Err("a data set was changed, or is another one; copy it again");
            }
            let target = Path::new(ROOT).join(target);
            let flags = match input.source {
                Source::Kept { .. } => READ_ONLY,
                _ => READ_ONLY | NO_LINKS,
            };
            open_part(&format!("data-{place}-{at}"), &device, at, part)
                .and_then(|plain| system::mount(&plain, &target, "erofs", flags, ""))
                .or(Err(UNMOUNTABLE))?;
            // Each disk adds lines to the kernel's log, and an overflow would count as a fault.
            scratch::check()?;
            at += part.disk.bytes();
        }
    }
    Ok(())
}

/// It is on `device` from byte `at` on. Returns the device of its file system.
fn open_part(name: &str, device: &str, at: u64, part: &Part) -> Result<String> {
    let Part { disk, key } = part;
    let stored = Device::of(name, disk.bytes() / 512, "linear", &format!("{device} {}", at / 512))?;
    let mut plain = disks::verified(&format!("{name}-checked"), &stored, disk, STOP_ON_FAULT)?;
    if let Some(key) = key {
        let table =
            format!("{CIPHER} {key} 0 {plain} 0 2 sector_size:{BLOCK_BYTES} iv_large_sectors");
        plain = Device::of(&format!("{name}-plain"), disks::sectors(disk), "crypt", &table)?;
    }
    Ok(plain)
}
