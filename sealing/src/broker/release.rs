//! What a guest may ask: to have a task's keys, and to commit what the task keeps.

use anyhow::{Result, bail};
use serde_json::json;
use teesched_bundle::broker::{
    Evidence, Keys, Policy, Reply, SlurmJob, Start, commit_statement, report_data,
};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::data::Part;
use teesched_bundle::grant;
use teesched_bundle::keys::{self, Purpose, Signature, SigningKey};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks::{self, Run};
use teesched_verify::Standard;

use super::exchange::{Change, Exchange};
use super::judge::{self, Context};
use super::records::{Record, Release, guest_label};
use super::refuse;
use super::study::{Study, needs_approval};
use crate::now;

/// By one guest. Its host may drop every reply, and each call is stored.
const MAX_CALLS: usize = 32;

/// The fields of a request for a release.
pub struct Asker {
    pub id: Digest,
    pub recipient: String,
    pub evidence: Evidence,
    pub job: Option<SlurmJob>,
    pub run: Option<Run>,
}

impl Asker {
    fn is_emulated(&self) -> bool {
        matches!(self.evidence, Evidence::Emulated { .. })
    }
}

/// A job that may have its data.
struct Job {
    record: Record,
    manifest: Option<Manifest>,
    upstream: Vec<Record>,
}

impl Job {
    fn find(study: Study, id: &Digest, run: Option<&Run>, exchange: &mut Exchange) -> Result<Self> {
        let task = run.and_then(|run| run.task);
        (exchange.entry["manifest"], exchange.entry["task"]) = (json!(id), json!(task));
        let Some(record) = study.store.record(id)?.filter(|record| !record.is_set()) else {
            refuse!("unknown: no job with this manifest was deposited here");
        };
        exchange.name_job(study, &record)?;
        let manifest = record.manifest()?;
        let has_task = manifest.as_ref().is_none_or(|own| own.each_task().contains(&task));
        if manifest.is_some() != run.is_some() || !has_task {
            refuse!("unknown: the job has no such task");
        }
        let upstream = study.standing(&record)?;
        if needs_approval(&record, &upstream) && record.approval.is_none() {
            refuse!(
                "unapproved: the job reads another person's data; ask the broker's owner to run \
                 `teesched broker approve DIR BUNDLE`, and submit it again"
            );
        }
        Ok(Self { record, manifest, upstream })
    }

    /// The job's own, with the highest firmware that any of its data asks for.
    fn policy(&self) -> Policy {
        let mut policy = self.record.policy.clone();
        for source in &self.upstream {
            policy.allow_emulated &= source.policy.allow_emulated;
            for (place, &level) in source.policy.min_tcb.iter().flatten().enumerate() {
                let levels = policy.min_tcb.get_or_insert_default();
                levels.resize(levels.len().max(place + 1), 0);
                levels[place] = levels[place].max(level);
            }
        }
        policy
    }

    /// The job's own list is its analyst's, who could have built any guest.
    fn owners_measurements(&self) -> Vec<&[String]> {
        let sets = self.upstream.iter().filter(|source| source.is_set());
        let named = sets.map(|set| &set.policy.measurements[..]).filter(|list| !list.is_empty());
        let approved = self.record.approval.iter().filter_map(|it| it.measurements.as_deref());
        named.chain(approved).collect()
    }
}

pub fn give(
    study: Study,
    standard: &Standard,
    asker: &Asker,
    exchange: &mut Exchange,
) -> Result<Reply> {
    let Asker { id, recipient, evidence, job: slurm_job, run } = asker;
    exchange.entry["guest"] = guest_label(asker.is_emulated()).into();
    let job = Job::find(study, id, run.as_ref(), exchange)?;
    let Ok(to) = keys::recipient(recipient) else { refuse!("recipient: it is not an age key") };
    let data = report_data(exchange.nonce, id, slurm_job.as_ref(), run.as_ref(), recipient);
    check_guest(study, standard, &job, asker, &data, exchange)?;

    let start = spend(study, asker, exchange)?;

    let own = SigningKey::from_pkcs8(&study.store.private_key)?;
    let signature = slurm_job.map(|_| own.sign(Purpose::Grant, &grant::statement(&data, evidence)));
    Ok(match (run, start) {
        (Some(run), start) => Reply::Started {
            start: keys::wrap(&serde_json::to_string(&start)?, &to)?,
            certificate: own.sign(Purpose::Signer, &run.statement(id)),
            signature,
        },
        (None, Start::Keys(keys)) => Reply::Released(keys::wrap(&keys.job, &to)?),
        (None, Start::Kept(_)) => bail!("a job with no run has committed"),
    })
}

/// Counts a release, unless the task has nothing left to do.
fn spend(study: Study, asker: &Asker, exchange: &mut Exchange) -> Result<Start> {
    let (store, id, run) = (study.store, &asker.id, asker.run);
    let (task, signer) = (run.and_then(|run| run.task), run.map(|run| run.signer));
    // Another guest may have had the last release meanwhile, or the owner may have revoked the job.
    let _records = store.hold_records()?;
    let Job { mut record, manifest, upstream } = Job::find(study, id, run.as_ref(), exchange)?;
    let mut runs = store.runs(id, task)?;
    if let Some(Part { disk, .. }) = runs.kept {
        return Ok(Start::Kept(disk));
    }
    let calls = signer.map_or(0, |signer| runs.calls_by(&signer));
    if calls >= MAX_CALLS {
        refuse!("spent: this guest has been sent its keys {calls} times; check the node's network");
    }
    let others = runs.starts().count() - calls.min(1);
    if let Some(why) = study.lapse(&record, &upstream, others) {
        refuse!("{why}");
    }
    let Some(key) = record.key.clone() else {
        refuse!("expired: its key has been erased; seal the job again")
    };
    let inputs = manifest.iter().flat_map(|manifest| &manifest.data);
    let data = inputs.map(|input| study.parts(&upstream, input)).collect::<Result<_>>()?;
    let emulated = asker.is_emulated();
    runs.releases.push(Release { time: now(), nonce: *exchange.nonce, signer, emulated });
    store.save_runs(id, task, &runs)?;
    exchange.change = Some(Change::Counted(*id, task, key.clone()));
    exchange.entry["release"] = (record.released as usize + others + 1).into();
    if task.is_none() && study.lapse(&record, &upstream, others + 1).is_some() {
        record.key = None;
        store.save(&record)?;
    }
    Ok(Start::Keys(Keys { job: key, data }))
}

/// Refuses a guest that may not have the job's keys.
fn check_guest(
    Study { store, rules }: Study,
    standard: &Standard,
    job: &Job,
    Asker { id, evidence, run, .. }: &Asker,
    report_data: &Bytes<64>,
    Exchange { entry, .. }: &mut Exchange,
) -> Result<()> {
    let context = Context {
        endorsements: &store.endorsements()?,
        rules,
        standard: Standard { now: now(), ..standard.clone() },
        launch_data: tasks::launch_data(id, run.and_then(|run| run.task)),
        report_data: report_data.0,
        owners_measurements: job.owners_measurements(),
        is_earlier: job.record.deposited.is_none(),
    };
    let verdict = judge::verdict(&job.policy(), evidence, &context);
    if let Evidence::Hardware { report, .. } = evidence {
        for (key, value) in json!(verdict).as_object().into_iter().flatten() {
            entry[key] = value.clone();
        }
        if verdict.faults.is_empty() {
            entry["report"] = hex::encode(report).into();
        } else {
            store.keep_refused(id, report)?;
        }
    }
    if !verdict.faults.is_empty() {
        refuse!("{}", verdict.faults.join(". "));
    }
    Ok(())
}

/// The first commit of a task stands, so its host cannot choose among reruns.
pub fn commit(
    study: Study,
    id: Digest,
    run: Run,
    part: Part,
    signature: &Signature,
    exchange: &mut Exchange,
) -> Result<Reply> {
    let statement = commit_statement(exchange.nonce, &id, &run, &part);
    let _records = study.store.hold_records()?;
    let job = Job::find(study, &id, Some(&run), exchange)?;
    let mut runs = study.store.runs(&id, run.task)?;
    if runs.calls_by(&run.signer) == 0
        || !Purpose::Commit.verifies(&run.signer, &statement, signature)
    {
        refuse!("signer: no guest that had this task's keys signed the commit");
    }
    if !job.manifest.is_some_and(|manifest| manifest.keep) || part.key.is_none() {
        refuse!("the job was not sealed with --keep");
    }
    if runs.kept.is_none() {
        runs.kept = Some(part);
        study.store.save_runs(&id, run.task, &runs)?;
    }
    let disk = runs.kept.unwrap_or(part).disk;
    (exchange.entry["disk"], exchange.entry["stands"]) =
        (json!(part.disk), json!(disk == part.disk));
    Ok(Reply::Kept(disk))
}
