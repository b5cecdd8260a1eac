//! Taking the key of a job or a data set. A depositor may have written any of it by hand.

use anyhow::Result;
use serde_json::json;
use teesched_bundle::broker::{Deposit, Limits, Reply, Subject, deposit_statement};
use teesched_bundle::bytes::digest;
use teesched_bundle::data::{self, Input, Source};
use teesched_bundle::disk::Key;
use teesched_bundle::keys::{self, PublicKey, Purpose, Signature};
use teesched_bundle::manifest::{MAX_BYTES, Manifest};

use super::exchange::{Change, Exchange};
use super::records::Record;
use super::study::Study;
use super::{judge, refuse};
use crate::now;

/// How far a depositor's clock may be ahead. The limit still holds at each release.
const CLOCK_SLACK: u64 = 3600;
const MALFORMED: &str = "the deposit is malformed; use the same release of teesched as the broker";

pub fn admit(study: Study, key: &PublicKey, exchange: &mut Exchange) -> Result<()> {
    exchange.name_depositor(study, key);
    if study.rules.depositor(key).is_none() {
        refuse!("you may not deposit; ask its owner to run `teesched broker allow DIR {key}`");
    }
    Ok(())
}

pub fn take(
    study: Study,
    depositor: PublicKey,
    json: &str,
    signature: &Signature,
    exchange: &mut Exchange,
) -> Result<Reply> {
    let Study { store, rules } = study;
    admit(study, &depositor, exchange)?;
    let statement = deposit_statement(&store.key, exchange.nonce, json);
    if !Purpose::Deposit.verifies(&depositor, &statement, signature) {
        refuse!("the deposit was not signed by its depositor, for this connection");
    }
    let Ok(deposit) = serde_json::from_str::<Deposit>(json) else { refuse!("{MALFORMED}") };
    // They go into the log.
    if !deposit.policy.measurements.concat().bytes().all(|byte| byte.is_ascii_graphic()) {
        refuse!("{MALFORMED}");
    }
    let mut record = Record::new(depositor, deposit);
    record.until = Some(now().saturating_add(rules.lifetime));
    let (id, policy) = (record.id(), &record.policy);
    (exchange.entry["manifest"], exchange.entry["policy"]) = (json!(id), json!(policy));
    if !is_true(&record, &store.key) {
        refuse!("{MALFORMED}");
    }
    if record.is_set() {
        exchange.entry["data_set"] = record.name().into();
    }
    exchange.name_job(study, &record)?;
    let lifetime = policy.expires.saturating_sub(now() + CLOCK_SLACK);
    let asked = Limits { emulated: policy.allow_emulated, lifetime, releases: policy.releases };
    if let Some(why) = rules.limits().excess(&asked) {
        refuse!("{why}");
    }
    if !policy.allow_emulated && !judge::shares_measurement(policy, rules) {
        refuse!(
            "none of the job's measurements is among its `measurements`; seal with an image \
             that its owner has listed, or ask them to list the job's, which are in its log"
        );
    }
    if let Some(why) = study.lapse(&record, &[], 0) {
        refuse!("{why}, and check your clock");
    }
    let _records = store.hold_records()?;
    if store.record(&id)?.is_some() || !store.started_tasks(&id).is_empty() {
        refuse!("it has been deposited before; seal it again");
    }
    if let Some(manifest) = record.manifest()? {
        let upstream = study.standing(&record)?;
        check_data(&manifest, &upstream)?;
        check_owners(&manifest, &depositor, &upstream)?;
    }
    store.save(&record)?;
    exchange.change = Some(Change::Deposited(id));
    Ok(Reply::Deposited)
}

/// Whether its subject says what the deposit does. Others will believe that text.
fn is_true(record: &Record, broker: &PublicKey) -> bool {
    let facts = (*broker, Some(record.depositor), record.policy.allow_emulated);
    let has_digest =
        |text: &str| text.len() as u64 <= MAX_BYTES && digest(text.as_bytes()) == record.id();
    let is_sound = match &record.subject {
        None => return true,
        Some(Subject::Job { manifest, .. }) => {
            let is_own = |it: Manifest| {
                (it.broker.key, it.depositor, it.allow_emulated) == facts
                    && it.has_runs()
                    && it.recipients().is_ok()
            };
            has_digest(manifest) && record.manifest().ok().flatten().is_some_and(is_own)
        }
        Some(Subject::Data { description, .. }) => {
            has_digest(description)
                && record.key.as_ref().is_some_and(|key| key.parse::<Key>().is_ok())
                && record.set().is_some_and(|(_, it)| {
                    (it.broker.key, Some(it.owner), it.allow_emulated) == facts
                        && keys::recipient(&it.recipient).is_ok()
                })
        }
    };
    is_sound && data::check_name(&record.name()).is_ok()
}

/// Refuses a job that says something else of its data than the broker knows.
fn check_data(manifest: &Manifest, upstream: &[Record]) -> Result<()> {
    for Input { name, id, source, .. } in &manifest.data {
        let record = upstream.iter().find(|record| record.id() == *id);
        let keeper = record.map(Record::manifest).transpose()?.flatten().filter(|job| job.keep);
        let is_right = match source {
            Source::Public(_) => true,
            Source::Secret => record.is_some_and(Record::is_set),
            Source::Kept { tasks } => keeper.is_some_and(|job| job.tasks == *tasks),
        };
        if !is_right {
            refuse!("the data set {name} is not what the job takes it for; copy it again");
        }
    }
    for source in upstream {
        let (title, is_trial) = (source.title(), source.policy.allow_emulated);
        if manifest.allow_emulated && !is_trial {
            refuse!(
                "emulated: {title} was not sealed with --allow-emulated; leave that option out"
            );
        }
        if is_trial && !manifest.allow_emulated && !source.is_set() {
            refuse!(
                "emulated: anyone could have written what {title} keeps; seal it again without --allow-emulated"
            );
        }
    }
    let origins = upstream.iter().filter_map(|record| Some(record.set()?.1.origin(record.id())));
    if data::in_order(origins.collect()) != manifest.origins {
        refuse!(
            "recipient: the job does not name the owners of its data as they are; seal it again"
        );
    }
    Ok(())
}

/// Only a data set has an owner, who opens the results and whose rules hold. So what another
/// person's job kept must come from one.
fn check_owners(manifest: &Manifest, depositor: &PublicKey, upstream: &[Record]) -> Result<()> {
    for source in upstream.iter().filter(|source| source.depositor != *depositor) {
        if source.manifest()?.is_some_and(|job| job.origins.is_empty()) {
            refuse!(
                "{} keeps another person's own files; ask them to seal those with `teesched data seal`",
                source.title()
            );
        }
        // Its guest would take the data for the user's own.
        if source.set().is_some_and(|(_, set)| set.recipient == manifest.result_recipient) {
            refuse!("recipient: the job names another person's key as its user's; seal it again");
        }
    }
    Ok(())
}
