//! Erasing the keys that nothing may have any more.

use anyhow::Result;
use teesched_bundle::bytes::Digest;

use super::Refusal;
use super::records::Record;
use super::rules::Rules;
use super::store::Store;
use super::study::Study;
use crate::now;

/// Whether its data is to go. A limit that was lowered later only stops it, since that may be a
/// slip, and a set or an output is dear to make again.
fn is_over(study: Study, record: &Record) -> bool {
    let has_expired = if record.is_set() {
        now() >= record.policy.expires
    } else {
        study.is_too_old(record) && record.until.is_none_or(|until| now() >= until)
    };
    record.revoked.is_some() || has_expired
}

/// The records must be held. It goes on past a damaged file, and returns the first fault.
pub fn keys_of(store: &Store, id: &Digest) -> Result<()> {
    let Some(mut record) = store.record(id)? else { return Ok(()) };
    let unlimited = Rules { lifetime: u64::MAX, releases: u32::MAX, ..Rules::default() };
    let study = Study { store, rules: &store.rules().unwrap_or(unlimited) };
    // A record that is missing or damaged may be restored.
    let (upstream, mut outcome) = match study.upstream(&record) {
        Ok(found) => (found, Ok(())),
        Err(error) if error.is::<Refusal>() => (Vec::new(), Ok(())),
        Err(error) => (Vec::new(), Err(error)),
    };
    let has_ended = [&record].into_iter().chain(&upstream).any(|it| is_over(study, it));
    for task in store.started_tasks(id).into_iter().filter(|_| has_ended) {
        outcome = outcome.and(store.runs(id, task).and_then(|mut runs| {
            let key = runs.kept.as_mut().and_then(|part| part.key.take());
            key.map_or(Ok(()), |_| store.save_runs(id, task, &runs))
        }));
    }
    let has_lapsed = || -> Result<bool> {
        // The guests of an array's last releases may yet call again, so those do not count.
        let starts = store.runs(id, None)?.starts().count();
        let is_spent = study.lapse(&record, &upstream, starts).is_some();
        Ok(!record.is_set() && (is_spent || study.is_too_old(&record)))
    };
    if record.key.is_some() && (has_ended || has_lapsed()?) {
        record.key = None;
        store.save(&record)?;
    }
    outcome.and(store.remove_drafts(Some(id)))
}

/// Returns the faults that it met, each of which has left some keys as they were.
pub fn all_ended_keys(store: &Store) -> Vec<anyhow::Error> {
    let erase = |id: Option<Digest>| {
        let _records = store.hold_records()?;
        id.map_or_else(|| store.remove_drafts(None), |id| keys_of(store, &id))
    };
    store.ids().map(Some).chain([None]).filter_map(|id| erase(id).err()).collect()
}
