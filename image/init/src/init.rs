//! The guest's life: greet the launcher, set the machine up, and serve what the launcher asks for.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, bail};
use teesched_protocol::channels::{Channels, Service, Side};
use teesched_protocol::{Boot, FromInit, PROTOCOL, receive, send};

use crate::{HOME, SUPERVISOR, files, network, slurm, steps, system};

pub fn run() -> Result<()> {
    let port = system::start()?;
    send(&port, &FromInit::Hello(PROTOCOL))?;
    let boot: Boot = receive(&port)?;
    let calls = match set_up(&boot) {
        Ok(calls) => calls,
        Err(error) => {
            send(&port, &FromInit::Failed(format!("{error:#}")))?;
            // The launcher ends the guest, which is quicker than a shutdown.
            loop {
                thread::park();
            }
        }
    };
    send(&port, &FromInit::Ready)?;

    let channels = Channels::new(port, Side::Guest);
    let outwards = Arc::clone(&channels);
    thread::spawn(move || {
        calls.incoming().flatten().for_each(|call| outwards.connect(Service::Commands, call));
    });
    channels.run(|service| match service {
        Service::Task => start_supervisor(),
        Service::Port(port) => network::connect(boot.network, port),
        Service::Commands => Err(io::ErrorKind::Unsupported.into()),
    });
    bail!("the launcher has gone")
}

/// Returns the socket that our copies of Slurm's commands call.
fn set_up(boot: &Boot) -> Result<UnixListener> {
    system::configure(boot)?;
    network::start(boot.network)?;
    files::enter_host_tree(boot)?;
    fs::create_dir(steps::STATE)?;
    let calls = UnixListener::bind(slurm::SOCKET)?;
    for path in [steps::STATE, slurm::SOCKET] {
        chown(path, Some(boot.uid), None)?;
    }
    Ok(calls)
}

fn start_supervisor() -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut supervisor = Command::new(Path::new(HOME).join(SUPERVISOR));
    supervisor.stdin(OwnedFd::from(theirs));
    thread::spawn(move || supervisor.status().inspect_err(|e| eprintln!("teesched-init: {e}")));
    Ok(ours.into())
}
