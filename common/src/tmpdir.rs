//! The `TMPDIR` of a job in a guest, unless its user set one. The launcher makes and removes it, and
//! the epilog removes what a killed launcher or a job's steps have left.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::decision::Decision;
use crate::{Error, Result, fail};

pub const PARENT: &str = "/tmp";
pub const PREFIX: &str = "teesched-job-";

/// Short, because programs make Unix sockets in it.
pub fn of_job(job_id: u32, decision: &Decision) -> PathBuf {
    Path::new(PARENT).join(format!("{PREFIX}{job_id}-{:.8}", decision.id))
}

/// Whether a `TMPDIR` was inherited from another job, with which it will go.
pub fn is_a_jobs(path: &Path) -> bool {
    path.strip_prefix(PARENT).is_ok_and(|rest| rest.to_string_lossy().starts_with(PREFIX))
}

/// Makes the directory, unless another task of the job has.
pub fn make(path: &Path) -> Result<()> {
    let (shown, remedy) = (path.display(), "set TMPDIR to a directory of your own");
    let made = DirBuilder::new().mode(0o700).create(path);
    let found = fs::symlink_metadata(path).map_err(|e| {
        Error(format!("cannot make {shown}: {}; {remedy}", made.err().unwrap_or(e)))
    })?;
    if !found.is_dir() || found.uid() != nix::unistd::geteuid().as_raw() {
        fail!("somebody else has made {shown}; {remedy}");
    }
    Ok(())
}

/// Call it with the user's rights, never with root's.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path).or_else(|_| unlock(path).and_then(|()| fs::remove_dir_all(path)))
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Package caches and unpacked containers hold directories that even their owner may not change.
fn unlock(top: &Path) -> io::Result<()> {
    let mut waiting = vec![top.to_owned()];
    while let Some(path) = waiting.pop() {
        if fs::symlink_metadata(&path)?.is_dir() {
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
            waiting.extend(fs::read_dir(path)?.flatten().map(|entry| entry.path()));
        }
    }
    Ok(())
}
