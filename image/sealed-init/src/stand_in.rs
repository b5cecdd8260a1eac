//! The cluster's commands, for a root that lacks them. A script may go on after "not found" and end
//! well, so each is this program, which tells init that the job has failed.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::ExitCode;

use teesched_common::asked::command::base_name;
use teesched_common::sealed::instead_of_command;

/// In the script's root.
pub const PROGRAM: &str = "/teesched/stand-in";

fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(PROGRAM)
}

/// Does as the command by whose name this program was started.
pub fn act() -> ExitCode {
    let words: Vec<String> =
        std::env::args_os().map(|word| word.to_string_lossy().into()).collect();
    let Some((first, arguments)) = words.split_first() else { return ExitCode::FAILURE };
    let name = base_name(first);
    let Some(remedy) = instead_of_command(name, arguments) else { return ExitCode::SUCCESS };
    let reason = format!("the job ran `{name}`, which a sealed guest does not have; {remedy}");
    // If init's queue is full, it has a reason already.
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to_addr(reason.as_bytes(), &address()?)
    });
    eprintln!("teesched: {reason}");
    ExitCode::from(127)
}

/// Init's end.
pub struct Calls(UnixDatagram);

impl Calls {
    pub fn listen() -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address()?)?;
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    /// The reason that the first call gave.
    pub fn first(&self) -> Option<String> {
        let mut reason = [0; 512];
        let length = self.0.recv(&mut reason).ok()?;
        Some(String::from_utf8_lossy(&reason[..length]).into())
    }
}
