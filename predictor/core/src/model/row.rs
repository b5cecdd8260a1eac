//! A row of a measurements file, as far as prediction reads it. Nothing here names a program.

use serde::Deserialize;

use super::Signals;
use super::signals::{Host, Placement, extent, llc_or_usual, runs_unmodified};
use crate::site::{Platform, Tee};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Row {
    pub platform: Option<String>,
    /// A TEE's name, `custom`, or `vm` for an ordinary VM.
    pub tee: String,
    pub emulated: bool,
    pub runtime: String,
    pub numa_nodes: Option<f64>,
    pub numa_policy: Placement,
    pub epc_mib: Option<f64>,
    pub llc_mib: Option<f64>,
    pub edmm: bool,
    pub baseline: String,
    #[serde(flatten)]
    pub signals: Signals,
}

impl Row {
    pub fn host(&self) -> Host {
        let usual_epc = || {
            let tee = Tee::HARDWARE.into_iter().find(|tee| tee.name() == self.tee)?;
            Platform::reference(tee).epc_mib().map(|mib| mib as f64)
        };
        Host {
            epc_mib: extent(self.epc_mib).or_else(usual_epc),
            llc_mib: llc_or_usual(self.llc_mib),
            numa_nodes: extent(self.numa_nodes).unwrap_or(1.0).max(1.0),
            placement: self.numa_policy,
            edmm: self.edmm,
            unmodified: runs_unmodified(&self.runtime),
            against_metal: self.baseline != "vm",
        }
    }
}
