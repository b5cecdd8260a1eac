//! The snapshot of the queue and of Slurm's limits, which `teesched load` writes and routing reads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::site::{Owner, Platform, lineage};
use crate::{Error, Result, fail, files};

pub const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 16 << 20;
/// Ten periods of the shipped timer.
const MAX_AGE_S: f64 = 300.0;

/// The keys are documented in docs/formats.md.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Load {
    pub format: u32,
    /// Unix time.
    pub time: f64,
    pub default_partition: Option<String>,
    /// `cpus`, `mem_mib`, then the platforms' GRES. Each node's `stock` is in this order.
    pub resources: Vec<String>,
    pub nodes: Vec<Node>,
    pub platforms: BTreeMap<String, Partition>,
    pub reservations: BTreeMap<String, Reservation>,
    pub qos: BTreeMap<String, Qos>,
    /// Whether Slurm rejects a job that has no association.
    pub needs_association: bool,
    /// By uid.
    pub associations: BTreeMap<u32, Vec<Association>>,
    /// Each account's parent.
    pub parents: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Node {
    pub name: String,
    pub features: Vec<String>,
    /// Down, drained or failing.
    pub down: bool,
    pub stock: Vec<Stock>,
}

/// One resource of one node.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Stock {
    pub size: f64,
    pub free: f64,
    /// The node's share of what waiting jobs ask for.
    pub asked: f64,
    /// The work of its running jobs and its share of the waiting ones, in units times seconds.
    pub work: f64,
}

/// A platform's partition, and those of its nodes that are the platform's.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Partition {
    pub name: String,
    pub state: String,
    /// Places in [`Load::nodes`].
    pub nodes: Vec<usize>,
    /// An empty list allows all.
    pub allow_groups: Vec<String>,
    pub allow_accounts: Vec<String>,
    pub deny_accounts: Vec<String>,
    pub allow_qos: Vec<String>,
    pub deny_qos: Vec<String>,
    /// `AllocNodes`: the hosts that may submit.
    pub allow_hosts: Vec<String>,
    pub root_only: bool,
    pub needs_reservation: bool,
    pub qos: Option<String>,
    pub max_time_min: Option<u32>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    pub memory: MemoryRules,
}

/// `DefMemPerCPU`, `DefMemPerNode` and `MaxMemPerCPU`, of a partition or of the cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub struct MemoryRules {
    pub default_per_cpu_mib: Option<u64>,
    pub default_per_node_mib: Option<u64>,
    pub max_per_cpu_mib: Option<u64>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Reservation {
    /// Unix times.
    pub start: f64,
    pub end: f64,
    /// Places in [`Load::nodes`], in rising order.
    pub nodes: Vec<usize>,
    /// Its jobs run only on its nodes.
    pub confines: bool,
    /// No other job runs on its nodes.
    pub whole_nodes: bool,
}

/// Limits on one job that Slurm enforces.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct JobLimits {
    pub wall_min: Option<u32>,
    pub cpu_min: Option<u64>,
    /// `MaxTRES`, over all of the job's nodes.
    pub nodes: Option<u32>,
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
}

#[derive(Debug, Clone, Deserialize)]
#[allow(clippy::struct_excessive_bools)]
pub struct Qos {
    pub limits: JobLimits,
    /// The flags `OverPartQOS` and `PartitionTimeLimit`.
    pub over_partition_qos: bool,
    pub over_partition_time: bool,
    /// The flags `PartitionMinNodes` and `PartitionMaxNodes`.
    #[serde(default)]
    pub over_partition_min_nodes: bool,
    #[serde(default)]
    pub over_partition_max_nodes: bool,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Association {
    pub account: String,
    pub partition: Option<String>,
    pub is_default: bool,
    pub default_qos: Option<String>,
    pub limits: JobLimits,
}

/// Unix time.
pub fn now() -> f64 {
    seconds(SystemTime::now())
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_secs_f64())
}

impl Load {
    /// Adds the format and the time to a new snapshot's other keys. A reader passes over keys that
    /// a later release adds, but here one that is not known is misspelt.
    pub fn stamp(json: &str) -> Result<String> {
        let bug = |fault: String| Error(format!("the new snapshot has {fault}; report this bug"));
        let wrong = |error| bug(format!("a fault ({error})"));
        let mut keys: Map<String, Value> = serde_json::from_str(json).map_err(wrong)?;
        keys.extend([("format".into(), FORMAT.into()), ("time".into(), now().into())]);
        let (keys, mut unknown) = (Value::Object(keys), None);
        serde_ignored::deserialize::<_, _, Self>(&keys, |key| unknown = Some(key.to_string()))
            .map_err(wrong)?;
        unknown.map_or_else(|| Ok(keys.to_string()), |key| Err(bug(format!("an unknown {key}"))))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let mut load: Self = serde_json::from_slice(&files::read_bytes(path, MAX_BYTES)?)
            .map_err(|e| Error(format!("{shown} is damaged ({e}); run `teesched load`")))?;
        if load.format != FORMAT {
            fail!("{shown} has format {}; run this release's `teesched load`", load.format);
        }
        let is_whole = load.nodes.iter().all(|node| node.stock.len() == load.resources.len())
            && load.platforms.values().flat_map(|p| &p.nodes).all(|&at| at < load.nodes.len());
        if !is_whole {
            fail!("{shown} is damaged (its lists disagree); run `teesched load`");
        }
        let written = path.metadata().and_then(|meta| meta.modified());
        load.time = written.map_or(load.time, |written| load.time.min(seconds(written)));
        Ok(load)
    }

    pub fn is_fresh(&self, now: f64) -> bool {
        (now - self.time).abs() <= MAX_AGE_S
    }

    /// `None` if the platform is newer than the snapshot, or has moved since.
    pub fn partition(&self, platform: &Platform) -> Option<&Partition> {
        self.platforms.get(&platform.name).filter(|own| own.name == platform.partition())
    }

    /// Gives a job that names no account its user's default, and adds the account's parents.
    pub fn complete(&self, owner: &mut Owner, uid: u32) {
        // Slurm has one default for each user, even if its associations are for some partitions only.
        let default = self.associations.get(&uid).into_iter().flatten().find(|a| a.is_default);
        owner.account = owner.account.take().or_else(|| Some(default?.account.clone()));
        if let Some(account) = &owner.account {
            owner.parents = lineage(account, |name| self.parents.get(name).cloned());
        }
    }

    /// The groups that partitions admit.
    pub fn named_groups(&self) -> BTreeSet<&str> {
        self.platforms.values().flat_map(|own| &own.allow_groups).map(String::as_str).collect()
    }
}
