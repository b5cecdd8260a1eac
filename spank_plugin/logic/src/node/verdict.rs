//! The verdict that the prolog leaves for a job's steps, in a file that only root can touch.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use teesched_core::decision::Decision;
use teesched_core::files::{self, Durability};
use teesched_core::site::Platform;
use teesched_core::{Error, Result};

use crate::host::Host;
use crate::last_good::make_private_dir;

const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;
/// Longer than slurmd remembers a job (`cred_expire`, two minutes by default).
const KEEP_ENDED: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Verdict {
    /// An untagged job, with the target of its `--tee-record`.
    Leave {
        record: Option<String>,
    },
    /// `meets` names the levels that a step may ask for.
    Launch {
        decision: Box<Decision>,
        platform: Box<Platform>,
        meets: Vec<String>,
    },
    Refuse {
        reason: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub uid: u32,
    pub verdict: Verdict,
}

#[derive(Debug, Clone, Copy)]
pub enum Shelf {
    Running,
    /// Tagged jobs only, in case they are requeued.
    Ended,
}

impl Shelf {
    fn folder(self, host: &Host) -> PathBuf {
        host.state_dir.join(match self {
            Self::Running => "jobs",
            Self::Ended => "ended",
        })
    }

    fn path(self, host: &Host, job_id: u32) -> PathBuf {
        self.folder(host).join(format!("{job_id}.json"))
    }
}

impl Record {
    pub fn new(uid: u32, verdict: Verdict) -> Self {
        Self { format: FORMAT, uid, verdict }
    }

    pub fn from_json(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|record: &Self| record.format == FORMAT)
    }

    /// A job does not outlive a power cut, so its record need not.
    pub fn write(&self, host: &Host, place: Shelf, job_id: u32) -> Result<()> {
        make_private_dir(&place.folder(host))?;
        files::check_trusted(&place.folder(host), host.slurm_uid)?;
        let json = serde_json::to_vec(self).map_err(|e| Error(e.to_string()))?;
        files::write_atomic(&place.path(host, job_id), &json, 0o600, Durability::Cached)
    }

    pub fn read(host: &Host, place: Shelf, job_id: u32) -> Option<Self> {
        let path = place.path(host, job_id);
        files::check_trusted(&path, host.slurm_uid).ok()?;
        Self::from_json(&files::read_text(&path, MAX_BYTES).ok()?)
    }

    /// Takes a job off the running shelf.
    pub fn retire(host: &Host, job_id: u32) {
        let Some(record) = Self::read(host, Shelf::Running, job_id) else { return };
        let _ = fs::remove_file(Shelf::Running.path(host, job_id));
        if matches!(record.verdict, Verdict::Launch { .. })
            && record.write(host, Shelf::Ended, job_id).is_ok()
        {
            let age = |entry: &fs::DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            let ended = fs::read_dir(Shelf::Ended.folder(host)).into_iter().flatten().flatten();
            for old in ended.filter(|entry| age(entry) > Some(KEEP_ENDED)) {
                let _ = fs::remove_file(old.path());
            }
        }
    }
}
