//! One of Slurm's commands, which a job in a guest asks the node to run.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::{Limit, Stream};

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    pub name: String,
    pub arguments: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: OsString,
    pub umask: u32,
    pub limits: Vec<Limit>,
    pub script: Option<Script>,
}

/// A batch script that only the guest can read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Script {
    /// The argument that names it. `None` if it came on stdin.
    pub argument: Option<usize>,
    #[serde(with = "serde_bytes")]
    pub content: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// As `waitpid` gave it.
    Ended(i32),
    Refused(String),
    /// The guest is one of `teesched launch`, and so has no job to act for.
    OutsideSlurm,
}
