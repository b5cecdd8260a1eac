//! A directory that appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{geteuid, gethostname};
use teesched_bundle::bytes::Bytes;
use teesched_common::files::{folder_of, private_tempdir};
use tempfile::TempDir;

pub struct Staging {
    folder: TempDir,
    target: PathBuf,
    /// What the user named it with.
    option: &'static str,
    /// Marks the directory as in use, where the file system has locks.
    _lock: Option<Flock<File>>,
    _sweeper: Option<Sweeper>,
}

/// A process that removes a directory once this one has gone, even by SIGKILL.
struct Sweeper(Child);

impl Sweeper {
    fn start(folder: &Path) -> Option<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r _; command -p rm -rf -- "$0""#]).arg(folder).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().ok().map(Self)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.0.wait();
    }
}

fn lock(folder: &Path) -> Option<Flock<File>> {
    Flock::lock(File::open(folder).ok()?, FlockArg::LockExclusiveNonblock).ok()
}

/// Removes what was left when a sweeper died too, as in a power cut.
fn remove_abandoned(parent: &Path, prefix: &str) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        let is_abandoned = entry.file_name().to_string_lossy().starts_with(prefix)
            && entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
            // An empty one may be about to be locked.
            && fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some())
            && lock(&path).is_some();
        if is_abandoned {
            let _ = fs::remove_dir_all(path);
        }
    }
}

impl Staging {
    /// Refuses a target that holds something. Says whether it is an empty directory.
    pub fn check_free(target: &Path, option: &str) -> Result<bool> {
        let is_empty = fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(
            is_empty || target.symlink_metadata().is_err(),
            "{} already exists; remove it, or give another name to {option}",
            target.display()
        );
        Ok(is_empty)
    }

    /// One that is never finished.
    pub fn scratch() -> Result<Self> {
        Self::for_option(&std::env::temp_dir().join(Bytes::<16>::random()?.to_string()), "TMPDIR")
    }

    pub fn new(target: &Path) -> Result<Self> {
        Self::for_option(target, "-o")
    }

    /// Call it before starting any thread. However the program ends, the directory is removed.
    pub fn for_option(target: &Path, option: &'static str) -> Result<Self> {
        let target =
            if Self::check_free(target, option)? { target.canonicalize()? } else { target.into() };
        let parent = folder_of(&target);
        // A directory's lock may not be seen from another machine.
        let prefix = format!("teesched-partial-{}+", gethostname()?.to_string_lossy());
        remove_abandoned(parent, &prefix);
        let folder = fs::create_dir_all(parent)
            .and_then(|()| private_tempdir(parent, &prefix))
            .with_context(|| {
                format!("cannot write in {}; give {option} elsewhere", parent.display())
            })?;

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
        Ok(Self {
            _lock: lock(folder.path()),
            _sweeper: Sweeper::start(folder.path()),
            folder,
            target,
            option,
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn finish(self, mode: u32) -> Result<()> {
        fs::set_permissions(self.path(), Permissions::from_mode(mode))
            .and_then(|()| fs::rename(self.path(), &self.target))
            .with_context(|| {
                format!("cannot make {}; give {} elsewhere", self.target.display(), self.option)
            })
    }
}
