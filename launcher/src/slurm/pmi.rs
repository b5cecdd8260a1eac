//! The line by which an MPI rank that `srun` starts from outside finds the others. Without it, each
//! would take itself for a job of one rank.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{getsockopt, sockopt};
use teesched_common::asked::command::has;
use teesched_common::process::warn;
use teesched_protocol::{CHUNK_BYTES, Pmi};

use crate::job::PmiLine;

/// The commands of PMI-1 and PMI-2, but for those that have `srun` run a program on its own host.
const HARMLESS: &str = "abort barrier_in create_kvs destroy_kvs finalize fullinit get get_appnum \
    get_maxes get_my_kvsname get_universe_size getbyidx info-getjobattr info-getnodeattr \
    info-putnodeattr init job-connect job-disconnect job-getid kvs-fence kvs-get kvs-put \
    lookup_name name-lookup name-publish name-unpublish publish_name put ring unpublish_name";

/// From the variables that Slurm has given this process.
pub fn find() -> Result<Option<PmiLine>> {
    let line = descriptor().or_else(port);
    ensure!(
        line.is_some() || std::env::var_os("PMIX_NAMESPACE").is_none(),
        "this PMIx has no TCP address that can be passed into a guest; run this srun in a batch script"
    );
    Ok(line)
}

fn descriptor() -> Option<PmiLine> {
    let number: i32 =
        std::env::var("PMI_FD").ok()?.parse().ok().filter(|fd| *fd > libc::STDERR_FILENO)?;
    // SAFETY: if it is not open, the next call fails.
    let inherited = unsafe { BorrowedFd::borrow_raw(number) };
    getsockopt(&inherited, sockopt::SockType).ok()?;
    fcntl(inherited, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
    let connect = move || without_spawning(inherited.try_clone_to_owned()?.into());
    Some(PmiLine { kind: Pmi::Descriptor, connect: Arc::new(connect) })
}

fn port() -> Option<PmiLine> {
    let address = |(name, uri): (std::ffi::OsString, std::ffi::OsString)| {
        name.to_str()?.strip_prefix("PMIX_SERVER_URI")?;
        let address: SocketAddr = uri.to_str()?.split_once("://")?.1.parse().ok()?;
        Some(address).filter(|address| address.ip().is_loopback())
    };
    let server = std::env::vars_os().find_map(address)?;
    let connect =
        move || TcpStream::connect(server).and_then(|to| to.set_nodelay(true).map(|()| to.into()));
    Some(PmiLine { kind: Pmi::Port, connect: Arc::new(connect) })
}

/// A socket that leads to `server`, and is cut if the rank asks for new processes.
fn without_spawning(server: UnixStream) -> io::Result<OwnedFd> {
    let (rank, theirs) = UnixStream::pair()?;
    let (mut answers, mut to_rank) = (server.try_clone()?, rank.try_clone()?);
    thread::spawn(move || {
        io::copy(&mut answers, &mut to_rank).and(to_rank.shutdown(Shutdown::Write))
    });
    thread::spawn(move || {
        let (mut chunk, mut held) = (vec![0; CHUNK_BYTES], Vec::new());
        while let Ok(count @ 1..) = (&rank).read(&mut chunk) {
            held.extend_from_slice(&chunk[..count]);
            let is_whole = held.ends_with(b"\n") || held.ends_with(b";");
            if held.len() > 2 * CHUNK_BYTES || (is_whole && !is_harmless(&held)) {
                warn(
                    "a rank cannot spawn processes outside its guest; run this srun in a batch script",
                );
                break;
            }
            if is_whole {
                (&server).write_all(&std::mem::take(&mut held))?;
            }
        }
        rank.shutdown(Shutdown::Both)
    });
    Ok(theirs.into())
}

/// Slurm may take any `cmd=` for the start of a request, since it cuts long ones in pieces.
fn is_harmless(requests: &[u8]) -> bool {
    let text = String::from_utf8_lossy(requests);
    let is_listed =
        |rest: &str| has(HARMLESS, rest.split([' ', ';', '\n']).next().unwrap_or_default());
    !text.contains("mcmd=") && text.split("cmd=").skip(1).all(is_listed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_request_to_spawn_arrives() {
        let harmless = b"cmd=init pmi_version=2\n14    cmd=kvs-fence;";
        for (start, end) in [
            ("mcmd=sp", "awn\n"),
            ("m", "cmd=init\n"),
            ("cmd=mcm", "d x=1\n"),
            ("10    cm", "d=spawn;"),
            ("cmd=put value=", "cmd=spawn\n"),
        ] {
            let (mut server, ours) = UnixStream::pair().unwrap();
            let mut rank = UnixStream::from(without_spawning(ours).unwrap());
            let mut heard = vec![0; harmless.len()];
            rank.write_all(harmless).unwrap();
            server.read_exact(&mut heard).unwrap();
            rank.write_all(start.as_bytes()).and_then(|()| rank.write_all(end.as_bytes())).unwrap();
            assert_eq!(rank.read(&mut heard).unwrap(), 0);
            server.set_nonblocking(true).unwrap();
            assert!(server.read(&mut heard).is_err());
        }
    }
}
