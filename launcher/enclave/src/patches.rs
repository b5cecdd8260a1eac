//! The jumps and trampolines for one mapping of a file.

use std::fs;
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::Path;

use nix::sys::stat::fstat;

use crate::descriptors::borrow;
use crate::elf;
use crate::sites::{self, Site};
use crate::wire::Patch;

/// The trampolines start with a word in which the shim puts its address.
const SHIM_ADDRESS: [u8; 8] = [0; 8];

/// The sites in a part of a file. A job's twins search each file once, and keep the result in `stage`.
pub fn sites(stage: &Path, file: RawFd, offsets: &Range<u64>) -> nix::Result<Vec<Site>> {
    let s = fstat(borrow(file))?;
    let (dev, ino, size, changed) = (s.st_dev, s.st_ino, s.st_size, (s.st_ctime, s.st_ctime_nsec));
    let kept = stage.join(format!("sites-{dev}-{ino}-{size}-{}.{}", changed.0, changed.1));
    let known = fs::read(&kept).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
    let mut found: Vec<Site> = if let Some(known) = known {
        known
    } else {
        let found = sites::find(&elf::contents(file)?);
        let new = kept.with_extension(format!("new{}", std::process::id()));
        // Without the copy, the next twin searches again.
        let _ = fs::write(&new, postcard::to_stdvec(&found).expect("plain data"))
            .and_then(|()| fs::rename(&new, &kept));
        found
    };
    found.retain(|site| offsets.contains(&site.position));
    Ok(found)
}

pub fn size(sites: &[Site]) -> usize {
    let code: usize = sites.iter().map(|site| site.trampoline.len()).sum();
    if sites.is_empty() { 0 } else { SHIM_ADDRESS.len() + code }
}

/// The trampolines for the address `area`, and the jumps to them. The file's first byte would be at
/// `origin`. `None` if they are too far apart.
pub fn lay_out(sites: &[Site], origin: i64, area: i64) -> Option<(Vec<u8>, Vec<Patch>)> {
    let (mut code, mut patches) = (SHIM_ADDRESS.to_vec(), Vec::new());
    for site in sites {
        let start = code.len();
        let address = area + start as i64;
        code.extend(&site.trampoline);
        for reference in &site.references {
            let target = reference.target.map_or(area, |position| origin + position);
            let distance = i32::try_from(target - (address + reference.from as i64)).ok()?;
            code[start + reference.at..][..4].copy_from_slice(&distance.to_le_bytes());
        }
        let from = origin + site.position as i64;
        patches.push(Patch { address: from as u64, target: address as u64 });
    }
    Some((code, patches))
}
