//! The private directory that holds one launch's files. It is all that Gramine sees of the node,
//! apart from the trusted files.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::fcntl::{Flock, FlockArg};
use nix::unistd::getuid;
use teesched_common::files::private_tempdir;
use tempfile::TempDir;

/// The host's root directory, from here.
pub const HOST: &str = "../../..";
pub const SHIM: &str = "shim";
/// Where the first program leaves the quote.
pub const OUT: &str = "out";

const PREFIX: &str = "teesched-enclave-";
/// Memory first: the manifest holds the job's environment, which should not reach a disk.
const PARENTS: [&str; 2] = ["/dev/shm", "/tmp"];

pub struct Stage {
    folder: TempDir,
    _in_use: Flock<File>,
}

impl Stage {
    pub fn new() -> Result<Self> {
        let create = |parent| {
            sweep(Path::new(parent));
            private_tempdir(parent, PREFIX)
        };
        let folder = create(PARENTS[0])
            .or_else(|_| create(PARENTS[1]))
            .context("cannot write to /dev/shm or /tmp; free some space there")?;
        let in_use = Flock::lock(File::open(&folder)?, FlockArg::LockShared)
            .map_err(|(_, error)| anyhow!("cannot lock {}: {error}", folder.path().display()))?;
        let stage = Self { folder, _in_use: in_use };
        for name in teesched_enclave::FOLDERS.into_iter().chain([OUT]) {
            fs::create_dir(stage.path(name))?;
        }
        Ok(stage)
    }

    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        let path = self.path(name);
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|mut file| file.write_all(bytes))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Removes what this user's killed launchers left. A stage is locked before it gets any content.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        let abandoned = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(|meta| meta.is_dir() && meta.uid() == getuid().as_raw())
            && path.join(OUT).exists()
            && File::open(&path)
                .is_ok_and(|folder| Flock::lock(folder, FlockArg::LockExclusiveNonblock).is_ok());
        if abandoned {
            // Another launcher may be removing it too.
            let _ = fs::remove_dir_all(path);
        }
    }
}
