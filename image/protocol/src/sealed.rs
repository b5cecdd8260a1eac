//! What a sealed guest says to its launcher. The launcher only answers, always with plain bytes.
//! A queued bundle has an init of its own, so messages may be added at the end, and never changed.

use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf;

/// The serial numbers by which init tells the disks apart.
pub mod disk {
    pub const ROOT: &str = "root";
    pub const PAYLOAD: &str = "job";
    pub const SCRATCH: &str = "scratch";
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
    /// The broker's signed word that it gave this guest the key, for the receipt.
    Granted(ByteBuf),
}
