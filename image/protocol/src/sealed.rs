//! What a sealed guest says to its launcher. The launcher answers with plain bytes. Once the guest
//! has its key, the launcher says nothing but [`Notice`]s, until the last of those.
//! A queued bundle has an init of its own, so messages may be added at the end, and never changed.

use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf;

/// The serial numbers by which init tells the disks apart.
pub mod disk {
    pub const ROOT: &str = "root";
    pub const PAYLOAD: &str = "job";
    pub const SCRATCH: &str = "scratch";

    /// Of the data set at this place in the manifest. It holds that set's disks, one after another.
    pub fn data(place: usize) -> String {
        format!("data-{place}")
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromGuest {
    /// Answered with the manifest.
    Hello,
    /// A part of the guest's TLS stream to the broker.
    ToBroker(ByteBuf),
    /// Answered with the next part of the broker's stream, which is empty at its end.
    Listen,
    /// The guest has the job's key.
    Released,
    /// The next part of the encrypted result.
    Result(ByteBuf),
    /// The result's signature, which ends the job.
    Done(ByteBuf),
    Failed(String),
    /// A failure that another attempt may not have.
    BrokerUnavailable(String),
    /// Answered with what binds evidence to this Slurm job, which is empty outside Slurm.
    WhichJob,
    /// The broker's signed word that it accepted this guest, for the receipt.
    Granted(ByteBuf),
    /// The signature of a result that lacks the larger files, and stands in if time runs out.
    /// The parts of a fuller one follow.
    Draft(ByteBuf),
    /// The script failed, or its output is not whole. A job that hides its status never says so.
    Unsuccessful,
    /// Answered with the task's index in decimal, which is empty for a job that is no array.
    WhichTask,
    /// The call to the broker failed. An answer that is not empty says to call again.
    Redial,
    /// A piece of the disk that the job keeps, and the byte at which it belongs.
    Keep {
        at: u64,
        bytes: ByteBuf,
    },
    /// Answered with [`Notice::Last`], so that the guest can ask questions again.
    EndNotices,
    /// All of that disk has been sent. It is answered once the disk is stored.
    Store {
        blocks: u32,
        hash: [u8; 32],
    },
    /// The disk that the broker has for this task.
    Kept {
        blocks: u32,
        hash: [u8; 32],
    },
}

/// One byte, so that a host cannot make init wait for the rest. Bundles of format 1 take none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// Give the script the signal that its manifest names.
    Signal,
    /// Send SIGTERM to the job's processes, kill them after so long, and seal what there is.
    Stop { grace_s: NonZeroU8 },
    /// No other follows.
    Last,
}

impl From<u8> for Notice {
    fn from(byte: u8) -> Self {
        match NonZeroU8::new(byte) {
            None => Self::Signal,
            Some(NonZeroU8::MAX) => Self::Last,
            Some(grace_s) => Self::Stop { grace_s },
        }
    }
}

impl From<Notice> for u8 {
    fn from(notice: Notice) -> Self {
        match notice {
            Notice::Signal => 0,
            Notice::Stop { grace_s } => grace_s.get(),
            Notice::Last => u8::MAX,
        }
    }
}
