//! The job's view of files: the node's tree, with a few files replaced.

mod calls;
mod errands;
mod intercept;
mod locks;
mod transfer;

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{io, thread};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::MsFlags;
use nix::sys::stat::Mode;
use teesched_protocol::{Boot, FILES_TAG, ioctl};

use crate::system::{self, attach};

const NEW_ROOT: &str = "/host";

pub fn enter_host_tree(boot: &Boot) -> Result<()> {
    // These stay reachable by descriptor once the initramfs is covered.
    let init = File::open("/init")?;
    let mut replacements = Vec::new();
    for (index, file) in boot.files.iter().enumerate() {
        let path = format!("/replacement{index}");
        fs::write(&path, &file.content)?;
        fs::set_permissions(&path, Permissions::from_mode(0o555))?;
        replacements.push((File::open(path)?, &file.path));
    }

    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    system::mount(FILES_TAG, Path::new(NEW_ROOT), "virtiofs", flags, "")?;
    let covers = covers(boot)?;
    for kept in ["/dev", "/proc", "/sys"] {
        attach(kept, Path::new(&format!("{NEW_ROOT}{kept}")), MsFlags::MS_MOVE)?;
    }
    // Moving it onto / as well lets the job create user namespaces, which a plain chroot forbids.
    nix::unistd::chdir(NEW_ROOT)?;
    attach(".", Path::new("/"), MsFlags::MS_MOVE)?;
    nix::unistd::chroot(".")?;

    for (target, of_node) in covers {
        if let Some(folder) = of_node {
            fs::create_dir_all(target)?;
            bind(&folder, target)?;
        } else {
            system::mount("tmpfs", target, "tmpfs", MsFlags::MS_NOSUID, "size=100%")?;
        }
    }
    let commands = boot.commands.iter().map(|path| (&init, path));
    for (source, target) in replacements.iter().map(|(file, path)| (file, *path)).chain(commands) {
        let target = Path::new(target);
        if !target.exists() {
            // It lay in a directory that is now private.
            fs::create_dir_all(target.parent().unwrap_or(target))
                .and_then(|()| File::create(target))
                .with_context(|| format!("cannot create {} in the guest", target.display()))?;
        }
        bind(source, target)?;
    }
    help_server(boot).context("the guest's kernel lacks seccomp; build the image from another")
}

/// Does for the file server what virtiofs has no message for.
fn help_server(boot: &Boot) -> io::Result<()> {
    let root = &*Box::leak(File::open("/")?.into());
    thread::spawn(|| locks::interrupt_waiters(root));
    thread::spawn(|| errands::serve(root));
    Ok(calls::serve(boot.nodes.are_linked())?)
}

/// Hands the node what was written through shared mappings. It need not reach the node's disks.
pub fn flush() {
    let shallow = |on| File::open("/").map(|root| ask_server(&root, ioctl::SHALLOW_SYNC, on));
    let _ = shallow(1);
    nix::unistd::sync();
    let _ = shallow(0);
}

/// The private directories, as `None`, and those of the node that something else would hide.
/// Parents first, since any kind of directory may lie inside another.
fn covers(boot: &Boot) -> Result<BTreeMap<&Path, Option<OwnedFd>>> {
    let private = boot.private.iter().map(Path::new);
    let mut covers: BTreeMap<_, _> = private.clone().map(|path| (path, None)).collect();
    for path in boot.shared.iter().map(Path::new) {
        if private.clone().chain([Path::new("/dev")]).any(|up| path.starts_with(up)) {
            let on_node = Path::new(NEW_ROOT).join(path.strip_prefix("/")?);
            let folder = open(&on_node, OFlag::O_PATH | OFlag::O_DIRECTORY, Mode::empty())
                .with_context(|| format!("cannot reach {} from the guest", path.display()))?;
            covers.insert(path, Some(folder));
        }
    }
    Ok(covers)
}

fn bind(source: &impl AsRawFd, target: &Path) -> Result<()> {
    attach(&format!("/proc/self/fd/{}", source.as_raw_fd()), target, MsFlags::MS_BIND)
}

/// One of the [`ioctl`] requests that take a number. It fails on a file that is not the node's.
fn ask_server(file: &impl AsRawFd, request: u32, argument: u64) -> nix::Result<i32> {
    // SAFETY: these requests carry no pointer.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request.into(), argument) })
}
