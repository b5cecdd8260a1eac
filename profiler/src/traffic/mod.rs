//! Messages and bytes between ranks, from the kernel's counts for their TCP connections.
//!
//! Open MPI can count its own, but with that turned on, release 4.1 fails in shared windows.

mod between_nodes;
mod connections;

use nix::unistd::Pid;

pub use self::between_nodes::{BetweenNodes, Exchanged};
pub use self::connections::{Connection, Count, Flow, connections};
use crate::procfs;

pub const SOURCE: &str = "tcp_info";

/// The launchers and daemons of Open MPI, MPICH, MVAPICH and Intel MPI. The library alone shows
/// nothing, since programs that never start MPI load it too, through HDF5 for one.
const MPI: [&str; 9] = [
    "mpirun",
    "mpirun_rsh",
    "mpiexec",
    "orterun",
    "orted",
    "prterun",
    "prte",
    "prted",
    "hydra_pmi_proxy",
];

pub fn starts_ranks(program: &str) -> bool {
    // As in mpirun.openmpi and mpiexec.hydra.
    program.split('.').next().is_some_and(|name| MPI.contains(&name))
}

/// The variables that a process started with.
pub struct Environment(String);

impl Environment {
    pub fn of(pid: Pid) -> Self {
        Self(procfs::read(format!("/proc/{pid}/environ")).unwrap_or_default())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// The first of `names` that holds a number.
    pub fn number(&self, names: &[&str]) -> Option<u32> {
        names.iter().find_map(|name| self.get(name)?.parse().ok())
    }
}
