//! A sealed job's directory, as its node sees it. The checks here only find accidents early: the
//! guest and the broker trust none of them.

mod data;
mod kept;
mod results;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::bytes::{Bytes, Digest, digest};
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_bundle::tasks::Task;
use teesched_common::files;
use teesched_common::sealed::Header;

/// Slurm's default.
const KILL_WAIT: Duration = Duration::from_secs(30);

/// A failure that another attempt may not have.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the job's broker at {address}: {why}")]
pub struct BrokerUnavailable {
    pub address: String,
    pub why: String,
}

pub struct Bundle {
    pub folder: PathBuf,
    pub header: Header,
    pub manifest: Manifest,
    /// The manifest's own bytes, and their digest.
    pub text: Vec<u8>,
    pub digest: Digest,
    pub task: Task,
    /// The time from the signal that stops the job to the one that kills its launcher.
    pub kill_wait: Duration,
    /// The broker's signed word that it accepted the guest. It is kept however the launch ends.
    pub release: OnceLock<Vec<u8>>,
}

impl Bundle {
    /// Opens the first of `candidates` that has the header's manifest.
    pub fn find(header: Header, task: Task, candidates: &[PathBuf]) -> Result<Self> {
        let expected = Bytes(header.manifest);
        let holds_it = |folder: &PathBuf| {
            let text = files::read_bytes(&folder.join(file::MANIFEST), MAX_BYTES).ok()?;
            (digest(&text) == expected).then(|| (folder.clone(), text))
        };
        let (folder, text) = candidates.iter().find_map(holds_it).with_context(|| {
            format!(
                "the manifest in {} is missing, changed or another job's; copy the whole bundle to \
                 where the nodes can read it, and submit its own job.sbatch",
                candidates.first().map_or(Path::new("."), PathBuf::as_path).display()
            )
        })?;
        let manifest = Manifest::check(&text, &expected)?;
        let bundle = Self {
            folder,
            header,
            manifest,
            text,
            digest: expected,
            task,
            kill_wait: KILL_WAIT,
            release: OnceLock::new(),
        };
        bundle.check().map(|()| bundle)
    }

    fn check(&self) -> Result<()> {
        match (&self.manifest.tasks, self.task) {
            (None, Some(_)) => bail!("the job was not sealed as an array; name no task"),
            (Some(tasks), task) if !self.manifest.each_task().contains(&task) => {
                bail!("the job was sealed with --array={tasks:.200}; name one of those tasks")
            }
            _ => {}
        }
        let Manifest { kernel, initramfs, firmware, payload, .. } = self.manifest;
        let boot_files = [(file::KERNEL, kernel), (file::INITRAMFS, initramfs)];
        for (name, expected) in boot_files.into_iter().chain(firmware.map(|d| (file::FIRMWARE, d)))
        {
            teesched_image::read_copy(&self.path(name), expected)?;
        }
        let path = self.path(file::PAYLOAD);
        let bytes = fs::metadata(&path).map(|metadata| metadata.len());
        ensure!(bytes.ok() == Some(payload.bytes), "{} was changed; copy it again", path.display());
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }
}
