//! A row of a measurements file, as far as prediction reads it. Nothing here names a program.

use serde::Deserialize;

use super::input::Scale;
use super::signals::Signals;
use super::target::{PlatformColumns, Target};

#[derive(Debug, Clone, Deserialize)]
pub struct Row {
    pub platform: Option<String>,
    #[serde(flatten)]
    pub columns: PlatformColumns<String>,
    #[serde(flatten)]
    pub signals: Signals,
    /// Only a published row that has a reference profile has one.
    #[serde(default, rename = "profile scale")]
    pub scale: Scale,
}

impl Row {
    pub fn target(&self) -> Target {
        Target::new(&self.columns, self.signals.threads())
    }
}
