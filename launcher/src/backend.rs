//! What every way of running a job has in common.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;

use crate::job::Job;
use crate::signals::Signals;

/// The bytes that a hardware report is bound to.
pub type ReportData = [u8; 64];

pub trait Backend {
    /// What `--dry-run` prints. It needs neither the hardware nor the runtime.
    fn describe(&self, job: &Job) -> Result<String>;

    /// Runs the job to its end on the launcher's own streams. An error is the launcher's failure,
    /// never the job's.
    fn run(&self, job: &Job, report_data: &ReportData, signals: &mut Signals) -> Result<Outcome>;
}

pub struct Outcome {
    pub status: ExitStatus,
    /// Start-up included.
    pub elapsed: Duration,
    /// How the platform was set up, for the receipt. Holds nothing of the job's own.
    pub settings: BTreeMap<String, serde_json::Value>,
    pub evidence: Option<Evidence>,
    /// Why some of the job's output could not be written, which the job itself cannot know.
    pub lost_output: Option<Errno>,
}

impl Outcome {
    /// The job's status. Natively its own write would have failed, so lost output is a failure.
    pub fn final_status(&self) -> ExitStatus {
        let hid_a_loss = self.status.success() && self.lost_output.is_some();
        if hid_a_loss { ExitStatus::from_raw(1 << 8) } else { self.status }
    }

    pub fn failure(&self) -> Option<String> {
        let cause = self.lost_output?.desc();
        Some(format!("some of the job's output was lost: {cause}; check the file that takes it"))
    }
}

/// A hardware report, as the platform gave it.
pub struct Evidence {
    pub report: Vec<u8>,
    /// SNP's certificate table; empty if the host supplies none.
    pub aux: Vec<u8>,
}

/// A command as one would type it into a shell.
pub fn shell_words(words: &[impl AsRef<OsStr>]) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=,.:/@%".contains(c);
    let quote = |word: &str| {
        if !word.is_empty() && word.chars().all(plain) {
            word.into()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words.iter().map(|w| quote(&w.as_ref().to_string_lossy())).collect::<Vec<String>>().join(" ")
}

/// One line on stderr. A closed stderr must not change how the job ended.
pub fn warn(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("teesched: {message}\n").as_bytes());
}
