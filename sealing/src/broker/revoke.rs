//! `broker revoke`: ending a data set, a job or a depositor.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::json;
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::keys::PublicKey;
use teesched_common::process::warn;

use super::records::Record;
use super::store::Store;
use super::study::erase_ended_keys;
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
    is_revoked: bool,
}

/// Those that a name or the start of an id stands for, by their titles. An id goes before a name,
/// which anyone may choose.
fn matches(store: &Store, records: &[Record], name: &str) -> BTreeMap<String, Match> {
    // A line that means nothing must not keep the owner from revoking.
    let rules = store.rules().unwrap_or_default();
    let listed = rules.depositors.iter().filter_map(|(key, _)| *key);
    let keys: Vec<_> = listed.chain(records.iter().map(|record| record.depositor)).collect();
    let found = |is_meant: &dyn Fn(&Bytes<32>, &str) -> bool| -> BTreeMap<_, _> {
        let records = records.iter().filter(|it| is_meant(&it.id(), &it.name())).map(|it| {
            (
                it.title(),
                Match { target: Target::Record(it.id()), is_revoked: it.revoked.is_some() },
            )
        });
        let depositors =
            keys.iter().filter(|key| is_meant(key, rules.name_of(key).unwrap_or_default()));
        let depositors = depositors.map(|key| {
            let (target, is_revoked) = (Target::Depositor(*key), rules.revoked.contains(key));
            (format!("the depositor {}", rules.title_of(key)), Match { target, is_revoked })
        });
        records.chain(depositors).collect()
    };
    let digits = name.to_lowercase();
    let by_id = found(&|id, _| digits.len() >= MIN_DIGITS && id.to_string().starts_with(&digits));
    if by_id.is_empty() { found(&|_, own| !name.is_empty() && own == name) } else { by_id }
}

pub fn run(store: &Store, name: &str) -> Result<()> {
    let held = store.hold_records()?;
    let records: Vec<Record> = store.ids().filter_map(|id| store.record(&id).ok()?).collect();
    let mut found = matches(store, &records, name.trim_end_matches('/'));
    if found.values().any(|one| !one.is_revoked) {
        found.retain(|_, one| !one.is_revoked);
        if found.len() > 1 {
            let titles = found.into_keys().collect::<Vec<_>>().join(", and ");
            bail!("{name:?} names {}; revoke each by its id", printable(&titles));
        }
    }
    let Some((title, Match { target, .. })) = found.pop_first() else {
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
    let faults = erase_ended_keys(store);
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
        bail!("some keys may not have been erased; mend those files, and revoke it again");
    }
    Ok(())
}
