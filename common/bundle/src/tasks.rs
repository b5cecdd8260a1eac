//! The tasks of a sealed array, and one guest's run of a task.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use teesched_common::sealed::MAX_TASKS;
use teesched_common::slurm::array;

use crate::bytes::{Digest, digest};
use crate::keys::PublicKey;

/// `None` for a job that is no array.
pub type Task = Option<u32>;

/// Rising, and never empty. It is written as for `--array`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Tasks(Vec<u32>);

impl Tasks {
    pub fn parse(text: &str) -> Result<Self> {
        let ranges = array::Array::parse(text).and_then(|_| array::ranges(text));
        let ranges = ranges.context("is no list of tasks; write it as 1-10,12")?;
        let all = ranges.into_iter().flatten().take(MAX_TASKS + 1);
        let mut indices: Vec<u32> = all.map(|index| index as u32).collect();
        ensure!(indices.len() <= MAX_TASKS, "has over {MAX_TASKS} tasks; seal several arrays");
        indices.sort_unstable();
        indices.dedup();
        Ok(Self(indices))
    }

    pub fn indices(&self) -> &[u32] {
        &self.0
    }
}

/// Every task of an array, or the one of a job that is none.
pub fn each(tasks: Option<&Tasks>) -> Vec<Task> {
    tasks.map_or(vec![None], |tasks| tasks.0.iter().copied().map(Some).collect())
}

/// A task's own directory in `top`. A job that is no array has all of `top`.
pub fn folder(top: &Path, task: Task) -> PathBuf {
    task.map_or(top.into(), |index| top.join(index.to_string()))
}

/// As `--array` takes them. They must be rising.
pub fn listed(tasks: impl IntoIterator<Item = u32>) -> String {
    array::listed(&tasks.into_iter().map(|index| index as usize).collect::<Vec<_>>())
}

impl fmt::Display for Tasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&listed(self.0.iter().copied()))
    }
}

impl TryFrom<String> for Tasks {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl From<Tasks> for String {
    fn from(tasks: Tasks) -> Self {
        tasks.to_string()
    }
}

/// What the hardware puts in each report of a task's guest.
pub fn launch_data(manifest: &Digest, task: Task) -> Digest {
    let of_task = |index: u32| {
        digest(&[&b"teesched task 1\0"[..], &manifest.0, &index.to_le_bytes()].concat())
    };
    task.map_or(*manifest, of_task)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub task: Task,
    /// The guest made this key, and signs its results with it.
    pub signer: PublicKey,
}

impl Run {
    /// What a broker signs, to say that this key is that of a guest of this job and task.
    pub fn statement(&self, manifest: &Digest) -> Vec<u8> {
        [launch_data(manifest, self.task).0, self.signer.0].concat()
    }
}
