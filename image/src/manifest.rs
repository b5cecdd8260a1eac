//! `image.json`: all that the launcher, `doctor`, `seal` and `verify` know of an image.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use teesched_common::site::Tee;
use teesched_protocol::PROTOCOL;

use crate::options::KernelOptions;

/// Format 1 has no protocol, kernel options or firmware. It serves only to verify old receipts.
const FORMAT: u32 = 2;

/// The files of an image.
pub mod file {
    pub const MANIFEST: &str = "image.json";
    pub const KERNEL: &str = "vmlinuz";
    /// The same kernel as ELF.
    pub const UNPACKED: &str = "vmlinux";
    pub const INITRAMFS: &str = "initramfs.cpio";
    pub const SEALED_INITRAMFS: &str = "sealed.cpio";
    /// Our own, with a blank table.
    pub const SEALED_FIRMWARE: &str = "sealed.fd";
    /// A build of OVMF, for ordinary guests.
    pub const FIRMWARE: &str = "firmware.fd";

    pub const ALL: [&str; 7] =
        [KERNEL, UNPACKED, INITRAMFS, SEALED_INITRAMFS, SEALED_FIRMWARE, FIRMWARE, MANIFEST];
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// What its inits speak.
    #[serde(default)]
    pub protocol: u32,
    /// Linux's version.
    pub kernel: String,
    #[serde(default)]
    pub drivers: Vec<Driver>,
    #[serde(default = "KernelOptions::of_format_1")]
    pub kernel_options: KernelOptions,
    /// The TEEs that [`file::FIRMWARE`] serves. Any other takes the node's firmware.
    #[serde(default)]
    pub firmware: Vec<Tee>,
    /// By file.
    pub sha256: BTreeMap<String, String>,
}

/// A group of the kernel's drivers. An init loads each from a directory of this name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Driver {
    Base,
    Overlay,
    Network,
    Link,
    SevSnp,
    Tdx,
    IdlePoll,
    Scratch,
    Data,
    #[serde(other)]
    Unknown,
}

impl Driver {
    /// The one that gets this TEE's reports.
    pub fn for_reports(tee: Tee) -> Option<Self> {
        match tee {
            Tee::SevSnp => Some(Self::SevSnp),
            Tee::Tdx => Some(Self::Tdx),
            _ => None,
        }
    }
}

/// This release's, with no files yet.
impl Default for Manifest {
    fn default() -> Self {
        Self {
            format: FORMAT,
            protocol: PROTOCOL,
            kernel: String::new(),
            drivers: Vec::new(),
            kernel_options: KernelOptions::current(),
            firmware: Vec::new(),
            sha256: BTreeMap::new(),
        }
    }
}

impl Manifest {
    pub fn parse(text: &[u8]) -> Option<Self> {
        serde_json::from_slice(text).ok().filter(|own: &Self| (1..=FORMAT).contains(&own.format))
    }
}
