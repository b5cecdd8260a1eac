//! What a run's ranks send each other between nodes.

use serde::{Deserialize, Serialize};

/// Its size grows only with the logarithm of the number of ranks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// How many ranks the probe saw on its one machine. `None` for a recording.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<u32>,
    /// By growing number of nodes.
    pub across: Vec<Crossing>,
    /// Why `across` is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncounted: Option<String>,
}

/// What crosses between nodes in the whole run. Each count is of the busier direction.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Crossing {
    pub nodes: u32,
    /// Of the busiest rank.
    pub messages: u64,
    /// Of the busiest node.
    pub bytes: u64,
}

impl Traffic {
    /// The larger of each count. What was not counted in one is not known of both.
    #[must_use]
    pub fn or_busier(mut self, other: Self) -> Self {
        if other.uncounted.is_some() {
            return other;
        }
        for (own, other) in self.across.iter_mut().zip(other.across) {
            own.messages = own.messages.max(other.messages);
            own.bytes = own.bytes.max(other.bytes);
        }
        self
    }
}
