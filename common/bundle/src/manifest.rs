//! The manifest: all that a guest takes on trust once the hardware vouches for its digest.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::bytes::{Bytes, Digest, digest};
use crate::envelope::Fingerprint;
use crate::keys::PublicKey;

/// Format 1 has no kernel options, and its guest takes no notices. A guest's init reads the
/// manifest, so raise the image's protocol with this.
pub const FORMAT: u32 = 2;

/// The files of a bundle.
pub mod file {
    pub const MANIFEST: &str = "manifest.json";
    pub const MANIFEST_SIGNATURE: &str = "manifest.sig";
    pub const ROOT: &str = "root.img";
    pub const PAYLOAD: &str = "job.age";
    pub const KERNEL: &str = "vmlinuz";
    pub const INITRAMFS: &str = "sealed.cpio";
    pub const FIRMWARE: &str = "firmware.fd";
}

/// Of the manifest, and of the result's signature.
pub const MAX_BYTES: u64 = 16 << 10;
/// Of the root's blocks and its hash tree's.
pub const BLOCK_BYTES: u64 = 4096;
/// The nonce and the tag of a block of the scratch disk.
pub const TAG_BYTES: u64 = 28;
/// Its tags take 112 GiB of the guest's memory.
pub const MAX_SCRATCH_MIB: u32 = 16 << 20;

/// The memory in which a guest keeps a scratch disk's tags, with their superblock and journal.
pub fn tags_mib(scratch_mib: u32) -> u32 {
    (u64::from(scratch_mib) * TAG_BYTES).div_ceil(BLOCK_BYTES) as u32 + 1
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u32,
    pub broker: Broker,
    pub allow_emulated: bool,
    pub cpus: u32,
    /// The size of the encrypted disk. `None` keeps the job's files in memory.
    pub scratch_mib: Option<u32>,
    /// Whether the guest keeps from its host that the script failed.
    #[serde(default)]
    pub hide_status: bool,
    /// The one signal that the host may have sent to the script.
    pub signal: Option<i32>,
    pub kernel: Digest,
    pub initramfs: Digest,
    pub kernel_options: Option<CommandLines>,
    /// `None` where the node supplies it.
    pub firmware: Option<Digest>,
    pub root: Root,
    pub payload: Fingerprint,
    /// The age recipient that the result is encrypted to.
    pub result_recipient: String,
    /// Its private half is in the payload.
    pub result_signer: PublicKey,
}

/// The kernel's command line on each kind of platform.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandLines {
    pub sev_snp: String,
    pub tdx: String,
    /// The manifest's digest follows it.
    pub emulated: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Broker {
    /// `HOST:PORT`.
    pub address: String,
    pub key: PublicKey,
}

/// A squashfs of `blocks`, followed by its dm-verity tree.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Root {
    pub blocks: u32,
    /// The tree's SHA-256 root.
    pub hash: Bytes<32>,
}

impl Manifest {
    /// Nothing is parsed unless it has the digest `expected`.
    pub fn check(bytes: &[u8], expected: &Digest) -> Result<Self> {
        ensure!(digest(bytes) == *expected, "the manifest is not the one that was sealed");
        let json: serde_json::Value =
            serde_json::from_slice(bytes).context("the manifest is unreadable")?;
        ensure!(
            (1..=FORMAT).any(|known| json["format"] == known),
            "the bundle was sealed by a newer teesched; upgrade this one"
        );
        serde_json::from_value(json).context("the manifest is unreadable")
    }
}
