//! A directory that appears whole or not at all.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use teesched_common::files::{folder_of, private_tempdir};
use tempfile::TempDir;

pub struct Staging {
    folder: TempDir,
    target: PathBuf,
}

impl Staging {
    /// Call it before starting any thread. A signal that ends the program removes the directory.
    pub fn new(target: &Path) -> Result<Self> {
        let is_empty = fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(
            is_empty || target.symlink_metadata().is_err(),
            "{} already exists; remove it, or give another name to -o",
            target.display()
        );
        let target = if is_empty { target.canonicalize()? } else { target.into() };
        let parent = folder_of(&target);
        let folder = fs::create_dir_all(parent)
            .and_then(|()| private_tempdir(parent, "teesched-partial-"))
            .with_context(|| format!("cannot write in {}; give -o elsewhere", parent.display()))?;

        let endings = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        endings.thread_block()?;
        let path = folder.path().to_owned();
        std::thread::spawn(move || {
            if let Ok(signal) = endings.wait() {
                // The main thread may still be adding files.
                let _ = (0..100).any(|_| fs::remove_dir_all(&path).is_ok());
                std::process::exit(128 + signal as i32);
            }
        });
        Ok(Self { folder, target })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn finish(self, mode: u32) -> Result<()> {
        fs::set_permissions(self.path(), Permissions::from_mode(mode))
            .and_then(|()| fs::rename(self.path(), &self.target))
            .with_context(|| format!("cannot make {}; give -o elsewhere", self.target.display()))
    }
}
