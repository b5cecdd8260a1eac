//! Storing what a job with `--keep` keeps. Each run's disk has a name of its own, until the broker
//! has said which one stands.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use teesched_bundle::disk::Disk;
use teesched_bundle::results::KEPT;
use tempfile::NamedTempFile;

use super::Bundle;

const OFFERED: &str = "offered-";

impl Bundle {
    fn offered(&self, disk: &Disk) -> PathBuf {
        self.results().join(format!("{OFFERED}{:.16}.img", disk.hash))
    }

    pub fn add_to_kept(&self, file: &NamedTempFile, at: u64, bytes: &[u8]) -> Result<()> {
        file.as_file().write_all_at(bytes, at).with_context(|| self.unwritable())
    }

    pub fn offer(&self, file: NamedTempFile, disk: &Disk) -> Result<()> {
        let store = || {
            file.as_file().sync_all()?;
            file.persist(self.offered(disk))?;
            // Not every file system can sync a directory.
            let _ = File::open(self.results())?.sync_all();
            anyhow::Ok(())
        };
        store().with_context(|| self.unwritable())
    }

    /// The run that offered this disk may have been killed before it got here.
    pub fn settle(&self, disk: &Disk) -> Result<PathBuf> {
        let path = self.results().join(KEPT);
        let _ = fs::rename(self.offered(disk), &path);
        ensure!(
            File::open(&path).is_ok_and(|file| disk.is_in(&file, 0)),
            "this task's output was committed, but {} is missing or changed; restore it, or seal \
             the job again",
            path.display()
        );
        for entry in fs::read_dir(self.results())?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(OFFERED) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(path)
    }
}
