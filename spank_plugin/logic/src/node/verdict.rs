//! The verdict that the prolog leaves for a job's steps, in a file that only root can touch.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use teesched_common::decision::Decision;
use teesched_common::files::{self, Durability};
use teesched_common::site::{Launcher, Platform};
use teesched_common::{Error, Result};

use super::lineage::Question;
use crate::daemon::Daemon;
use crate::last_good::keep;

const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;
/// Longer than slurmd remembers a job (`cred_expire`, two minutes by default).
const KEEP_ENDED: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Verdict {
    /// An untagged job, with the target of its `--tee-record` and when sbatch was given that.
    Leave {
        record: Option<String>,
        submitted_ms: Option<u64>,
    },
    /// `meets` names the levels that a step may ask for.
    Launch {
        decision: Box<Decision>,
        platform: Box<Platform>,
        meets: Vec<String>,
        record: Option<String>,
        submitted_ms: Option<u64>,
    },
    Refuse {
        reason: String,
    },
}

impl Verdict {
    pub fn is_for_guest(&self) -> bool {
        matches!(self, Self::Launch { platform, .. } if platform.launcher() == Launcher::Qemu)
    }

    /// The levels that the job has, unless it is refused.
    pub fn meets(&self) -> Option<&[String]> {
        match self {
            Self::Leave { .. } => Some(&[]),
            Self::Launch { meets, .. } => Some(meets),
            Self::Refuse { .. } => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VerdictFile {
    format: u32,
    pub uid: u32,
    pub verdict: Verdict,
    /// What a step must ask the controller before the verdict holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<Question>,
}

#[derive(Debug, Clone, Copy)]
pub enum JobState {
    Running,
    /// Tagged jobs only, in case they are requeued.
    Ended,
}

impl JobState {
    fn folder(self, daemon: &Daemon) -> PathBuf {
        daemon.state_dir.join(match self {
            Self::Running => "jobs",
            Self::Ended => "ended",
        })
    }

    fn path(self, daemon: &Daemon, job_id: u32) -> PathBuf {
        self.folder(daemon).join(format!("{job_id}.json"))
    }
}

impl VerdictFile {
    pub fn new(uid: u32, verdict: Verdict) -> Self {
        Self { format: FORMAT, uid, verdict, question: None }
    }

    pub fn from_json(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|record: &Self| record.format == FORMAT)
    }

    /// A job does not outlive a power cut, so its record need not.
    pub fn write(&self, daemon: &Daemon, state: JobState, job_id: u32) -> Result<()> {
        let json = serde_json::to_vec(self).map_err(|e| Error(e.to_string()))?;
        keep(daemon, &state.path(daemon, job_id), &json, Durability::Cached)
    }

    pub fn read(daemon: &Daemon, state: JobState, job_id: u32) -> Option<Self> {
        let path = state.path(daemon, job_id);
        files::check_trusted(&path, daemon.slurm_uid).ok()?;
        Self::from_json(&files::read_text(&path, MAX_BYTES).ok()?)
    }

    /// Removes the verdict of a running job, and keeps it for a while if the job is tagged.
    pub fn retire(daemon: &Daemon, job_id: u32) {
        let Some(record) = Self::read(daemon, JobState::Running, job_id) else { return };
        let _ = fs::remove_file(JobState::Running.path(daemon, job_id));
        if matches!(record.verdict, Verdict::Launch { .. })
            && record.write(daemon, JobState::Ended, job_id).is_ok()
        {
            files::remove_older(&JobState::Ended.folder(daemon), KEEP_ENDED);
        }
    }
}
