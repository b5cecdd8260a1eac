//! File sharing: which of the host's directories a guest sees, and the 9p devices that carry them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::unistd::{self, User};
use teesched_protocol::Share;

use crate::job::Job;

const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];
/// Each takes one of the 30 free slots of the guest's PCI bus.
const MAX_SHARES: usize = 24;

/// What a guest mounts over the host's root, which is the first share.
pub struct Directories {
    /// The host's directories that the job may write, parents first.
    pub shares: Vec<Share>,
    /// Those that start empty and stay in the guest's memory.
    pub private: BTreeSet<PathBuf>,
}

pub fn directories(job: &Job) -> Result<Directories> {
    // A site's list may name directories that this node lacks, or that this user may not read.
    let real = |path: &Path| {
        let path = job.cwd.join(path).canonicalize().ok()?;
        (fs::read_dir(&path).is_ok() && !is_kernel_filesystem(&path)).then_some(path)
    };
    let below_root = |path: &Path| real(path).filter(|path| path.parent().is_some());
    let named = |variable| below_root(Path::new(job.variable(variable)?));
    let passwd_home = User::from_uid(unistd::getuid()).ok().flatten().map(|user| user.dir);
    let chosen = job.platform.shared_paths.iter().chain([&job.cwd]).filter_map(|path| real(path));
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
    ensure!(
        shares.len() <= MAX_SHARES,
        "a guest can share {MAX_SHARES} directories, not {}; list their parents in `shared_paths`",
        shares.len()
    );
    Ok(Directories { shares, private })
}

/// Whether a directory is one that the guest's own kernel must provide.
fn is_kernel_filesystem(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|top| path.starts_with(top))
        && !path.starts_with("/dev/shm")
}

/// The values of QEMU's `-fsdev` and `-device` for one share. QEMU reaches files as the job's user,
/// so the host's own permissions apply.
pub fn options(Share { tag, path, writable }: &Share) -> (OsString, String) {
    let access = if *writable { "" } else { ",readonly=on" };
    let mut export =
        format!("local,id={tag},security_model=none,multidevs=remap{access},path=").into_bytes();
    for byte in path.as_encoded_bytes() {
        // A comma would start another option.
        export.extend(std::iter::repeat_n(byte, if *byte == b',' { 2 } else { 1 }));
    }
    (OsString::from_vec(export), format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"))
}
