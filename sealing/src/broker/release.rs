//! What a guest may ask: to have a task's keys, and to commit what the task keeps.

use anyhow::Result;
use serde_json::json;
use teesched_bundle::broker::{
    Evidence, Keys, Policy, Reply, SlurmJob, commit_statement, report_data,
};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::data::{Input, Part, Source};
use teesched_bundle::grant;
use teesched_bundle::keys::{self, Purpose, Signature, SigningKey};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks::{self, Run, Task};
use teesched_verify::Standard;

use super::exchange::{Change, Exchange};
use super::judge::{self, Context};
use super::records::{Record, Release};
use super::refuse;
use super::study::{Study, needs_approval};
use crate::now;

/// The fields of a request for a release.
pub struct Asker {
    pub id: Digest,
    pub recipient: String,
    pub evidence: Evidence,
    pub job: Option<SlurmJob>,
    pub run: Option<Run>,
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

    /// The disks of one of its sets.
    fn parts(&self, study: Study, input: &Input) -> Result<Vec<Part>> {
        let name = &input.name;
        let parts = match &input.source {
            Source::Public(disk) => return Ok(vec![Part { disk: *disk, key: None }]),
            Source::Secret => {
                let set = self.upstream.iter().find(|source| source.id() == input.id);
                let part = |set: &Record| {
                    let key = set.key.as_ref().and_then(|key| key.parse().ok());
                    Some(Part { disk: set.set()?.0, key })
                };
                vec![set.and_then(part)]
            }
            Source::Kept { .. } => {
                let kept = |task: Task| Ok(study.store.runs(&input.id, task)?.kept);
                input.tasks().into_iter().map(kept).collect::<Result<_>>()?
            }
        };
        let lacking = input.tasks().into_iter().zip(&parts).filter(|(_, part)| part.is_none());
        let lacking = tasks::listed(lacking.filter_map(|(task, _)| task));
        let Some(parts) = parts.into_iter().collect::<Option<Vec<Part>>>() else {
            let which =
                if lacking.is_empty() { "it".into() } else { format!("its tasks {lacking:.200}") };
            refuse!("incomplete: the job {name} has failed or not ended; run {which} first");
        };
        if parts.iter().any(|part| part.key.is_none()) {
            refuse!("expired: the key of the data set {name} has been erased; make that set again");
        }
        Ok(parts)
    }
}

pub fn give(
    study: Study,
    standard: &Standard,
    asker: &Asker,
    exchange: &mut Exchange,
) -> Result<Reply> {
    let Asker { id, recipient, evidence, job: slurm_job, run } = asker;
    let (store, task) = (study.store, run.and_then(|run| run.task));
    let emulated = matches!(evidence, Evidence::Emulated { .. });
    exchange.entry["guest"] = if emulated { "emulated: no protection" } else { "hardware" }.into();
    let job = Job::find(study, id, run.as_ref(), exchange)?;
    let Ok(to) = keys::recipient(recipient) else { refuse!("recipient: it is not an age key") };
    let data = report_data(exchange.nonce, id, slurm_job.as_ref(), run.as_ref(), recipient);
    check_guest(study, standard, &job, asker, &data, exchange)?;

    // Another guest may have had the last release meanwhile, or the owner may have revoked the job.
    let records = store.hold_records()?;
    let (mut job, mut runs) =
        (Job::find(study, id, run.as_ref(), exchange)?, store.runs(id, task)?);
    if let Some(Part { disk, .. }) = runs.kept {
        return Ok(Reply::Kept(disk));
    }
    let is_known = run.is_some_and(|run| runs.has(&run.signer));
    let others = runs.starts().count() - usize::from(is_known);
    if let Some(why) = study.lapse(&job.record, &job.upstream, others) {
        refuse!("{why}");
    }
    let Some(key) = job.record.key.clone() else {
        refuse!("expired: its key has been erased; seal the job again")
    };
    let inputs = job.manifest.iter().flat_map(|manifest| &manifest.data);
    let sets = inputs.map(|input| job.parts(study, input)).collect::<Result<_>>()?;
    let signer = run.map(|run| run.signer);
    runs.releases.push(Release { time: now(), nonce: *exchange.nonce, signer, emulated });
    store.save_runs(id, task, &runs)?;
    exchange.change = Some(Change::Counted(*id, task, key.clone()));
    exchange.entry["release"] = (job.record.released as usize + others + 1).into();
    if task.is_none() && study.lapse(&job.record, &job.upstream, others + 1).is_some() {
        job.record.key = None;
        store.save(&job.record)?;
    }
    drop(records);

    let own = SigningKey::from_pkcs8(&store.private_key)?;
    let signature = slurm_job.map(|_| own.sign(Purpose::Grant, &grant::statement(&data, evidence)));
    let Some(run) = run else {
        let key = keys::wrap(&key, &to)?;
        return Ok(match signature {
            Some(signature) => Reply::Granted { key, signature },
            None => Reply::Released(key),
        });
    };
    let keys = keys::wrap(&serde_json::to_string(&Keys { job: key, data: sets })?, &to)?;
    Ok(Reply::Started {
        keys,
        certificate: own.sign(Purpose::Signer, &run.statement(id)),
        signature,
    })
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
    if !runs.has(&run.signer) || !Purpose::Commit.verifies(&run.signer, &statement, signature) {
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
