//! A sealed job's directory, as its node sees it. The checks here only find accidents early: the
//! guest and the broker trust none of them.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{Flock, FlockArg};
use teesched_bundle::bytes::{Bytes, Digest, digest};
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_bundle::results::Slot;
use teesched_common::files::{self, Durability};
use teesched_common::process::umask;
use teesched_common::sealed::Header;
use tempfile::NamedTempFile;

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
    /// The time from the signal that stops the job to the one that kills its launcher.
    pub kill_wait: Duration,
    /// The broker's signed word that it gave the key. It is kept however the launch ends.
    pub release: OnceLock<Vec<u8>>,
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
        let bundle = Self {
            folder,
            header,
            manifest,
            text,
            digest: expected,
            kill_wait: KILL_WAIT,
            release: OnceLock::new(),
        };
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

    pub fn start_result(&self) -> Result<NamedTempFile> {
        let mode = Permissions::from_mode(0o666);
        let file =
            tempfile::Builder::new().prefix("partial-").permissions(mode).tempfile_in(&self.folder);
        file.with_context(|| self.unwritable())
    }

    pub fn add_to_result(&self, result: &mut NamedTempFile, bytes: &[u8]) -> Result<()> {
        result.as_file().write_all(bytes).with_context(|| self.unwritable())
    }

    /// Keeps every other run's result, at whichever step the launcher is killed. `draft` is the
    /// signature of a lesser result of this run, which goes. Returns the result's path.
    pub fn finish_result(
        &self,
        result: NamedTempFile,
        signature: &[u8],
        has_failed: bool,
        draft: Option<&[u8]>,
    ) -> Result<PathBuf> {
        result.as_file().sync_all().with_context(|| self.unwritable())?;
        let folder = &self.folder;
        // Two runs may end at once. Not every file system has locks.
        let _lock = File::open(folder).map(|it| Flock::lock(it, FlockArg::LockExclusive));
        let is_draft = |slot: &Slot| draft.is_some() && self.signature(*slot).as_deref() == draft;
        let taken = Slot::all(folder);
        let slot = if has_failed && taken.contains(&Slot::Main) && !is_draft(&Slot::Main) {
            self.next(Slot::Later)
        } else {
            taken
                .into_iter()
                .filter(|slot| *slot >= Slot::Main)
                .try_for_each(|slot| self.set_aside(slot))?;
            Slot::Main
        };
        self.sign(slot, signature)?;
        result.persist(slot.result(folder)).with_context(|| self.unwritable())?;
        for lesser in Slot::all(folder).into_iter().filter(is_draft) {
            fs::remove_file(lesser.result(folder))?;
            fs::remove_file(lesser.signature(folder))?;
        }
        Ok(slot.result(folder))
    }

    fn signature(&self, slot: Slot) -> Option<Vec<u8>> {
        files::read_bytes(&slot.signature(&self.folder), MAX_BYTES).ok()
    }

    fn sign(&self, slot: Slot, signature: &[u8]) -> Result<()> {
        let path = slot.signature(&self.folder);
        Ok(files::write_atomic(&path, signature, 0o666 & !umask(), Durability::Synced)?)
    }

    /// A free slot of this kind, after all that are taken.
    fn next(&self, kind: fn(u32) -> Slot) -> Slot {
        let numbers = Slot::all(&self.folder).into_iter().filter_map(|slot| match slot {
            Slot::Earlier(number) | Slot::Later(number) if slot == kind(number) => Some(number),
            _ => None,
        });
        kind(numbers.max().unwrap_or(0).saturating_add(1))
    }

    fn set_aside(&self, slot: Slot) -> Result<()> {
        let (folder, earlier) = (&self.folder, self.next(Slot::Earlier));
        self.signature(slot).map(|signature| self.sign(earlier, &signature)).transpose()?;
        fs::rename(slot.result(folder), earlier.result(folder))
            .with_context(|| self.unwritable())?;
        let _ = fs::remove_file(slot.signature(folder));
        Ok(())
    }

    fn unwritable(&self) -> String {
        format!("the result needs room, and the right to write, in {}", self.folder.display())
    }
}
