//! `broker revoke`: ending a data set, a job or a depositor.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::json;
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::keys::PublicKey;
use teesched_common::process::warn;

use super::erase;
use super::records::Record;
use super::store::Store;
use crate::{now, printable};

/// The fewest digits that stand for an id.
const MIN_DIGITS: usize = 8;

#[derive(Clone, Copy)]
enum Target {
    Record(Digest),
    Depositor(PublicKey),
}

struct Match {
    target: Target,
    title: String,
    is_revoked: bool,
}

/// Those that `name` stands for, by their ids. A depositor chooses names, and any id for a job
/// that has no subject. So a whole id goes first, and such a job after any other.
fn matches(store: &Store, records: &[Record], name: &str) -> BTreeMap<String, Match> {
    // A line that means nothing must not keep the owner from revoking.
    let (rules, digits) = (store.rules().unwrap_or_default(), name.to_lowercase());
    let rank = |id: &Bytes<32>, own: &str| {
        let starts_so = digits.len() >= MIN_DIGITS && id.to_string().starts_with(&digits);
        let is_meant = starts_so || (!name.is_empty() && own == name);
        is_meant.then(|| u8::from(id.to_string() != digits))
    };
    let of_record = |it: &Record| {
        let rank = rank(&it.id(), &it.name())? + u8::from(it.subject.is_none());
        let (target, is_revoked) = (Target::Record(it.id()), it.revoked.is_some());
        Some((rank, it.id(), Match { target, title: it.title(), is_revoked }))
    };
    let of_depositor = |key: PublicKey| {
        let rank = rank(&key, rules.name_of(&key).unwrap_or_default())?;
        let (title, is_revoked) =
            (format!("the depositor {}", rules.title_of(&key)), rules.revoked.contains(&key));
        Some((rank, key, Match { target: Target::Depositor(key), title, is_revoked }))
    };
    let listed = rules.depositors.iter().filter_map(|(key, _)| *key);
    let keys = listed.chain(records.iter().map(|record| record.depositor));
    let all: Vec<_> =
        records.iter().filter_map(of_record).chain(keys.filter_map(of_depositor)).collect();
    let best = all.iter().map(|(rank, ..)| *rank).min();
    all.into_iter()
        .filter(|(rank, ..)| Some(*rank) == best)
        .map(|(_, id, one)| (id.to_string(), one))
        .collect()
}

pub fn run(store: &Store, name: &str) -> Result<()> {
    let held = store.hold_records()?;
    let records: Vec<Record> = store.ids().filter_map(|id| store.record(&id).ok()?).collect();
    let mut found = matches(store, &records, name.trim_end_matches('/'));
    if found.values().any(|one| !one.is_revoked) {
        found.retain(|_, one| !one.is_revoked);
        if found.len() > 1 {
            let titles = found
                .iter()
                .map(|(id, one)| format!("{}, whose id is {id}", printable(&one.title)));
            let titles = titles.collect::<Vec<_>>().join(", and ");
            bail!("{name:?} names {titles}; revoke each by its id");
        }
    }
    let Some((id, Match { target, title, .. })) = found.pop_first() else {
        bail!(
            "no data set, job or depositor is called {name:?}; `teesched broker list` shows them"
        );
    };
    if let Target::Depositor(key) = target {
        store.revoke_depositor(&key)?;
    }
    let is_meant = |record: &Record| match target {
        Target::Record(id) => record.id() == id,
        Target::Depositor(key) => record.depositor == key && !record.is_set(),
    };
    let mut ids = Vec::new();
    for mut record in records.into_iter().filter(is_meant) {
        (record.revoked, record.key) = (record.revoked.or(Some(now())), None);
        store.save(&record)?;
        ids.push(record.id());
    }
    drop(held);
    let faults = erase::all_ended_keys(store);
    store.log(json!({"event": "revoked", "what": title, "ids": ids}))?;
    let more = match target {
        Target::Record(_) => "all that was kept from it",
        Target::Depositor(_) => "their jobs and all that those kept",
    };
    println!("revoked {}, with {more}; a task that has its keys runs on", printable(&title));
    if !faults.is_empty() {
        for fault in faults {
            warn(format_args!("{fault:#}"));
        }
        bail!("some keys may not have been erased; mend those files, and revoke {id} again");
    }
    Ok(())
}
