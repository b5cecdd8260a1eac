//! File sharing: which of the host's directories a guest sees.

pub mod ninep;
pub mod virtiofs;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nix::unistd::{self, User};
use teesched_common::site::FileSharing;
use teesched_protocol::Share;

use crate::job::Job;

/// The guest's own kernel provides these.
pub const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];
const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];

/// What a guest mounts over the host's root, which is the first share.
pub struct Directories {
    /// The host's directories that the job may write, parents first.
    pub shares: Vec<Share>,
    /// Those that start empty and stay in the guest's memory.
    pub private: BTreeSet<PathBuf>,
}

pub fn directories(job: &Job) -> Directories {
    let can_share = match job.platform.qemu.file_sharing {
        FileSharing::Virtiofs => Path::is_dir,
        FileSharing::NineP => ninep::can_share,
    };
    // A site's list may name directories that this node lacks, or that this user may not enter.
    let real = |path: &Path| {
        let path = job.cwd.join(path).canonicalize().ok()?;
        (can_share(&path) && !is_kernel_filesystem(&path)).then_some(path)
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

    let share = |index: usize, path: &Path| Share {
        tag: format!("share{index}"),
        path: path.into(),
        writable: wanted.contains(path),
    };
    let mut shares = vec![share(0, Path::new("/"))];
    for path in &wanted {
        // The root does not count: the guest's own /dev/shm covers a part of it.
        if path.parent().is_some_and(|up| is_private(up, &private, &wanted) != Some(false)) {
            shares.push(share(shares.len(), path));
        }
    }
    Directories { shares, private }
}

fn is_kernel_filesystem(path: &Path) -> bool {
    KERNEL_FOLDERS.iter().any(|top| path.starts_with(top)) && !path.starts_with("/dev/shm")
}
