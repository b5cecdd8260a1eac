//! Intel's quote generation service, which QEMU asks to sign a TDX guest's report.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, VsockAddr};
use serde_json::{Value, json};
use teesched_common::site::QuoteSocket;

const USUAL_SOCKET: &str = "/var/run/tdx-qgs/qgs.socket";
const SERVICE_SETTINGS: &str = "/etc/qgs.conf";
const USE_VSOCK: &str = "set `port = 4050` in qgs.conf, so that it listens on vsock";

/// Where this node's service listens, by its own settings.
pub fn usual() -> Option<QuoteSocket> {
    let unix = || Some(Path::new(USUAL_SOCKET)).filter(|path| path.exists());
    let settings = fs::read_to_string(SERVICE_SETTINGS).unwrap_or_default();
    vsock_in(&settings).or_else(|| Some(QuoteSocket::Unix(unix()?.into())))
}

/// With a port other than 0, the service listens on vsock and nowhere else.
fn vsock_in(settings: &str) -> Option<QuoteSocket> {
    let port = |line: &str| {
        let (key, value) = line.split('#').next()?.split_once('=')?;
        value.trim().parse().ok().filter(|port| key.trim() == "port" && *port != 0)
    };
    Some(QuoteSocket::Vsock { cid: libc::VMADDR_CID_LOCAL, port: settings.lines().find_map(port)? })
}

/// A `SocketAddress` (qapi/sockets.json).
pub fn address(socket: &QuoteSocket) -> Value {
    match socket {
        QuoteSocket::Unix(path) => json!({"type": "unix", "path": path.to_string_lossy()}),
        QuoteSocket::Vsock { cid, port } => {
            json!({"type": "vsock", "cid": cid.to_string(), "port": port.to_string()})
        }
    }
}

/// Connects as this user, as QEMU will.
pub fn check(socket: Option<&QuoteSocket>) -> Result<()> {
    let socket = socket.context(
        "this node has no quote generation service; install Intel's, or set `qemu.quote_socket`",
    )?;
    let (connected, remedy) = match socket {
        QuoteSocket::Unix(path) => (UnixStream::connect(path).map(drop), USE_VSOCK),
        QuoteSocket::Vsock { cid, port } => {
            let (kind, flags) = (SockType::Stream, SockFlag::SOCK_CLOEXEC);
            let connected = socket::socket(AddressFamily::Vsock, kind, flags, None)
                .and_then(|fd| socket::connect(fd.as_raw_fd(), &VsockAddr::new(*cid, *port)));
            (connected.map_err(Into::into), "run `modprobe vsock_loopback`")
        }
    };
    connected.map_err(|error| {
        anyhow::anyhow!(
            "cannot reach the quote generation service at {socket}: {error}; start it, and {remedy}"
        )
    })
}

/// Root can connect where jobs cannot, so this goes by the permissions.
pub fn shuts_users_out(socket: &QuoteSocket) -> Option<String> {
    let QuoteSocket::Unix(path) = socket else { return None };
    let path = path.canonicalize().ok()?;
    let closed = path.ancestors().find(|step| {
        step.metadata().is_ok_and(|meta| meta.mode() & if meta.is_dir() { 0o1 } else { 0o2 } == 0)
    })?;
    Some(format!(
        "{} is closed to other users, so their receipts will hold no quote; open it, or {USE_VSOCK}",
        closed.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_that_is_in_force_means_vsock() {
        let local = QuoteSocket::Vsock { cid: 1, port: 4050 };
        assert_eq!(vsock_in("number_threads = 4\n port=4050 # usual\n"), Some(local));
        assert_eq!(vsock_in("#port = 4050\nnumber_threads = 4"), None);
        assert_eq!(vsock_in("port = 0"), None);
    }
}
