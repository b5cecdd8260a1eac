//! The guest's life: greet the launcher, set the machine up, and serve what the launcher asks for.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};
use teesched_protocol::channels::{Channels, Service, Side};
use teesched_protocol::{Boot, FromInit, HOLD, PROTOCOL, STEPS, receive, send};

use crate::steps::OnDemand;
use crate::steps::prolog::PROLOG;
use crate::{HOME, SUPERVISOR, files, link, network, proxy, system};

pub fn run() -> Result<()> {
    let port = system::start()?;
    send(&port, &FromInit::Hello(PROTOCOL))?;
    let boot: &Boot = Box::leak(receive(&port)?);
    let (calls, steps) = match set_up(boot, &port) {
        Ok(ready) => ready,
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
        Service::Port(port) => network::connect(boot, port),
        Service::EndSteps => steps.end(),
        Service::Commands | Service::Pmi => Err(io::ErrorKind::Unsupported.into()),
    });
    bail!("the launcher has gone")
}

/// Returns the socket that our stand-ins for Slurm's commands call, and what runs the job's steps.
fn set_up(boot: &'static Boot, port: &File) -> Result<(UnixListener, OnDemand)> {
    system::configure(boot)?;
    [STEPS, HOLD, PROLOG].iter().try_for_each(|path| system::add_name(path.as_ref()))?;
    network::start(boot.network)?;
    let exchange = |own| send(port, &FromInit::Key(own)).and_then(|()| receive(port));
    link::start(boot, exchange).context("cannot link the guest to the job's others")?;
    files::enter_host_tree(boot)?;
    link::share_tmpdir(boot)?;
    let calls = UnixListener::bind(proxy::SOCKET)?;
    chown(proxy::SOCKET, Some(boot.steps.uid), None)?;
    Ok((calls, OnDemand::listen(boot)?))
}

fn start_supervisor() -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut supervisor = Command::new(Path::new(HOME).join(SUPERVISOR));
    supervisor.stdin(OwnedFd::from(theirs));
    thread::spawn(move || supervisor.status().inspect_err(|e| eprintln!("teesched-init: {e}")));
    Ok(ours.into())
}
