//! The decision format: what the controller signs and a node acts on.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use strum::Display;

use crate::site::{Property, Tee};
use crate::{Error, Result, fail};

pub const FORMAT: u32 = 1;

/// The controller puts this before a tagged batch script and the launcher takes it off, so that
/// a node without the plugin fails the job. Queued jobs hold it: it cannot change.
pub const SCRIPT_GUARD: &str = "#!/bin/sh\n\
    echo 'teesched: this job must run in a TEE, but this node has not loaded spank_tee.so; tell your administrator' >&2; exit 78\n";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub format: u32,
    /// Random, so it is also the nonce that hardware reports are bound to.
    pub id: String,
    /// Unix time.
    pub issued_at: u64,
    pub cluster: String,
    pub uid: u32,
    pub level: String,
    /// The properties that the level asked for.
    pub needs: Vec<Property>,
    pub platform: String,
    pub tee: Tee,
    pub emulated: bool,
    pub partition: String,
    /// The limits given to Slurm. `None` is no time limit, or the whole node's memory.
    #[serde(rename = "time_min")]
    pub time_limit_min: Option<u32>,
    pub mem_mib: Option<u64>,
    /// The part of `mem_mib` that is the job's own.
    pub native_mem_mib: Option<u64>,
    /// Of a batch job's script, without the guard.
    pub script_sha256: Option<String>,
    /// The model's version.
    pub model: String,
    pub tier: Tier,
    pub slowdown: f64,
    pub low: f64,
    pub high: f64,
    pub startup_s: f64,
    /// The job's expected time in the platform, start-up included.
    pub predicted_s: Option<f64>,
    /// The native time behind `predicted_s`, if a profile gave it. A `--time` is only a limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native_s: Option<f64>,
    /// The expected wait in the queue. `None` without a fresh snapshot of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_s: Option<f64>,
    /// The job's own `--mem-per-cpu`, where Slurm was given a total in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native_mem_per_cpu_mib: Option<u64>,
    /// The tasks that an srun meant, where it would count more from CPUs that were added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tasks: Option<u32>,
    /// The most nodes that the job may get, if more than one: a range of `--nodes` may get fewer.
    /// Its memory is then that of its busiest node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    /// The fewest nodes that the job may get, if fewer than `nodes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fewest_nodes: Option<u32>,
    pub enclave: Option<Enclave>,
    /// `SLURM_GRES` for steps inside the job, set where the controller added a GRES of its own.
    pub step_gres: Option<String>,
    /// The guest's ports that the node serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u16>,
    /// Why this platform, and why not each of the others. Holds no paths.
    pub why: Vec<String>,
}

/// The evidence that a prediction rests on.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Tier {
    #[default]
    Request,
    Profile,
    Probe,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Request, Self::Profile, Self::Probe];
}

/// The settings of a job's enclaves, and what they cost the node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enclave {
    /// The address space of each process's enclave: a power of two.
    pub size_mib: u64,
    /// Thread slots of each enclave, the runtime's helpers included.
    pub threads: u32,
    pub edmm: bool,
    /// How many enclaves exist at once.
    pub processes: u32,
    /// The host memory that all of them take.
    pub memory_mib: u64,
    /// The EPC to reserve: at most the node's.
    pub epc_mib: u64,
}

impl Decision {
    pub fn is_sealed(&self) -> bool {
        self.needs.contains(&Property::SealedJobs)
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let decision: Self = serde_json::from_str(text).map_err(|e| {
            Error(format!("the decision is unreadable ({e}); submit the job again"))
        })?;
        if decision.format != FORMAT {
            fail!(
                "decision format {} is unknown here; upgrade teesched on this node",
                decision.format
            );
        }
        Ok(decision)
    }
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
