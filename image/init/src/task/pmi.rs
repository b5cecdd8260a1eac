//! An MPI rank's line to the Slurm that started it from outside, by which it finds the others.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use teesched_protocol::channels::{Channels, Service, Side};
use teesched_protocol::{Pmi, Task, ToHost};

use super::Link;
use crate::environment;

/// Points the task's variables at a line of its own. Returns where the launcher's part of it is to
/// be written, and any socket that the task is to inherit.
pub fn forward(
    task: &mut Task,
    link: &'static Link,
) -> io::Result<Option<(UnixStream, Option<UnixStream>)>> {
    let Some(kind) = task.pmi else { return Ok(None) };
    let carry = |bytes| link.send(&ToHost::Pmi(bytes));
    let (channels, incoming) =
        Channels::nested(Side::Guest, carry, |_| Err(io::ErrorKind::Unsupported.into()))?;
    match kind {
        Pmi::Descriptor => {
            let (ours, theirs) = UnixStream::pair()?;
            fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
            environment::set(&mut task.env, [("PMI_FD", theirs.as_raw_fd().to_string())]);
            channels.connect(Service::Pmi, ours);
            Ok(Some((incoming, Some(theirs))))
        }
        Pmi::Port => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let address = listener.local_addr()?;
            for (name, value) in &mut task.env {
                let is_uri = name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI");
                let server = value.to_str().and_then(|uri| uri.split_once(';')).filter(|_| is_uri);
                if let Some((server, _)) = server {
                    *value = format!("{server};tcp4://{address}").into();
                }
            }
            // Its other stores are memory that is shared with the node.
            environment::set(
                &mut task.env,
                [("PMIX_MCA_gds", "hash"), ("PMIX_GDS_MODULE", "hash")],
            );
            thread::spawn(move || {
                for rank in listener.incoming().flatten() {
                    let _ = rank.set_nodelay(true);
                    channels.connect(Service::Pmi, rank);
                }
            });
            Ok(Some((incoming, None)))
        }
    }
}
