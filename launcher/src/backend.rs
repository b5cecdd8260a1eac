//! What every way of running a job has in common.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use teesched_common::process::exited;
use teesched_common::receipt::{Evidence, Roster, Usage};
use teesched_common::site::Platform;

use crate::job::Job;
use crate::signals::SignalWatcher;

pub trait Backend {
    /// The programs and files that a Slurm job on this platform would need, and this node lacks.
    fn missing(&self, platform: &Platform) -> Vec<anyhow::Error>;

    /// What would make jobs on this node slower or less sure than they could be, with remedies.
    fn advice(&self, _platform: &Platform) -> Vec<String> {
        Vec::new()
    }

    /// What `--dry-run` prints. It needs neither the hardware nor the runtime.
    fn describe(&self, job: &Job) -> Result<String>;

    /// Runs the job to its end on the launcher's own streams. An error is the launcher's failure,
    /// never the job's.
    fn run(&self, job: &Job, signals: &mut SignalWatcher) -> Result<Outcome>;

    /// Waits until the node has taken back what [`Self::run`] used, which can take minutes.
    fn finish(&self) {}
}

#[derive(Default)]
pub struct Outcome {
    pub status: ExitStatus,
    /// Start-up included.
    pub elapsed: Duration,
    /// What only a guest tells. Slurm sees any other job's processes itself.
    pub startup: Option<Duration>,
    pub usage: Option<Usage>,
    /// How the platform was set up, for the receipt. Holds nothing of the job's own.
    pub settings: BTreeMap<String, serde_json::Value>,
    pub evidence: Option<Evidence>,
    pub roster: Option<Roster>,
    /// Why some of the job's output could not be written, which the job itself cannot know.
    pub lost_output: Option<Errno>,
    /// The little that the node knows of a sealed job's failure.
    pub sealed_failure: Option<&'static str>,
}

impl Outcome {
    /// The job's status. Natively its own write would have failed, so lost output is a failure.
    /// So is a process that was killed for memory, for which Slurm would have failed the job.
    pub fn final_status(&self) -> ExitStatus {
        let lost_a_process = self.usage.is_some_and(|usage| usage.out_of_memory);
        let hid_a_loss = self.status.success() && (self.lost_output.is_some() || lost_a_process);
        if hid_a_loss { exited(1) } else { self.status }
    }

    pub fn failure(&self) -> Option<String> {
        let Some(cause) = self.lost_output.map(Errno::desc) else {
            return self.sealed_failure.map(Into::into);
        };
        Some(format!("some of the job's output was lost: {cause}; check the file that takes it"))
    }
}

/// A command as one would type it into a shell.
pub fn shell_words(words: &[impl AsRef<OsStr>]) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=,.:/@%".contains(c);
    // shlex would quote every word with a comma, which is most of QEMU's, and escape a site's script.
    let quote = |word: &str| {
        let is_plain = !word.is_empty() && word.chars().all(plain);
        if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    words.iter().map(|w| quote(&w.as_ref().to_string_lossy())).collect::<Vec<String>>().join(" ")
}
