//! File sharing: which of the host's directories a guest sees.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nix::unistd::{self, User};

use crate::job::Job;

/// The guest's own kernel provides these.
pub const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];
const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];

/// What a guest mounts over the host's root.
pub struct Directories {
    /// The host's directories that the job may write.
    pub shared: BTreeSet<PathBuf>,
    /// Those that start empty and stay in the guest's memory.
    pub private: BTreeSet<PathBuf>,
}

pub fn directories(job: &Job) -> Directories {
    // A site's list may name directories that this node lacks, or that this user may not enter.
    let real = |path: &Path| {
        let path = job.cwd.join(path).canonicalize().ok()?;
        (path.is_dir() && !is_kernel_filesystem(&path)).then_some(path)
    };
    let below_root = |path: &Path| real(path).filter(|path| path.parent().is_some());
    let named = |variable| below_root(Path::new(job.variable(variable)?));
    let passwd_home = User::from_uid(unistd::getuid()).ok().flatten().map(|user| user.dir);
    let own = [&job.cwd].into_iter().chain(job.recorder.as_ref().map(|recorder| &recorder.folder));
    let chosen = job.platform.shared_paths.iter().chain(own).filter_map(|path| real(path));
    let mut wanted: BTreeSet<PathBuf> =
        chosen.chain(named("HOME")).chain(passwd_home.as_deref().and_then(below_root)).collect();

    let temporary = TEMPORARY.iter().filter_map(|path| real(Path::new(path)));
    let mut private = BTreeSet::new();
    if job.platform.qemu.private_tmp {
        private.extend(temporary);
        wanted.retain(|path| !private.contains(path));
    } else {
        wanted.extend(temporary);
    }
    // The nearest directory that is mounted above a path decides what is seen there.
    let is_private = |path: &Path, private: &BTreeSet<PathBuf>, shared: &BTreeSet<PathBuf>| {
        let mut above = path.ancestors().filter(|up| up.parent().is_some());
        above.find_map(|up| {
            (private.contains(up) || shared.contains(up)).then(|| private.contains(up))
        })
    };
    if let Some(tmpdir) = named("TMPDIR") {
        let stays_inside = is_private(&tmpdir, &private, &wanted) == Some(true);
        if stays_inside { &mut private } else { &mut wanted }.insert(tmpdir);
    }

    // The root does not count: the guest's own /dev/shm covers a part of it.
    let is_topmost = |path: &&PathBuf| {
        path.parent().is_none_or(|up| is_private(up, &private, &wanted) != Some(false))
    };
    Directories { shared: wanted.iter().filter(is_topmost).cloned().collect(), private }
}

fn is_kernel_filesystem(path: &Path) -> bool {
    KERNEL_FOLDERS.iter().any(|top| path.starts_with(top)) && !path.starts_with("/dev/shm")
}
