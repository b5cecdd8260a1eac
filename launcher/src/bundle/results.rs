//! Storing a run's result in its bundle.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::fcntl::{Flock, FlockArg};
use teesched_bundle::manifest::MAX_BYTES;
use teesched_bundle::results::{self, Slot};
use teesched_common::files::{self, Durability};
use teesched_common::process::umask;
use tempfile::NamedTempFile;

use super::Bundle;

impl Bundle {
    /// The folder for this task's results.
    pub(super) fn results(&self) -> PathBuf {
        results::folder(&self.folder, self.task)
    }

    pub fn start_result(&self) -> Result<NamedTempFile> {
        let mode = Permissions::from_mode(0o666);
        let (folder, mut builder) = (self.results(), tempfile::Builder::new());
        let file = fs::create_dir_all(&folder)
            .and_then(|()| builder.prefix("partial-").permissions(mode).tempfile_in(&folder));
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
        let folder = &self.results();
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
        files::read_bytes(&slot.signature(&self.results()), MAX_BYTES).ok()
    }

    fn sign(&self, slot: Slot, signature: &[u8]) -> Result<()> {
        let path = slot.signature(&self.results());
        Ok(files::write_atomic(&path, signature, 0o666 & !umask(), Durability::Synced)?)
    }

    /// A free slot of this kind, after all that are taken.
    fn next(&self, kind: fn(u32) -> Slot) -> Slot {
        let numbers = Slot::all(&self.results()).into_iter().filter_map(|slot| match slot {
            Slot::Earlier(number) | Slot::Later(number) if slot == kind(number) => Some(number),
            _ => None,
        });
        kind(numbers.max().unwrap_or(0).saturating_add(1))
    }

    fn set_aside(&self, slot: Slot) -> Result<()> {
        let (folder, earlier) = (&self.results(), self.next(Slot::Earlier));
        self.signature(slot).map(|signature| self.sign(earlier, &signature)).transpose()?;
        fs::rename(slot.result(folder), earlier.result(folder))
            .with_context(|| self.unwritable())?;
        let _ = fs::remove_file(slot.signature(folder));
        Ok(())
    }

    pub(super) fn unwritable(&self) -> String {
        format!("the result needs room, and the right to write, in {}", self.results().display())
    }
}
