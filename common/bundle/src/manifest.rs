//! The manifest: all that a guest takes on trust once the hardware vouches for its digest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::bytes::{Digest, digest};
use crate::data::{self, Input, MAX_SETS, Origin};
use crate::disk::{BLOCK_BYTES, Disk};
use crate::envelope::Fingerprint;
use crate::keys::{self, Broker, PublicKey, Recipient};
use crate::tasks::{self, Task, Tasks};

/// Format 1 has no kernel options, and its guest takes no notices. Before format 3 a job has no
/// tasks and no data sets. A guest's init reads the manifest, so raise the image's protocol with this.
pub const FORMAT: u32 = 3;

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
pub const MAX_BYTES: u64 = 32 << 10;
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
    /// A squashfs.
    pub root: Disk,
    /// From the bundle's directory to that of a root which several bundles share.
    pub shared_root: Option<String>,
    pub payload: Fingerprint,
    /// The age recipient that the result is encrypted to.
    pub result_recipient: String,
    /// Before format 3, the payload has this key's private half. Since then the guest makes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_signer: Option<PublicKey>,
    /// Who sealed it, from format 3 on.
    pub depositor: Option<PublicKey>,
    /// An array's.
    pub tasks: Option<Tasks>,
    #[serde(default)]
    pub data: Vec<Input>,
    #[serde(default)]
    pub origins: Vec<Origin>,
    /// Whether `/output` stays on the cluster, as a data set.
    #[serde(default)]
    pub keep: bool,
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

impl Manifest {
    /// Nothing is parsed unless it has the digest `expected`.
    pub fn check(bytes: &[u8], expected: &Digest) -> Result<Self> {
        ensure!(digest(bytes) == *expected, "the manifest is not the one that was sealed");
        Self::parse(bytes)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let json: serde_json::Value =
            serde_json::from_slice(bytes).context("the manifest is unreadable")?;
        ensure!(
            (1..=FORMAT).any(|known| json["format"] == known),
            "the bundle was sealed by a newer teesched; upgrade this one"
        );
        let manifest: Self = serde_json::from_value(json).context("the manifest is unreadable")?;
        data::check_inputs(&manifest.data)?;
        let count = manifest.origins.len();
        ensure!(
            count <= MAX_SETS,
            "the job's data comes from {count} secret sets, and the limit is {MAX_SETS}; seal several as one"
        );
        manifest.origins.iter().try_for_each(|origin| data::check_name(&origin.name))?;
        Ok(manifest)
    }

    /// Whether its guests make their own signers, which the broker certifies.
    pub fn has_runs(&self) -> bool {
        self.format >= 3
    }

    pub fn root_path(&self, bundle: &Path) -> PathBuf {
        let shared = |folder| bundle.join(folder).join(data::file::DISK);
        self.shared_root.as_ref().map_or(bundle.join(file::ROOT), shared)
    }

    pub fn each_task(&self) -> Vec<Task> {
        tasks::each(self.tasks.as_ref())
    }

    /// Whether it reads data of which its user may learn only what the owner approved.
    pub fn is_guarded(&self) -> bool {
        self.origins.iter().any(|origin| origin.recipient != self.result_recipient)
    }

    /// Everyone who can open a result.
    pub fn recipients(&self) -> Result<Vec<Recipient>> {
        let owners = self.origins.iter().map(|origin| &origin.recipient);
        let all: BTreeSet<_> = owners.chain([&self.result_recipient]).collect();
        all.into_iter().map(|text| keys::recipient(text)).collect()
    }
}
