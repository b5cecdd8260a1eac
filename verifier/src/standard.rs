//! What makes evidence genuine, and its firmware recent enough.

use crate::amd::{self, Root};
use crate::floor::Floor;

#[derive(Clone)]
pub struct Standard {
    /// No option or file of the programs changes these.
    pub roots: Vec<Root>,
    /// In place of the built-in ones.
    pub floors: Vec<Floor>,
    /// Asked of an SEV-SNP chip beside its floor.
    pub min_tcb: Option<Vec<u8>>,
    /// Unix time.
    pub now: u64,
}

impl Standard {
    /// The built-in one.
    pub fn at(now: u64) -> Self {
        Self { roots: amd::roots(), floors: Vec::new(), min_tcb: None, now }
    }
}
