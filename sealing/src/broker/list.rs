//! `broker list`: the data sets, the jobs and their releases.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use teesched_bundle::bytes::Digest;
use teesched_bundle::keys::PublicKey;
use teesched_bundle::tasks::{Task, Tasks};

use super::Refusal;
use super::records::{Record, guest_label};
use super::store::Store;
use super::study::{Study, needs_approval};
use crate::printable;

#[derive(Serialize)]
struct Entry {
    name: String,
    id: Digest,
    depositor: PublicKey,
    depositor_name: String,
    /// `ready`, or the first word of the refusal that a guest would get.
    state: String,
    deposited: Option<u64>,
    expires: u64,
    allow_emulated: bool,
    #[serde(flatten)]
    job: Option<Job>,
}

#[derive(Serialize)]
struct Job {
    approved: Option<u64>,
    /// The names under `/data`, which the analyst chose.
    data: Vec<String>,
    /// The secret sets that its data comes from, by the broker's names.
    origins: Vec<String>,
    tasks: Option<Tasks>,
    releases: usize,
    /// How many tasks have kept their output, if it keeps any.
    kept: Option<usize>,
}

#[derive(Serialize)]
struct Release {
    time: u64,
    job: String,
    id: Digest,
    task: Task,
    emulated: bool,
}

fn state(study: Study, record: &Record) -> Result<String> {
    let obstacle = || -> Result<Option<String>> {
        let upstream = study.standing(record)?;
        let lapse = study.lapse_of_all(record, &upstream)?;
        let erased = record.key.is_none().then(|| "expired".into());
        let waits = needs_approval(record, &upstream) && record.approval.is_none();
        if let Some(why) = lapse.or(erased).or(waits.then(|| "unapproved".into())) {
            return Ok(Some(why));
        }
        for input in record.manifest()?.iter().flat_map(|manifest| &manifest.data) {
            study.parts(&upstream, input)?;
        }
        Ok(None)
    };
    let why = obstacle().or_else(|error| error.downcast().map(|Refusal(why)| Some(why)))?;
    Ok(why.as_deref().and_then(|why| why.split(':').next()).unwrap_or("ready").into())
}

fn entry(study: Study, record: &Record, releases: &mut Vec<Release>) -> Result<Entry> {
    Ok(Entry {
        name: record.name(),
        id: record.id(),
        depositor: record.depositor,
        depositor_name: study.rules.title_of(&record.depositor),
        state: state(study, record)?,
        deposited: record.deposited,
        expires: record.policy.expires,
        allow_emulated: record.policy.allow_emulated,
        job: (!record.is_set()).then(|| job(study.store, record, releases)).transpose()?,
    })
}

fn job(store: &Store, record: &Record, releases: &mut Vec<Release>) -> Result<Job> {
    let (id, name, before, mut kept) = (record.id(), record.name(), releases.len(), 0);
    for task in store.started_tasks(&id) {
        let runs = store.runs(&id, task)?;
        kept += usize::from(runs.kept.is_some());
        let starts = runs.starts().map(|start| (start.time, start.emulated));
        releases.extend(starts.map(|(time, emulated)| Release {
            time,
            job: name.clone(),
            id,
            task,
            emulated,
        }));
    }
    let manifest = record.manifest()?;
    Ok(Job {
        approved: record.approval.as_ref().map(|approval| approval.time),
        data: manifest.iter().flat_map(|it| &it.data).map(|input| input.name.clone()).collect(),
        origins: manifest.iter().flat_map(|it| &it.origins).map(|set| set.name.clone()).collect(),
        releases: record.released as usize + releases.len() - before,
        kept: manifest.as_ref().filter(|it| it.keep).map(|_| kept),
        tasks: manifest.and_then(|it| it.tasks),
    })
}

pub fn run(store: &Store, as_json: bool) -> Result<()> {
    let study = Study { store, rules: &store.rules()? };
    let (mut entries, mut releases, mut faults) = (Vec::new(), Vec::new(), BTreeSet::new());
    for id in store.ids() {
        let of = |record: Record| entry(study, &record, &mut releases);
        match store.record(&id).and_then(|record| record.map(of).transpose()) {
            Ok(found) => entries.extend(found),
            Err(fault) => drop(faults.insert(format!("{fault:#}"))),
        }
    }
    entries.sort_by_key(|entry| (entry.deposited, entry.name.clone()));
    releases.sort_by_key(|release| (release.time, release.task));
    let (jobs, sets): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.job.is_some());
    let text = if as_json {
        format!("{:#}", json!({"data_sets": sets, "jobs": jobs, "releases": releases}))
    } else {
        let release = |Release { time, job, id, task, emulated }: &Release| {
            let guest = guest_label(*emulated);
            let task = task.map_or("-".into(), |index| index.to_string());
            vec![date(*time), job.clone(), format!("{id:.16}"), task, guest.into()]
        };
        let tables = [
            table("Data set,Id,Depositor,State,Expires", sets.iter().map(cells)),
            table(
                "Job,Id,Depositor,State,Expires,Releases,Kept,Reads,From",
                jobs.iter().map(cells),
            ),
            table("Release,Job,Id,Task,Guest", releases.iter().map(release)),
        ];
        tables.join("\n\n")
    };
    writeln!(io::stdout(), "{text}")?;
    let faults = Vec::from_iter(faults).join(", and ");
    ensure!(faults.is_empty(), "the list is not whole, since {faults}; restore that from a backup");
    Ok(())
}

fn date(time: u64) -> String {
    let time = time.try_into().ok().and_then(|time| jiff::Timestamp::from_second(time).ok());
    time.map_or("never".into(), |time| time.to_string())
}

fn cells(entry: &Entry) -> Vec<String> {
    let Entry { name, id, depositor_name, state, .. } = entry;
    let state = format!("{state}{}", if entry.allow_emulated { " (trial)" } else { "" });
    let mut cells = vec![
        name.clone(),
        format!("{id:.16}"),
        printable(depositor_name),
        state,
        date(entry.expires),
    ];
    if let Some(Job { data, origins, tasks, releases, kept, .. }) = &entry.job {
        let count = tasks.as_ref().map_or(1, |tasks| tasks.indices().len());
        let kept = kept.map_or("-".into(), |kept| format!("{kept} of {count}"));
        cells.extend([releases.to_string(), kept, data.join(", "), origins.join(", ")]);
    }
    cells
}

/// The names of jobs and sets were checked when they were deposited.
fn table(heads: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut all = vec![heads.split(',').map(String::from).collect::<Vec<_>>()];
    all.extend(rows);
    let width = |column: usize| all.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..all[0].len()).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:<width$}"));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    all.iter().map(line).collect::<Vec<_>>().join("\n")
}
