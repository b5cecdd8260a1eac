//! What the launcher and a guest's init say to each other over one virtio-serial port.
//!
//! Each message is a 32-bit little-endian length and that many bytes of postcard. The job travels
//! this way only, so the measured kernel, initramfs and command line are the same for every job.

mod boot;
pub mod channels;
pub mod ioctl;
mod limit;
mod link;
mod nodes;
pub mod sealed;
pub mod slurm;
mod task;

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use boot::{Boot, FILES_TAG, FromInit, Network, Replacement, StepsEnded};
pub use limit::Limit;
pub use link::Link;
pub use nodes::{LINK_MTU, Node, Nodes};
pub use task::{Attest, Audience, End, Pmi, Stream, Streams, Task, ToGuest, ToHost, Window};

/// Raise it with any change to what either init reads or says: an image may be older than the
/// launcher or `seal`.
pub const PROTOCOL: u32 = 10;
/// Holds the platform and the levels that it meets, as JSON, for the guest's `srun`.
pub const PROTECTION_FILE: &str = "/dev/teesched-protection";
/// The launcher's library for the guest's `srun` and slurmd.
pub const SLURM_LIBRARY: &str = "/dev/teesched-slurm.so";
/// Init under two more names. The first runs the job's steps, in a Slurm of the guests' own. The
/// second keeps a guest up for them, until its stdin ends.
pub const STEPS: &str = "/dev/teesched/teesched-steps";
pub const HOLD: &str = "/dev/teesched/teesched-hold";
/// Room for Slurm's largest usual script and a full argument list.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The most of a stream that one message carries.
pub const CHUNK_BYTES: usize = 64 << 10;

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
        send(&mut wire, &FromInit::Hello(7)).unwrap();
        assert_eq!(wire, [2, 0, 0, 0, 0, 7]);
        assert!(matches!(receive(wire.as_slice()), Ok(FromInit::Hello(7))));
    }

    #[test]
    fn an_oversized_or_cut_message_is_an_error() {
        let oversized = receive::<ToHost>([0xff; 8].as_slice()).unwrap_err();
        assert!(oversized.to_string().contains("64 MiB"));
        assert!(receive::<ToHost>([9, 0, 0, 0, 1].as_slice()).is_err());
    }
}
