//! The job's view of files: the host's tree over 9p, with a few files replaced.

mod appends;

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use teesched_protocol::{Share, Spec};

use crate::system;

const NEW_ROOT: &str = "/host";
/// 500 kB is the largest message that the virtio transport takes.
const TRANSPORT: &str = "trans=virtio,version=9p2000.L,msize=512000,posixacl";
/// Programs and libraries are read again and again, and do not change.
const CACHED: &str = "cache=loose";
/// Reads and writes go straight to the host, as other jobs expect; shared mappings still work.
const COHERENT: &str = "cache=mmap,directio";

pub fn enter_host_tree(spec: &Spec) -> Result<()> {
    // These stay reachable by descriptor once the initramfs is covered.
    let init = File::open("/init")?;
    let mut replacements = Vec::new();
    for (index, file) in spec.files.iter().enumerate() {
        let path = format!("/replacement{index}");
        fs::write(&path, &file.content)?;
        fs::set_permissions(&path, Permissions::from_mode(0o555))?;
        replacements.push((File::open(path)?, &file.path));
    }

    let root = spec.shares.first().context("the launcher shared no root")?;
    mount_share(root, Path::new(NEW_ROOT))?;
    for kept in ["/dev", "/proc", "/sys"] {
        attach(kept, Path::new(&format!("{NEW_ROOT}{kept}")), MsFlags::MS_MOVE)?;
    }
    // Moving it onto / as well lets the job create user namespaces, which a plain chroot forbids.
    nix::unistd::chdir(NEW_ROOT)?;
    attach(".", Path::new("/"), MsFlags::MS_MOVE)?;
    nix::unistd::chroot(".")?;

    // Parents first, since either kind of directory may lie inside the other.
    let private = spec.private.iter().map(|path| (Path::new(path), None));
    let shared = spec.shares.iter().skip(1).map(|share| (Path::new(&share.path), Some(share)));
    for (target, share) in private.chain(shared).collect::<BTreeMap<_, _>>() {
        match share {
            Some(share) => mount_share(share, target)?,
            None => system::mount("tmpfs", target, "tmpfs", MsFlags::MS_NOSUID, "size=100%")?,
        }
    }
    let commands = spec.stand_ins.iter().map(|path| (&init, path));
    for (source, target) in replacements.iter().map(|(file, path)| (file, *path)).chain(commands) {
        let target = Path::new(target);
        if !target.exists() {
            // It lay in a directory that is now private.
            fs::create_dir_all(target.parent().unwrap_or(target))
                .and_then(|()| File::create(target))
                .with_context(|| format!("cannot create {} in the guest", target.display()))?;
        }
        attach(&format!("/proc/self/fd/{}", source.as_raw_fd()), target, MsFlags::MS_BIND)?;
    }
    appends::serve(&spec.shares)
        .context("the guest's kernel lacks seccomp; build the image from another")
}

fn mount_share(share: &Share, target: &Path) -> Result<()> {
    let (access, caching) =
        if share.writable { (MsFlags::empty(), COHERENT) } else { (MsFlags::MS_RDONLY, CACHED) };
    let flags = access | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    system::mount(&share.tag, target, "9p", flags, &format!("{TRANSPORT},{caching}"))
}

fn attach(source: &str, target: &Path, how: MsFlags) -> Result<()> {
    nix::mount::mount(Some(source), target, None::<&str>, how, None::<&str>)
        .with_context(|| format!("cannot set up {} in the guest", target.display()))
}
