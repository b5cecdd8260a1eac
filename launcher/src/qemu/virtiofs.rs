//! Sharing over virtiofs: the file server's process, which is this program under another command.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use teesched_common::files::private_tempdir;
use teesched_common::site::QemuSettings;
use teesched_common::tmpdir;
use teesched_files::Export;
use teesched_protocol::Boot;

use super::files::KERNEL_FOLDERS;

pub const SERVE_FILES: &str = "serve-files";
const PAGE_BYTES: u64 = 4096;

/// The socket is on stdin.
pub fn serve_files(export: &Export) -> Result<ExitCode> {
    nix::sys::prctl::set_name(c"teesched-files")?;
    teesched_files::serve(io::stdin().as_fd().try_clone_to_owned()?.into(), export)?;
    Ok(ExitCode::SUCCESS)
}

/// A queue holds this many requests, each of up to this many pages. Writes fail once the guest has
/// run out of bounce buffers, so a full queue must fit in them with room to spare.
pub fn queue_size(guest_mib: u64) -> u16 {
    let room = (QemuSettings::bounce_mib(guest_mib) << 20) / 3;
    let fits = |size: &u16| u64::from(*size).pow(2) * PAGE_BYTES <= room;
    [256, 128].into_iter().find(fits).unwrap_or(64)
}

/// The server's command, and QEMU's connection to it.
pub fn server(boot: &Boot, guest_mib: u64) -> Result<(Command, UnixStream)> {
    let (listener, connection) = private_socket().context("cannot make a socket in /tmp")?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("teesched-files").arg(SERVE_FILES).stdin(OwnedFd::from(listener));
    command.arg(format!("--queue-size={}", queue_size(guest_mib)));
    for path in &boot.shared {
        command.arg("--writable").arg(path);
    }
    let kernel = KERNEL_FOLDERS.map(Into::into);
    let replaced = boot.files.iter().map(|file| &file.path);
    for path in kernel.iter().chain(&boot.private).chain(&boot.commands).chain(replaced) {
        command.arg("--covered").arg(path);
    }
    Ok((command, connection))
}

/// A listener with one connection, and no name by which anybody else could make another.
fn private_socket() -> io::Result<(UnixListener, UnixStream)> {
    let folder = private_tempdir(tmpdir::PARENT, ".tmp")?;
    let path = folder.path().join("files");
    Ok((UnixListener::bind(&path)?, UnixStream::connect(&path)?))
}
