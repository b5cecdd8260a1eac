//! What a guest gets in place of Slurm.

use anyhow::Result;
use teesched_common::site::Launcher;
use teesched_protocol::{PROTECTION_FILE, Replacement, SLURM_VERSION_FILE};

use super::commands;
use super::relay::Relay;
use crate::job::{Job, StandIns};

/// `meets` names the levels that the platform meets. `job_id` is `None` for `teesched launch`.
pub fn stand_ins(job: &Job, meets: &[String], job_id: Option<u32>) -> Result<StandIns> {
    if job.platform.launcher() != Launcher::Qemu {
        return Ok(StandIns::default());
    }
    let content = serde_json::to_vec(&(&job.platform, meets))?;
    let mut files = vec![Replacement { path: PROTECTION_FILE.into(), content }];
    let all: Vec<_> = commands::all(job).into_iter().map(Into::into).collect();
    let version = job_id.and_then(|_| commands::srun(job, &all)?.arg("--version").output().ok());
    if let Some(output) = version.filter(|output| output.status.success()) {
        files.push(Replacement { path: SLURM_VERSION_FILE.into(), content: output.stdout });
    }
    let batch_job = job_id.filter(|_| job.script.is_some());
    Ok(StandIns {
        commands: all,
        files,
        node_name: job.variable("SLURMD_NODENAME").unwrap_or_default().into(),
        step_signals: Some(Box::new(move |job| Some(Box::new(Relay::start(job, batch_job?)?)))),
    })
}
