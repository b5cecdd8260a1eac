//! Sharing over 9p, for a site that asks for it.

pub mod appends;

use std::path::Path;

use anyhow::Result;
use nix::mount::MsFlags;
use teesched_protocol::Share;

use crate::system;

/// 500 kB is the largest message that the virtio transport takes.
const TRANSPORT: &str = "trans=virtio,version=9p2000.L,msize=512000,posixacl";
/// Programs and libraries are read again and again, and do not change.
const CACHED: &str = "cache=loose";
/// Reads and writes go straight to the host, as other jobs expect; shared mappings still work.
const COHERENT: &str = "cache=mmap,directio";

pub fn mount(share: &Share, target: &Path) -> Result<()> {
    let (access, caching) =
        if share.writable { (MsFlags::empty(), COHERENT) } else { (MsFlags::MS_RDONLY, CACHED) };
    let options = format!("{TRANSPORT},{caching}");
    system::mount(&share.tag, target, "9p", access | super::SHARED, &options)
}
