//! Resource limits, which travel with a command.

use std::io;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::unsafe_derive_deserialize)] // The kernel checks every value.
pub struct Limit {
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

impl Limit {
    /// Every limit of this process.
    pub fn all() -> io::Result<Vec<Self>> {
        (0..=libc::RLIMIT_RTTIME).map(Self::get).collect()
    }

    pub fn get(resource: u32) -> io::Result<Self> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live rlimit.
        nix::Error::result(unsafe { libc::getrlimit(resource, &raw mut limit) })?;
        Ok(Self { resource, soft: limit.rlim_cur, hard: limit.rlim_max })
    }

    /// Safe between fork and exec.
    pub fn set(self) -> io::Result<()> {
        let limit = libc::rlimit { rlim_cur: self.soft, rlim_max: self.hard };
        // SAFETY: the pointer is to a live rlimit.
        nix::Error::result(unsafe { libc::setrlimit(self.resource, &raw const limit) })?;
        Ok(())
    }
}
