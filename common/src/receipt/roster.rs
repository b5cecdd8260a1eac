//! The guests of a job on several nodes, as one of them knew them.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

use super::ReportData;

/// The public half of a guest's WireGuard key.
pub type PublicKey = [u8; 32];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// The place in `guests` of the guest that holds this roster.
    pub own: u32,
    /// In the order of Slurm's list of nodes.
    pub guests: Vec<Member>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Slurm's name for the guest's node.
    pub node: String,
    #[serde(with = "hex")]
    pub key: PublicKey,
}

impl Roster {
    /// What a linked guest puts in its hardware report, in place of the task's own data.
    pub fn bind(&self, task: &[u8]) -> ReportData {
        let mut digest = Sha512::new_with_prefix("teesched roster 1\n");
        digest.update(task);
        digest.update(self.own.to_le_bytes());
        for Member { node, key } in &self.guests {
            digest.update((node.len() as u32).to_le_bytes());
            digest.update(node);
            digest.update(key);
        }
        digest.finalize().into()
    }
}
