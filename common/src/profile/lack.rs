//! What a run used that an enclave lacks.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Profile;

/// The most that a profile lists. One is enough to keep a job out of an enclave.
pub const MAX_LACKS: usize = 16;
/// The longest name in a lack, in bytes.
pub const MAX_NAME: usize = 40;

/// Something that Linux has and an enclave does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Facility {
    #[strum(to_string = "namespaces")]
    Namespaces,
    #[strum(to_string = "mounts or chroot")]
    Mounts,
    #[strum(to_string = "the node's Unix sockets")]
    NodeSocket,
    #[strum(to_string = "passing descriptors over a socket")]
    DescriptorPassing,
    #[strum(to_string = "Slurm's commands")]
    Slurm,
    #[strum(to_string = "MPI")]
    Mpi,
    #[strum(to_string = "memory shared between processes")]
    SharedMemory,
    #[strum(to_string = "System V IPC")]
    SystemVIpc,
    #[strum(to_string = "setuid or setgid programs")]
    Setuid,
    #[strum(to_string = "ptrace")]
    Ptrace,
    #[strum(to_string = "the list of processes")]
    ProcessList,
    #[strum(to_string = "a device")]
    Device,
    #[serde(rename = "32-bit")]
    #[strum(to_string = "32-bit programs")]
    ThirtyTwoBit,
    #[strum(to_string = "a system call")]
    SystemCall,
    /// One that a later release knows.
    #[serde(other)]
    #[strum(to_string = "another feature of Linux")]
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lack {
    pub what: Facility,
    /// Which socket, device or system call it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The first program that used it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
}

impl Lack {
    /// Makes the names fit for a profile.
    pub fn new(what: Facility, detail: Option<&str>, program: Option<&str>) -> Self {
        let plain = |name: &str| {
            name.chars().map(|c| if is_plain(c) { c } else { '?' }).take(MAX_NAME).collect()
        };
        Self { what, detail: detail.map(plain), program: program.map(plain) }
    }

    /// Adds it to `lacks`, unless they have its like or are full.
    pub fn add_to(self, lacks: &mut Vec<Self>) {
        let is_like = |other: &Self| other.what == self.what && other.detail == self.detail;
        if lacks.len() < MAX_LACKS && !lacks.iter().any(is_like) {
            lacks.push(self);
        }
    }
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.detail, &self.program) {
            (Some(detail), Some(program)) => write!(f, "{} ({detail} in {program})", self.what),
            (Some(name), None) | (None, Some(name)) => write!(f, "{} ({name})", self.what),
            (None, None) => write!(f, "{}", self.what),
        }
    }
}

/// These names reach the controller's messages and logs, so they can hold no sentence or markup.
pub(super) fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-+/@?".contains(c)
}

impl Profile {
    /// What the run is known to have used that an enclave lacks.
    pub fn lacks(&self) -> &[Lack] {
        self.enclave_lacks.as_deref().unwrap_or_default()
    }

    /// Whether a whole, good run was traced, and used nothing that an enclave lacks.
    pub fn works_in_an_enclave(&self) -> bool {
        let ended_well = !self.partial && self.exit_code.is_none_or(|code| code == 0);
        ended_well && self.enclave_lacks.as_ref().is_some_and(Vec::is_empty)
    }

    /// Takes on what another run of the same command lacked. That it lacked nothing adds nothing.
    pub fn add_lacks_of(&mut self, other: &Self) {
        self.shares_pipes |= other.shares_pipes;
        for lack in other.lacks() {
            lack.clone().add_to(self.enclave_lacks.get_or_insert_default());
        }
    }
}
