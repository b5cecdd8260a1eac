//! The private directory that a job in a guest has on its node. It holds the job's `TMPDIR`, and the
//! sockets at which its tasks meet. Its name is random, so nobody else can take it first.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::decision::Decision;

pub const PARENT: &str = "/tmp";
/// Where linked guests show the job's `TMPDIR`, which has another name on each node.
pub const IN_LINKED_GUESTS: &str = "/dev/teesched/tmp";
const PREFIX: &str = "teesched-job-";
/// A longer path is shortened before it is removed, which limits the depth of a tree.
const LONGEST_PATH: usize = 1024;

/// Makes a new one. Its name is short, because programs make Unix sockets in it.
pub fn make(job_id: u32) -> io::Result<PathBuf> {
    Ok(crate::files::private_tempdir(PARENT, &format!("{PREFIX}{job_id}-"))?.keep())
}

/// Whether it is a directory of this user's, and no link to one.
pub fn belongs_to(path: &Path, uid: u32) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir() && found.uid() == uid)
}

/// The `TMPDIR` that release 0.1.0 gave to a job that is still running. Its files must stay there.
pub fn from_before_upgrade(job_id: u32, decision: &Decision) -> Option<PathBuf> {
    let path = Path::new(PARENT).join(format!("{PREFIX}{job_id}-{:.8}", decision.id));
    let is_private = fs::symlink_metadata(&path).is_ok_and(|found| found.mode() & 0o022 == 0);
    (is_private && belongs_to(&path, decision.uid)).then_some(path)
}

/// Whether a `TMPDIR` was inherited from another job, with which it will go.
pub fn is_a_jobs(path: &Path) -> bool {
    path.starts_with(IN_LINKED_GUESTS)
        || path.strip_prefix(PARENT).is_ok_and(|rest| rest.to_string_lossy().starts_with(PREFIX))
}

/// Call it with the user's rights, never with root's.
pub fn remove(path: &Path) -> io::Result<()> {
    match loosen(path).and_then(|()| fs::remove_dir_all(path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Opens the directories that even their owner may not change, as in package caches. Moves deep ones
/// to the top, since `remove_dir_all` recurses, and an epilog that crashes drains its node.
fn loosen(top: &Path) -> io::Result<()> {
    let mut waiting = vec![top.to_owned()];
    while let Some(mut path) = waiting.pop() {
        // The launcher and the keeper may both be at it.
        let Some(found) = fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_dir) else {
            continue;
        };
        if found.mode() & 0o700 != 0o700 {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
        }
        if path.as_os_str().len() > LONGEST_PATH {
            let shallow = tempfile::tempdir_in(top)?.keep();
            fs::rename(std::mem::replace(&mut path, shallow), &path)?;
        }
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        waiting.extend(folders.map(|entry| entry.path()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_is_removed_and_no_link_is_followed() {
        let (top, outside) = (make(0).unwrap(), tempfile::tempdir().unwrap());
        fs::write(outside.path().join("kept"), "").unwrap();
        let (tree, above) = (top.join("a"), top.join("b"));
        fs::create_dir(&tree).unwrap();
        std::os::unix::fs::symlink(outside.path(), tree.join("link")).unwrap();
        for _ in 0..3000 {
            fs::create_dir(&above).unwrap();
            fs::rename(&tree, above.join("a")).unwrap();
            fs::rename(&above, &tree).unwrap();
        }
        let folder = top.clone();
        let small_stack = std::thread::Builder::new().stack_size(256 << 10);
        small_stack.spawn(move || remove(&folder)).unwrap().join().unwrap().unwrap();
        assert!(!top.exists() && outside.path().join("kept").exists());
    }
}
