//! The start of a guest: init greets, the launcher describes the machine, and init answers.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Nodes, Task};

/// The name by which the guest mounts the host's root.
pub const FILES_TAG: &str = "host";

#[derive(Debug, Serialize, Deserialize)]
pub enum FromInit {
    /// Stays first and unchanged, so that any two versions can tell each other apart.
    Hello(u32),
    /// From here on the port carries channels.
    Ready,
    Failed(String),
    /// A linked guest's public key. It is answered with those of all the guests, in their order.
    Key([u8; 32]),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Boot {
    pub hostname: OsString,
    pub now: SystemTime,
    /// The host's directories that the job may write, parents first.
    pub shared: Vec<OsString>,
    /// Directories that start empty and live in the guest's memory.
    pub private: Vec<OsString>,
    /// Files that read differently in the guest.
    pub files: Vec<Replacement>,
    /// The scheduler's commands, whose place init takes.
    pub commands: Vec<OsString>,
    pub network: Network,
    pub nodes: Nodes,
    /// What init runs when the job first starts a step: [`crate::STEPS`], as the job's owner.
    pub steps: Task,
}

/// What init says once it has ended the job's steps.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct StepsEnded {
    pub cpu_ms: u64,
    /// Anything that [`Boot::steps`] wrote on stderr.
    pub said: String,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Network {
    /// An address that leads nowhere: the node's own, if it has one.
    None(Option<Ipv4Addr>),
    User,
    /// None but the link to the job's other guests.
    Link,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replacement {
    pub path: OsString,
    #[serde(with = "serde_bytes")]
    pub content: Vec<u8>,
}
