//! MRTD, the measurement of a TDX guest as it is launched: one SHA-384 over the pages that its
//! firmware's metadata lists.
//!
//! Sources: Intel's TDVF design guide (344991), and TDH.MEM.PAGE.ADD and TDH.MR.EXTEND in the TDX
//! module's ABI (348551). KVM adds and extends one page at a time, in the order of the sections.

use anyhow::{Context, Result};
use sha2::{Digest, Sha384};
use teesched_image::firmware::Firmware;

use crate::measurement::Measurement;

const PAGE_BYTES: usize = 4096;
/// The module measures a page in parts of this size.
const PART_BYTES: usize = 256;
/// Attributes of a section: its contents are measured; it is added only after the launch.
const EXTEND: u64 = 1;
const AUGMENT: u64 = 2;
/// More than any firmware has added before a launch.
const MAX_SECTION_BYTES: u64 = 64 << 20;

/// Memory that the host adds before the launch.
pub struct Section {
    pub address: u64,
    pub content: Vec<u8>,
    /// Otherwise only its place counts.
    pub is_measured: bool,
}

pub fn sections(firmware: &Firmware) -> Option<Vec<Section>> {
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let (header, rest) = firmware.tdx_metadata()?.strip_prefix(b"TDVF")?.split_at_checked(12)?;
    let entries = rest.get(..32 * number(&header[8..]) as usize)?.chunks(32);
    let added = entries.filter(|entry| number(&entry[28..]) & AUGMENT == 0);
    let section = |entry: &[u8]| {
        let [offset, stored, address, bytes] =
            [0..4, 4..8, 8..16, 16..24].map(|at| number(&entry[at]));
        let mut content = firmware.bytes.get(offset as usize..(offset + stored) as usize)?.to_vec();
        content.resize(Some(bytes).filter(|bytes| *bytes <= MAX_SECTION_BYTES)? as usize, 0);
        Some(Section { address, content, is_measured: number(&entry[28..]) & EXTEND != 0 })
    };
    added.map(section).collect()
}

/// It vouches for the kernel only if the firmware is our own.
pub fn mrtd(firmware: &Firmware) -> Result<Measurement> {
    let mut digest = Sha384::new();
    for section in sections(firmware).context("the firmware cannot run TDX")? {
        for (page, address) in
            section.content.chunks(PAGE_BYTES).zip((section.address..).step_by(PAGE_BYTES))
        {
            digest.update(operation(b"MEM.PAGE.ADD", address));
            let parts = page.chunks(PART_BYTES).zip((address..).step_by(PART_BYTES));
            for (part, address) in parts.filter(|_| section.is_measured) {
                digest.update(operation(b"MR.EXTEND", address));
                digest.update(part);
            }
        }
    }
    Ok(digest.finalize().into())
}

fn operation(name: &[u8], address: u64) -> [u8; 128] {
    let mut block = [0; 128];
    block[..name.len()].copy_from_slice(name);
    block[16..24].copy_from_slice(&address.to_le_bytes());
    block
}
