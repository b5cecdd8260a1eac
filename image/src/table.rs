//! The table at the start of our own firmware, which says what it will boot. image/firmware/table.h
//! has the same layout.

use sha2::{Digest, Sha256};

/// Linux reaches no more without help from the hypervisor, which `nopv` turns down.
pub const MAX_CPUS: u32 = 255;
const NAME: &[u8; 16] = b"teesched table 1";
/// A size and a digest.
const ENTRY_BYTES: usize = 4 + 32;
const OPTIONS_AT: usize = NAME.len() + 4 + 2 * ENTRY_BYTES;
const TABLE_BYTES: usize = OPTIONS_AT + 2 * ENTRY_BYTES;

/// The names under which the firmware asks QEMU for what it boots.
pub mod item {
    pub const KERNEL: &str = "opt/teesched/kernel";
    pub const INITRAMFS: &str = "opt/teesched/initramfs";
    pub const OPTIONS: &str = "opt/teesched/options";
}

pub struct Table<'a> {
    pub cpus: u32,
    pub kernel: &'a [u8],
    pub initramfs: &'a [u8],
    /// For every guest but TDX's.
    pub options: &'a str,
    pub tdx_options: &'a str,
}

/// A copy of our own firmware.
#[derive(Clone)]
pub struct OwnFirmware(Vec<u8>);

impl OwnFirmware {
    /// `None` for any other firmware.
    pub fn new(bytes: Vec<u8>) -> Option<Self> {
        (bytes.starts_with(NAME) && bytes.len() > TABLE_BYTES).then_some(Self(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn fill(&mut self, table: &Table) {
        let Table { cpus, kernel, initramfs, options, tdx_options } = *table;
        let entries = [kernel, initramfs, options.as_bytes(), tdx_options.as_bytes()].map(entry);
        let filled = [&NAME[..], &cpus.to_le_bytes(), &entries.concat()].concat();
        self.0[..TABLE_BYTES].copy_from_slice(&filled);
    }

    /// For an emulated guest, whose options are known only at its launch.
    pub fn replace_options(&mut self, options: &str) {
        self.0[OPTIONS_AT..][..ENTRY_BYTES].copy_from_slice(&entry(options.as_bytes()));
    }
}

fn entry(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32).to_le_bytes()[..], &Sha256::digest(content)].concat()
}
