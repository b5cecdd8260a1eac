//! A guest's file server: the node's whole tree over virtiofs, as the user who runs it.
//!
//! The virtiofsd crate decodes FUSE, and rust-vmm's crates speak vhost-user. The file system is our
//! own, because virtiofsd's needs root for supplementary groups and has no locks.

mod appends;
mod attributes;
mod caller;
mod descriptors;
mod device;
mod errands;
mod extras;
mod handles;
mod identity;
mod locks;
mod mappings;
mod node;
mod nodes;
mod operations;
mod places;
mod request;
mod tree;
mod waiting;
mod wishes;
mod workers;

use std::fmt::Display;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use vhost::vhost_user::Error::{Disconnected, PartialMessage};
use vhost_user_backend::{Error::HandleRequest, VhostUserDaemon};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

pub use self::descriptors::{receive, send};

/// Starts the line in which the server says why it has ended the job.
pub const MARK: &str = "teesched-files: ";

#[derive(clap::Args)]
pub struct Export {
    /// The directories in which the guest may write, within the user's own permissions.
    #[arg(long)]
    pub writable: Vec<PathBuf>,
    /// What the guest mounts something of its own over.
    #[arg(long)]
    pub covered: Vec<PathBuf>,
    /// The length of the device's queue.
    #[arg(long)]
    pub queue_size: u16,
}

/// Serves the QEMU that has connected to `listener`, until it ends.
pub fn serve(listener: UnixListener, export: &Export) -> Result<()> {
    // A thread that stopped would leave the guest waiting for it.
    std::panic::set_hook(Box::new(|panic| end_job(panic)));
    descriptors::prepare()?;
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let device = Arc::new(device::Device::new(export, memory.clone())?);
    let fault = |error| anyhow!("{error}");
    let mut daemon =
        VhostUserDaemon::new("files".into(), Arc::clone(&device), memory).map_err(fault)?;
    device.workers.listen_to(daemon.get_epoll_handlers()[0].as_raw_fd())?;
    daemon.start(&mut listener.into()).map_err(fault)?;
    match daemon.wait() {
        Ok(()) | Err(HandleRequest(Disconnected | PartialMessage)) => Ok(()),
        // Dropping the daemon would wait for its workers, and leave the guest waiting too.
        Err(error) => end_job(format!("cannot serve this QEMU: {error}; try another release")),
    }
}

/// For a fault that no system call of the job can report. The job fails with its file server.
fn end_job(why: impl Display) -> ! {
    eprintln!("\n{MARK}{}", why.to_string().replace('\n', " "));
    std::process::exit(1)
}

fn fail<T>(code: i32) -> std::io::Result<T> {
    Err(std::io::Error::from_raw_os_error(code))
}
