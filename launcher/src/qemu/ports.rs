//! `--tee-port`: the node listens, and each connection goes to the same port in the guest.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use teesched_protocol::channels::{Channels, Service};

use crate::job::Job;

pub type Listeners = Vec<(u16, TcpListener)>;

/// Every guest of a job serves the job's ports, or fails. So only the first can have any.
pub fn listen(job: &Job, is_first_guest: bool) -> Result<Listeners> {
    let bind = |&port: &u16| {
        ensure!(
            is_first_guest,
            "--tee-port={port} goes to the guest of another step of this job; wait for that step, \
             or enter its guest by giving this one --jobid and --overlap"
        );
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
