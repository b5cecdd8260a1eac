//! `--tee-port`: the node listens, and each connection goes to the same port in the guest.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use teesched_protocol::channels::{Channels, Service};

use crate::job::Job;

pub type Listeners = Vec<(u16, TcpListener)>;

pub fn listen(job: &Job) -> Result<Listeners> {
    let bind = |&port: &u16| {
        let allowed =
            job.platform.ports().filter(|ports| (ports.first..=ports.last).contains(&port));
        let allowed = allowed.with_context(|| {
            format!("the site no longer allows --tee-port={port}; submit the job again")
        })?;
        let listener = TcpListener::bind((allowed.address, port)).with_context(|| {
            format!("--tee-port={port} is not free on this node; choose another")
        })?;
        Ok((port, listener))
    };
    job.ports.iter().map(bind).collect()
}

pub fn serve(listeners: Listeners, guest: &Arc<Channels>) {
    for (port, listener) in listeners {
        let guest = Arc::clone(guest);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = client.set_nodelay(true);
                guest.connect(Service::Port(port), client);
            }
        });
    }
}
