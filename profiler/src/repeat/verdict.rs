//! What can become of a repeat's system call.

use std::io;

use libc::c_long;
use nix::errno::Errno;
use teesched_common::profile::{Facility, Lack, label};

use super::tracee::Tracee;

/// Why a repeat was ended before it did harm.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Stopped {
    why: String,
    /// What the call would have used that an enclave lacks.
    pub lack: Option<Lack>,
}

impl Stopped {
    /// `does` follows the program's name. Without a `remedy`, the step has to be left out.
    pub fn new(tracee: Tracee, does: &str, remedy: &str) -> Self {
        let program = tracee.program().map_or("a program".into(), |name| label(&name));
        let remedy = if remedy.is_empty() { "probe the job without that step" } else { remedy };
        let why = format!("the command is not repeated, since {program} {does}; {remedy}");
        Self { why, lack: None }
    }
}

/// A call that is not made.
pub enum Refusal {
    /// The repeat goes on with this result.
    Return(i64),
    Stop(Stopped),
}

impl Refusal {
    pub fn stop(tracee: Tracee, does: &str, remedy: &str) -> Self {
        Self::Stop(Stopped::new(tracee, does, remedy))
    }

    pub fn lacking(mut self, tracee: Tracee, what: Facility, detail: Option<&str>) -> Self {
        if let Self::Stop(stopped) = &mut self {
            stopped.lack = Some(Lack::new(what, detail, tracee.program().as_deref()));
        }
        self
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Return(-(errno as i64))
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Errno::from_raw(error.raw_os_error().unwrap_or(libc::EINVAL)).into()
    }
}

/// What a look into the thread found. A call that cannot be read cannot be allowed.
pub fn seen<T>(tracee: Tracee, look: io::Result<T>) -> Result<T, Refusal> {
    look.map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            Refusal::stop(tracee, "does not let a tracer look into it", "")
        }
        _ => error.into(),
    })
}

pub enum Argument {
    Value(u64),
    /// To be put in the thread's memory.
    Bytes(Vec<u8>),
}

/// How a call that goes ahead differs from the one that was asked for.
#[derive(Default)]
pub struct Change {
    pub number: Option<c_long>,
    /// By position.
    pub arguments: Vec<(usize, Argument)>,
    pub result: Option<i64>,
}

pub type Verdict = Result<Change, Refusal>;
