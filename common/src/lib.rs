//! The formats and rules that the other parts of teesched share.

pub mod asked;
pub mod comment;
pub mod decision;
pub mod enclave;
pub mod files;
pub mod held;
pub mod load;
pub mod order;
pub mod process;
pub mod procfs;
pub mod profile;
pub mod receipt;
pub mod refusal;
pub mod sealed;
pub mod shape;
pub mod site;
pub mod sizing;
pub mod slurm;
pub mod step;
pub mod tmpdir;
pub mod units;
pub mod workload;

/// A fault that is shown to a person: it names the value and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

/// Returns early with a formatted [`Error`].
#[macro_export]
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::Error(format!($($message)*))) };
}

/// The exit code of a job that a node refuses to start (`EX_CONFIG` in sysexits.h).
pub const EXIT_REFUSED: u8 = 78;
