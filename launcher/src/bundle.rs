//! A sealed job's directory, as its node sees it. The checks here only find accidents early: the
//! guest and the broker trust none of them.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use teesched_bundle::bytes::{Bytes, Digest, digest};
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_common::files::{self, Durability};
use teesched_common::process::umask;
use teesched_common::sealed::Header;
use tempfile::NamedTempFile;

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
}

impl Bundle {
    /// Opens the first of `candidates` that has the header's manifest.
    pub fn find(header: Header, candidates: &[PathBuf]) -> Result<Self> {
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
        let bundle = Self { folder, header, manifest, text, digest: expected };
        bundle.check().map(|()| bundle)
    }

    fn check(&self) -> Result<()> {
        let changed = |name| format!("{} was changed; copy it again", self.path(name).display());
        let Manifest { kernel, initramfs, firmware, payload, .. } = self.manifest;
        let boot_files = [(file::KERNEL, kernel), (file::INITRAMFS, initramfs)];
        for (name, expected) in boot_files.into_iter().chain(firmware.map(|d| (file::FIRMWARE, d)))
        {
            let content = files::read_bytes(&self.path(name), teesched_image::MAX_FILE_BYTES)?;
            ensure!(digest(&content) == expected, changed(name));
        }
        let bytes = fs::metadata(self.path(file::PAYLOAD)).map(|metadata| metadata.len());
        ensure!(bytes.ok() == Some(payload.bytes), changed(file::PAYLOAD));
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// An earlier result stays until this one is whole.
    pub fn start_result(&self) -> Result<NamedTempFile> {
        let mode = Permissions::from_mode(0o666);
        let file =
            tempfile::Builder::new().prefix("partial-").permissions(mode).tempfile_in(&self.folder);
        file.with_context(|| self.unwritable())
    }

    pub fn add_to_result(&self, result: &mut NamedTempFile, bytes: &[u8]) -> Result<()> {
        result.as_file().write_all(bytes).with_context(|| self.unwritable())
    }

    pub fn finish_result(&self, result: NamedTempFile, signature: &[u8]) -> Result<()> {
        result.as_file().sync_all().with_context(|| self.unwritable())?;
        result.persist(self.path(file::RESULT)).with_context(|| self.unwritable())?;
        let path = self.path(file::RESULT_SIGNATURE);
        Ok(files::write_atomic(&path, signature, 0o666 & !umask(), Durability::Synced)?)
    }

    fn unwritable(&self) -> String {
        format!("the result needs room, and the right to write, in {}", self.folder.display())
    }
}
