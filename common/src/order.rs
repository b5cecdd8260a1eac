//! What the node's plugin hands to the launcher: `teesched-launch task --order-fd N -- ARGV...`,
//! where N is a memfd holding an [`Order`] as JSON. It is never stored, but during an upgrade
//! the plugin may be older than the launcher.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::decision::Decision;
use crate::site::Platform;
use crate::slurm::array::ArrayTask;

/// The submission that a job came from. The profiler takes this as JSON, after `--origin`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub array: Option<ArrayTask>,
    /// When sbatch was given `--tee-record`, in milliseconds since the epoch. Unlike Slurm's
    /// submit time it survives a requeue, and unlike a job id it never starts again from 1.
    pub submitted_ms: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Order {
    /// Already verified.
    pub decision: Decision,
    pub platform: Platform,
    /// The levels that the platform meets.
    pub meets: Vec<String>,
    pub job_id: u32,
    #[serde(default)]
    pub origin: Origin,
    /// `None` for the batch script, whose ARGV starts with the spooled script, guard and all.
    pub step_id: Option<u32>,
    /// This task's rank, and how many tasks the step has here. Each has a launcher of its own.
    pub task: u32,
    pub tasks: u32,
    /// What the platform gets: the step's for a guest, which its tasks share, and otherwise this
    /// task's part. The memory includes the platform's overhead.
    pub cpus: u32,
    pub mem_mib: u64,
    /// Inherited descriptors of [`Platform::devices`], opened as root. One that failed is absent.
    pub devices: BTreeMap<PathBuf, i32>,
    /// The node's own slurm.conf.
    pub slurm_conf: PathBuf,
    /// Where the commands of the node's own Slurm would be.
    pub slurm_bin: Option<PathBuf>,
    /// For a guest: the job's [private directory](crate::tmpdir).
    pub folder: Option<PathBuf>,
    /// Whether the job came with a `TMPDIR`. Slurm may have set one since.
    pub has_tmpdir: bool,
    /// Whether this is a step of `srun --jobid=N --overlap`.
    pub joins: bool,
    /// Whether its `srun` has a `--wait`.
    #[serde(default)]
    pub waits: bool,
    /// Where `--tee-record` saves the profile, for a task that is to be recorded.
    pub record: Option<PathBuf>,
}
