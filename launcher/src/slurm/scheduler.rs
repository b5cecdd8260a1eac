//! What a guest gets in place of Slurm.

use std::ffi::{OsStr, OsString};

use anyhow::Result;
use teesched_common::step::Protection;
use teesched_protocol::{PROTECTION_FILE, Replacement, SLURM_VERSION_FILE, send};

use super::commands;
use super::relay::Relay;
use crate::job::{Job, Scheduler, StepSignals};

pub struct Slurm {
    pub protection: Protection,
    /// `None` for `teesched launch`.
    pub job_id: Option<u32>,
}

impl Scheduler for Slurm {
    fn commands(&self, job: &Job) -> Vec<OsString> {
        commands::all(job).into_iter().map(Into::into).collect()
    }

    fn files(&self, job: &Job) -> Result<Vec<Replacement>> {
        let mut content = Vec::new();
        send(&mut content, &self.protection)?;
        let mut files = vec![Replacement { path: PROTECTION_FILE.into(), content }];
        let version = self.job_id.and_then(|_| commands::srun(job)?.arg("--version").output().ok());
        if let Some(output) = version.filter(|output| output.status.success()) {
            files.push(Replacement { path: SLURM_VERSION_FILE.into(), content: output.stdout });
        }
        Ok(files)
    }

    fn node_name<'a>(&self, job: &'a Job) -> Option<&'a OsStr> {
        job.variable("SLURMD_NODENAME")
    }

    fn step_signals(&self, job: &Job) -> Option<Box<dyn StepSignals>> {
        let batch_job = self.job_id.filter(|_| job.script.is_some())?;
        Some(Box::new(Relay::start(job, batch_job)?))
    }
}
