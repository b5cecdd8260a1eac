//! How a task finds the keeper of its guest, and what they say to each other.
//!
//! Each task has a launcher of its own. They meet at a socket in the job's private directory, and
//! whichever binds it starts the keeper.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Pid, geteuid};
use serde::{Deserialize, Serialize};
use teesched_common::files::folder_of;
use teesched_common::receipt::Roster;
use teesched_protocol::StepsEnded;

const RETRY: Duration = Duration::from_millis(5);

/// From the keeper to a task.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The task may start.
    Ready(Ready),
    Failed(String),
    /// For a task that holds its guest: the script has ended.
    Finish,
    /// The answer to [`Progress::Leaving`].
    Left(Parting),
    /// What the launchers on the job's other nodes said, once they have ended.
    Said(Vec<String>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ready {
    /// The guest's, as JSON.
    pub settings: String,
    pub roster: Option<Roster>,
}

/// From a task to the keeper.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// A task that holds its guest has started, and so has any report that its level needs.
    Holding,
    Leaving(Leaving),
}

/// Of a task that has ended.
#[derive(Default, Serialize, Deserialize)]
pub struct Leaving {
    pub had_steps: bool,
    pub out_of_memory: bool,
    /// Why it could not run to its end.
    pub failure: Option<String>,
}

/// Only the last of the guest's own tasks learns more than the first of these.
#[derive(Default, Serialize, Deserialize)]
pub struct Parting {
    /// QEMU's own.
    pub last_messages: String,
    pub steps: StepsEnded,
    /// The other nodes whose guests killed a process for memory.
    pub out_of_memory: Vec<String>,
}

/// A connection to the keeper that listens at `path`. The caller that is to be that keeper, since
/// there was none, also gets the listener.
pub fn connect_or_listen(path: &Path) -> Result<(UnixStream, Option<UnixListener>)> {
    let attempt = || {
        let folder = File::open(folder_of(path))?;
        let _turn = Flock::lock(folder, FlockArg::LockExclusive).map_err(|(_, error)| error)?;
        if let Some(keeper) = connect(path) {
            return Ok((keeper, None));
        }
        // A keeper that has ended leaves its socket.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        io::Result::Ok((UnixStream::connect(path)?, Some(listener)))
    };
    attempt()
        .with_context(|| format!("cannot listen at {}; tell your administrator", path.display()))
}

/// `None` if nobody has come to listen within `patience`.
pub fn await_keeper(path: &Path, patience: Duration) -> Option<UnixStream> {
    let began = Instant::now();
    loop {
        let keeper = connect(path);
        if keeper.is_some() || began.elapsed() >= patience {
            return keeper;
        }
        std::thread::sleep(RETRY);
    }
}

fn connect(path: &Path) -> Option<UnixStream> {
    UnixStream::connect(path).ok().filter(|keeper| peer(keeper).is_some())
}

/// The process at the other end, if it is this user's.
pub fn peer(socket: &UnixStream) -> Option<Pid> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).ok()?;
    (peer.uid() == geteuid().as_raw()).then(|| Pid::from_raw(peer.pid()))
}

/// Makes the socket over which a task will talk to the guest, and gives the keeper its other end.
pub fn offer_channel(keeper: &UnixStream) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    teesched_files::send(keeper, 0_u8, Some(theirs.as_fd()))?;
    Ok(ours)
}

pub fn take_channel(task: &UnixStream) -> Option<OwnedFd> {
    teesched_files::receive::<u8>(task).ok()?.1
}
