//! Gives each process in an enclave the node's files, as Linux has them.
//!
//! Gramine keeps a file's position, size and name for each process apart, so processes that share
//! a file lose each other's work. It is therefore shown none of the node's files. It runs only the
//! *shim* (`shim/`), which loads each program and turns its `syscall` instructions into jumps to
//! itself. A call about a file goes to the process's *twin*: a process on the node that has the
//! same descriptors, directory and umask, and that forks when it does. The rest go to Gramine.

mod calls;
mod descriptors;
mod elf;
mod groups;
mod link;
mod mappings;
mod patches;
mod paths;
mod program;
pub mod report;
mod sites;
mod turns;
mod twin;
mod usage;
mod wire;

pub use crate::paths::{INSIDE, LINKS, SCRIPT, SHARED_LINKS, View};
pub use crate::twin::serve;

/// The only program that Gramine runs. It starts in the launch's private directory.
pub const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));
/// The folders that twins need there.
pub const FOLDERS: [&str; 4] = [LINKS, SHARED_LINKS, groups::GROUPS, usage::USAGE];
/// Gramine must allow at least this many descriptors.
pub const LEAST_DESCRIPTORS: u64 = (wire::FIRST_RESERVED + wire::RESERVED_COUNT) as u64;
