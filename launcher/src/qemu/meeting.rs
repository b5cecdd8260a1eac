//! How a task finds the keeper of its guest, and what they say to each other.
//!
//! Each task has a launcher of its own. They meet at an abstract socket, and whichever binds it
//! starts the keeper. Anybody may use such a name, so each side checks who the other is.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Pid, geteuid};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

const RETRY: Duration = Duration::from_millis(5);
/// How long a name may be taken without anybody listening.
const BINDING: Duration = Duration::from_secs(10);

/// From the keeper to a task.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The task may start. Holds the guest's settings, as JSON.
    Ready(String),
    Failed(String),
    /// Answers a task that leaves, with QEMU's own last messages.
    Farewell(String),
}

/// `None` if the name is taken.
pub fn bind(name: &str) -> io::Result<Option<UnixListener>> {
    match UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        bound => bound.map(Some),
    }
}

/// `None` if nobody has come to listen within `patience`.
pub fn visit(name: &str, patience: Duration) -> Result<Option<UnixStream>> {
    let (address, began) = (SocketAddr::from_abstract_name(name)?, Instant::now());
    loop {
        if let Ok(keeper) = UnixStream::connect_addr(&address) {
            ensure!(
                peer(&keeper).is_some(),
                "another user holds the socket @{name}; tell your administrator"
            );
            return Ok(Some(keeper));
        }
        if began.elapsed() >= patience {
            return Ok(None);
        }
        std::thread::sleep(RETRY);
    }
}

/// Connects to the keeper of a step's guest. The task that must start it also gets the listener.
pub fn gather(name: &str) -> Result<(UnixStream, Option<UnixListener>)> {
    let began = Instant::now();
    while began.elapsed() < BINDING {
        let listener = bind(name)?;
        if let Some(keeper) = visit(name, RETRY)? {
            return Ok((keeper, listener));
        }
    }
    bail!("something else holds the socket @{name}; tell your administrator")
}

/// The process at the other end, if it is this user's.
pub fn peer(socket: &UnixStream) -> Option<Pid> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).ok()?;
    (peer.uid() == geteuid().as_raw()).then(|| Pid::from_raw(peer.pid()))
}

/// Makes the socket over which a task will talk to the guest, and gives the keeper its other end.
pub fn offer_channel(keeper: &UnixStream) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let (fds, mut space) =
        ([theirs.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&fds));
    sendmsg(keeper, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::empty())?;
    Ok(ours)
}

pub fn take_channel(task: &UnixStream) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    recvmsg(task, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        .ok()?;
    match ancillary.drain().next()? {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    }
}
