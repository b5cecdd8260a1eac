//! Finding a job's receipts among the current user's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{MAX_BYTES, directory};
use crate::slurm::array::ArrayTask;
use crate::{Result, fail, files};

/// Receipts, by job id.
pub struct Folder {
    pub path: PathBuf,
    jobs: BTreeMap<u32, Vec<Entry>>,
    /// Those that a later run has set aside.
    earlier: BTreeMap<u32, Vec<Entry>>,
}

struct Entry {
    cluster: String,
    /// Empty for the batch script; else the step and the task.
    part: Vec<u32>,
    path: PathBuf,
}

#[derive(Default)]
pub struct Found {
    pub receipts: Vec<PathBuf>,
    /// The tasks of an array that left none.
    pub missing_tasks: u32,
}

/// Whether `text` is `JOBID[_INDEX][.STEP[.TASK]]`.
pub fn is_job_id(text: &str) -> bool {
    numbers(&text.replacen('_', ".", 1)).is_some()
}

fn numbers(text: &str) -> Option<Vec<u32>> {
    let number = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
    text.split('.').map(number).collect()
}

fn read(path: &Path) -> Option<Value> {
    serde_json::from_str(&files::read_text(path, MAX_BYTES).ok()?).ok()
}

impl Folder {
    pub fn open() -> Result<Self> {
        Ok(Self::at(directory()?))
    }

    pub fn at(path: PathBuf) -> Self {
        let mut folder = Self { path, jobs: BTreeMap::new(), earlier: BTreeMap::new() };
        for file in fs::read_dir(&folder.path).into_iter().flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            let Some(stem) = name.strip_suffix(".json") else { continue };
            let (stem, jobs) = match stem.rsplit_once(".earlier-") {
                Some((stem, _)) => (stem, &mut folder.earlier),
                None => (stem, &mut folder.jobs),
            };
            let parts = stem.rsplit_once('-');
            if let Some((cluster, Some(mut part))) = parts.map(|(c, id)| (c, numbers(id))) {
                let entries = jobs.entry(part.remove(0)).or_default();
                entries.push(Entry { cluster: cluster.into(), part, path: file.path() });
            }
        }
        for entries in folder.jobs.values_mut() {
            entries.sort_by(|a, b| a.part.cmp(&b.part));
        }
        folder
    }

    /// The receipts of every run of a job with this id, on any cluster. The latest come first.
    pub fn of_every_run(&self, job_id: u32) -> impl Iterator<Item = &Path> {
        let entries = self.jobs.get(&job_id).into_iter().chain(self.earlier.get(&job_id));
        entries.flatten().map(|entry| entry.path.as_path())
    }

    /// The latest receipts of `JOBID[.STEP[.TASK]]`, the batch script's first. An array's id stands
    /// only for the task that has that id itself.
    pub fn of_job(&self, job: &str, cluster: Option<&str>) -> Result<Vec<PathBuf>> {
        let ids = numbers(job).unwrap_or_default();
        let Some((id, part)) = ids.split_first() else { return Ok(Vec::new()) };
        let entries = self.jobs.get(id).into_iter().flatten().filter(|entry| {
            entry.part.starts_with(part) && cluster.is_none_or(|name| name == entry.cluster)
        });
        self.of_one_cluster(job, entries)
    }

    /// As [`Self::of_job`], but an array's id stands for all of its tasks, and `ID_INDEX` for one.
    pub fn of_job_or_array(&self, job: &str) -> Result<Found> {
        let (name, part) = job.split_at(job.find('.').unwrap_or(job.len()));
        let (id, index) = name.split_once('_').map_or((name, None), |(id, n)| (id, n.parse().ok()));
        let own = self.of_job(id, None)?.first().and_then(|path| read(path));
        let tasks = id.parse().map(|id| self.tasks(id, own.as_ref())).unwrap_or_default();
        if tasks.is_empty() {
            return Ok(Found { receipts: self.of_job(job, None)?, missing_tasks: 0 });
        }
        self.of_one_cluster(job, tasks.iter().map(|(_, entry, _)| *entry))?;
        let mut found = Found::default();
        for (id, entry, task) in &tasks {
            if index.is_none() || task.map(|task| task.index) == index {
                found.receipts.extend(self.of_job(&format!("{id}{part}"), Some(&entry.cluster))?);
            }
        }
        let count = tasks.iter().find_map(|(.., task)| Some(task.as_ref()?.count));
        if index.is_none() {
            found.missing_tasks = count.unwrap_or(0).saturating_sub(tasks.len() as u32);
        }
        Ok(found)
    }

    /// The tasks of the array with this id, given that job's `own` receipt; none if it is no array.
    /// Tasks share a decision, which is all that shows it in a receipt without the key `array`.
    fn tasks(&self, array: u32, own: Option<&Value>) -> Vec<(u32, &Entry, Option<ArrayTask>)> {
        if own.and_then(|own| own.get("array")).is_some_and(|task| task["job_id"] != array) {
            return Vec::new();
        }
        let mut tasks = Vec::new();
        for (id, entries) in &self.jobs {
            for entry in entries.iter().filter(|entry| entry.part.is_empty()) {
                let Some(receipt) = read(&entry.path) else { continue };
                let belongs = own.map_or(receipt["array"]["job_id"] == array, |own| {
                    own["decision"]["id"] == receipt["decision"]["id"]
                });
                if belongs && receipt["job_id"] == *id {
                    tasks.push((*id, entry, serde_json::from_value(receipt["array"].clone()).ok()));
                }
            }
        }
        // Without that key, the array's own id is known only by being the lowest.
        let is_one_task = tasks.first().is_some_and(|(id, _, task)| task.is_none() && *id != array);
        if is_one_task { Vec::new() } else { tasks }
    }

    fn of_one_cluster<'a>(
        &self,
        job: &str,
        entries: impl Iterator<Item = &'a Entry> + Clone,
    ) -> Result<Vec<PathBuf>> {
        let clusters: BTreeSet<_> = entries.clone().map(|entry| &entry.cluster).collect();
        if clusters.len() > 1 {
            let folder = self.path.display();
            fail!("job {job} ran on clusters {clusters:?}; give the path of a receipt in {folder}");
        }
        Ok(entries.map(|entry| entry.path.clone()).collect())
    }
}
