//! What the launcher and a guest's init say to each other over one virtio-serial port.
//!
//! Each message is a 32-bit little-endian length and that many bytes of postcard. The job travels
//! this way only, so the measured kernel, initramfs and command line are the same for every job.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raise it with any change to the types below: an image may be older than the launcher.
pub const PROTOCOL: u32 = 2;
/// Holds what the node's `srun --version` prints. Open MPI 5 crashes without an answer.
pub const SLURM_VERSION_FILE: &str = "/dev/slurm-version";
/// Holds the platform and the levels that it meets, as JSON, for the guest's `srun`.
pub const PROTECTION_FILE: &str = "/dev/teesched-protection";
/// Room for Slurm's largest usual script and a full argument list.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The most of a stream that one message carries.
pub const CHUNK_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    Job(Box<Spec>),
    /// The answer to [`ToHost::WantInput`]; empty at the end of input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    Signal(i32, Audience),
    /// Nobody reads this stream any more.
    Closed(Stream),
    Resize(Window),
    /// The answer to [`ToHost::StepStarting`].
    StepMayStart,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// Stays first and unchanged, so that any two versions can tell each other apart.
    Hello(u32),
    Started,
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Input is sent only when asked for, so that a signal never queues behind it.
    WantInput,
    /// The job has started a step, so signals for its steps now matter.
    StepStarting,
    Finished(End),
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    Leader,
    /// The tasks of the job's steps.
    Steps,
    All,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Spec {
    pub program: OsString,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: OsString,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: u32,
    pub limits: Vec<Limit>,
    pub hostname: OsString,
    pub now: SystemTime,
    pub streams: Streams,
    /// The host's root, then directories on it, parents first.
    pub shares: Vec<Share>,
    /// Directories that start empty and live in the guest's memory.
    pub private: Vec<OsString>,
    /// Files that read differently in the guest.
    pub files: Vec<Replacement>,
    /// The scheduler's commands, whose place init takes.
    pub stand_ins: Vec<OsString>,
    pub network: bool,
    /// Ask the hardware for a report.
    pub attest: Option<Attest>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Streams {
    Terminal(Window),
    /// Without `input`, stdin is /dev/null. If `merged`, stderr is stdout, which keeps their order.
    Pipes {
        input: bool,
        merged: bool,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The name by which the guest mounts it.
    pub tag: String,
    pub path: OsString,
    pub writable: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replacement {
    pub path: OsString,
    #[serde(with = "serde_bytes")]
    pub content: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attest {
    /// The directory under /modules that holds the report driver.
    pub driver: String,
    pub report_data: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct End {
    /// As `waitpid` gave it.
    pub status: i32,
    pub oom_kills: u64,
    /// The report that was asked for and the host's certificates, or why there is none.
    pub report: Option<Result<[Vec<u8>; 2], String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::unsafe_derive_deserialize)] // The kernel checks every value.
pub struct Limit {
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

impl Limit {
    /// Every limit of this process.
    pub fn all() -> io::Result<Vec<Self>> {
        (0..=libc::RLIMIT_RTTIME).map(Self::get).collect()
    }

    pub fn get(resource: u32) -> io::Result<Self> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live rlimit.
        nix::Error::result(unsafe { libc::getrlimit(resource, &raw mut limit) })?;
        Ok(Self { resource, soft: limit.rlim_cur, hard: limit.rlim_max })
    }

    /// Safe between fork and exec.
    pub fn set(self) -> io::Result<()> {
        let limit = libc::rlimit { rlim_cur: self.soft, rlim_max: self.hard };
        // SAFETY: the pointer is to a live rlimit.
        nix::Error::result(unsafe { libc::setrlimit(self.resource, &raw const limit) })?;
        Ok(())
    }
}

pub fn send(mut port: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = checked(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    port.write_all(&frame)
}

pub fn receive<T: DeserializeOwned>(mut port: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    port.read_exact(&mut length)?;
    let mut body = vec![0; checked(u32::from_le_bytes(length) as usize)?];
    port.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

fn checked(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE_BYTES {
        let limit = MAX_MESSAGE_BYTES >> 20;
        return Err(io::Error::other(format!("{length} bytes is over the limit of {limit} MiB")));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greeting_keeps_its_bytes() {
        let mut wire = Vec::new();
        send(&mut wire, &ToHost::Hello(7)).unwrap();
        assert_eq!(wire, [2, 0, 0, 0, 0, 7]);
        assert!(matches!(receive(wire.as_slice()), Ok(ToHost::Hello(7))));
    }

    #[test]
    fn an_oversized_or_cut_message_is_an_error() {
        let oversized = receive::<ToHost>([0xff; 8].as_slice()).unwrap_err();
        assert!(oversized.to_string().contains("64 MiB"));
        assert!(receive::<ToHost>([9, 0, 0, 0, 1].as_slice()).is_err());
    }
}
