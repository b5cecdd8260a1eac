//! One task in a guest: what it runs, its streams and signals, and how it ended.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::Limit;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    Task(Box<Task>),
    /// The answer to [`ToHost::WantInput`]; empty at the end of input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    Signal(i32, Audience),
    /// Nobody reads this stream any more.
    Closed(Stream),
    Resize(Window),
    /// The answer to [`ToHost::StepStarting`].
    StepMayStart,
    /// A part of the channels that carry the task's [`Pmi`].
    Pmi(#[serde(with = "serde_bytes")] Vec<u8>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    Started,
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Input is sent only when asked for, so that a signal never queues behind it.
    WantInput,
    /// The job has started a step, so signals for its steps now matter.
    StepStarting,
    Pmi(#[serde(with = "serde_bytes")] Vec<u8>),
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
pub struct Task {
    pub program: OsString,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// A shell from whose login environment the task starts, and the variables that it is given.
    pub login: Option<(OsString, Vec<(OsString, OsString)>)>,
    pub cwd: OsString,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: u32,
    pub limits: Vec<Limit>,
    pub streams: Streams,
    /// Whether to send [`ToHost::StepStarting`].
    pub announce_steps: bool,
    /// Whether the signals for the job's steps come through this task.
    pub signals_steps: bool,
    pub pmi: Option<Pmi>,
    /// Ask the hardware for a report.
    pub attest: Option<Attest>,
    /// Whether the task must not start if the hardware gives none.
    pub needs_report: bool,
}

/// How an MPI rank that the node's scheduler started finds the others.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Pmi {
    /// PMI-1 and PMI-2: a socket that it inherits.
    Descriptor,
    /// PMIx: a port on loopback.
    Port,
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

#[derive(Debug, Serialize, Deserialize)]
pub struct Attest {
    /// The group of modules that holds the report driver.
    pub driver: String,
    pub report_data: Vec<u8>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct End {
    /// As `waitpid` gave it.
    pub status: i32,
    /// Of all the task's processes.
    pub cpu_ms: u64,
    pub peak_memory_kib: u64,
    /// In the whole guest, while the task ran.
    pub oom_kills: u64,
    /// Connections and look-ups that reached nobody, likewise.
    pub failed_connections: u64,
    /// Whether the guest has run a step.
    pub had_steps: bool,
    /// The report that was asked for and the host's certificates, or why there is none.
    pub report: Option<Result<[Vec<u8>; 2], String>>,
}
