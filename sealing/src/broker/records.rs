//! What the broker's directory holds of each job and data set, and of each task's runs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use teesched_bundle::broker::{Deposit, Nonce, Policy, Subject};
use teesched_bundle::bytes::Digest;
use teesched_bundle::data::{Description, Kind, Part, Secret};
use teesched_bundle::disk::Disk;
use teesched_bundle::keys::PublicKey;
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks::Task;
use teesched_common::files;

use super::store::{self, JOBS, Store};
use crate::now;

/// Format 1 has no time of deposit. Before format 3 a record has no subject, and counts its releases.
const RECORD_FORMAT: u32 = 3;
const RUNS_FORMAT: u32 = 1;
const MAX_BYTES: u64 = 64 << 20;
const RUNS: &str = "runs";

/// A job or a data set. It stays when its key has gone, so that it cannot be deposited anew.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub depositor: PublicKey,
    pub policy: Policy,
    /// Unix time.
    pub deposited: Option<u64>,
    /// The releases that an earlier broker counted, which are in no [`Runs`].
    pub released: u32,
    /// `None` once nothing may have it.
    pub key: Option<String>,
    pub subject: Option<Subject>,
    pub approval: Option<Approval>,
    /// Unix time.
    pub revoked: Option<u64>,
    /// The end of the broker's limit of time, as that was at the deposit.
    pub until: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Approval {
    pub time: u64,
    /// That of the directory which the owner read. It takes the place of the analyst's.
    pub name: String,
    /// Those of the guest that the owner trusts. `None` if each data set names its own.
    pub measurements: Option<Vec<String>>,
}

impl Record {
    pub fn new(depositor: PublicKey, Deposit { key, policy, subject }: Deposit) -> Self {
        Self {
            format: RECORD_FORMAT,
            depositor,
            policy,
            deposited: Some(now()),
            released: 0,
            key: Some(key),
            subject,
            approval: None,
            revoked: None,
            until: None,
        }
    }

    pub fn id(&self) -> Digest {
        self.policy.manifest
    }

    pub fn is_set(&self) -> bool {
        matches!(self.subject, Some(Subject::Data { .. }))
    }

    /// A job's, unless it is too old to have come with one.
    pub fn manifest(&self) -> Result<Option<Manifest>> {
        let Some(Subject::Job { manifest, .. }) = &self.subject else { return Ok(None) };
        Manifest::check(manifest.as_bytes(), &self.id()).map(Some)
    }

    /// What a data set's description says.
    pub fn set(&self) -> Option<(Disk, Secret)> {
        let Some(Subject::Data { description, .. }) = &self.subject else { return None };
        match Description::parse(description.as_bytes()).ok()? {
            Description { disk, kind: Kind::Secret(secret), .. } => Some((disk, secret)),
            _ => None,
        }
    }

    pub fn name(&self) -> String {
        match &self.subject {
            Some(Subject::Job { name, .. }) => {
                self.approval.as_ref().map_or(name, |it| &it.name).clone()
            }
            _ => self.set().map(|(_, secret)| secret.name).unwrap_or_default(),
        }
    }

    /// For a message.
    pub fn title(&self) -> String {
        let (kind, id) = (if self.is_set() { "data set" } else { "job" }, self.id());
        match self.name() {
            name if name.is_empty() => format!("the {kind} {id:.16}"),
            name => format!("the {kind} {name} ({id:.16})"),
        }
    }
}

/// Those of one task.
#[derive(Serialize, Deserialize)]
pub struct Runs {
    format: u32,
    pub releases: Vec<Release>,
    /// The first disk that was committed. Its key is `None` once nothing may have it.
    pub kept: Option<Part>,
}

#[derive(Serialize, Deserialize)]
pub struct Release {
    /// Unix time.
    pub time: u64,
    /// That of the call.
    pub nonce: Nonce,
    pub signer: Option<PublicKey>,
    pub emulated: bool,
}

pub fn guest_label(is_emulated: bool) -> &'static str {
    if is_emulated { "emulated: no protection" } else { "hardware" }
}

impl Runs {
    /// The first release to each guest. A guest whose reply was lost calls again.
    pub fn starts(&self) -> impl Iterator<Item = &Release> {
        let mut seen = BTreeSet::new();
        self.releases.iter().filter(move |one| seen.insert(one.signer.unwrap_or(one.nonce).0))
    }

    pub fn calls_by(&self, signer: &PublicKey) -> usize {
        self.releases.iter().filter(|release| release.signer == Some(*signer)).count()
    }
}

fn read<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<Option<T>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let json = serde_json::from_slice::<serde_json::Value>(&files::read_bytes(path, MAX_BYTES)?);
    let json = json.ok().filter(|json| (1..=newest).any(|known| json["format"] == known));
    let found = json.and_then(|json| serde_json::from_value(json).ok());
    found.map(Some).with_context(|| format!("{} is damaged or too new", path.display()))
}

/// The names of a folder's files, less their extensions.
fn stems(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(entry.path().file_stem()?.to_str()?.into()))
}

impl Store {
    fn record_path(&self, id: &Digest) -> PathBuf {
        self.folder.join(JOBS).join(format!("{id}.json"))
    }

    pub fn record(&self, id: &Digest) -> Result<Option<Record>> {
        read(&self.record_path(id), RECORD_FORMAT)
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let record = Record { format: RECORD_FORMAT, ..record.clone() };
        store::write(&self.record_path(&record.id()), &serde_json::to_vec(&record)?)
    }

    pub fn forget(&self, id: &Digest) -> Result<()> {
        Ok(fs::remove_file(self.record_path(id))?)
    }

    /// Of all jobs and data sets.
    pub fn ids(&self) -> impl Iterator<Item = Digest> + use<> {
        stems(&self.folder.join(JOBS)).filter_map(|stem| stem.parse().ok())
    }

    fn runs_folder(&self, job: &Digest) -> PathBuf {
        self.folder.join(RUNS).join(job.to_string())
    }

    fn runs_path(&self, job: &Digest, task: Task) -> PathBuf {
        let stem = task.map_or("job".into(), |index| index.to_string());
        self.runs_folder(job).join(stem + ".json")
    }

    pub fn runs(&self, job: &Digest, task: Task) -> Result<Runs> {
        let none = Runs { format: RUNS_FORMAT, releases: Vec::new(), kept: None };
        Ok(read(&self.runs_path(job, task), RUNS_FORMAT)?.unwrap_or(none))
    }

    pub fn save_runs(&self, job: &Digest, task: Task, runs: &Runs) -> Result<()> {
        store::make_folder(&self.folder.join(RUNS))?;
        store::make_folder(&self.runs_folder(job))?;
        store::write(&self.runs_path(job, task), &serde_json::to_vec(runs)?)
    }

    /// Removes what a kill has left of files that were being written, since those hold keys too.
    /// The records must be held.
    pub fn remove_drafts(&self, job: Option<&Digest>) -> Result<()> {
        let folder = job.map_or(self.folder.join(JOBS), |job| self.runs_folder(job));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut drafts =
            entries.filter(|it| it.file_name().to_string_lossy().starts_with(files::DRAFT));
        Ok(drafts.try_for_each(|draft| fs::remove_file(draft.path()))?)
    }

    /// A job's tasks that have had a release, in order.
    pub fn started_tasks(&self, job: &Digest) -> BTreeSet<Task> {
        let task =
            |stem: String| if stem == "job" { Some(None) } else { stem.parse().ok().map(Some) };
        stems(&self.runs_folder(job)).filter_map(task).collect()
    }
}
