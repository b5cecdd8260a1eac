//! Answering one request.

use std::io;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use teesched_bundle::broker::{
    Deposit, Evidence, Limits, Nonce, Reply, Request, deposit_statement, report_data,
};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_bundle::grant;
use teesched_bundle::keys::{self, PublicKey, Purpose, Recipient, Signature, SigningKey};
use teesched_common::process::warn;
use teesched_verify::Standard;

use super::judge::{self, Context};
use super::lines::BadLine;
use super::rules::Rules;
use super::store::{RECORD_FORMAT, Record, Store};
use crate::now;

/// How far a depositor's clock may be ahead. The limit still holds at each release.
const CLOCK_SLACK: u64 = 3600;

pub struct Broker {
    pub store: Store,
    /// The built-in one, but for its time.
    pub standard: Standard,
    /// Held from reading a job's record to writing it.
    records: Mutex<()>,
}

/// One request, and what has come of it so far.
struct Exchange {
    /// For the log.
    entry: Value,
    /// To be undone if the caller is not told of it.
    change: Option<Change>,
}

enum Change {
    Deposited(Digest),
    /// With the key, which the job's record may no longer hold.
    Counted(Digest, String),
}

/// An error that is the caller's fault, and may be told to them.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

macro_rules! refuse {
    ($($why:tt)*) => { bail!(Refusal(format!($($why)*))) };
}

impl Broker {
    pub fn new(store: Store) -> Self {
        Self { store, standard: Standard::at(0), records: Mutex::default() }
    }

    /// `request` is an error if it could not be read. Nothing is granted unless it is logged, and
    /// `send` must fail only if the caller cannot have the whole reply.
    pub fn answer(
        &self,
        peer: IpAddr,
        nonce: &Nonce,
        request: Result<Request, String>,
        send: impl FnOnce(&Reply) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut exchange = Exchange { entry: json!({"peer": peer}), change: None };
        let outcome = self.decide(nonce, request, &mut exchange);
        let Exchange { mut entry, mut change } = exchange;
        let mut reply = outcome.unwrap_or_else(|error| {
            entry["reason"] = format!("{error:#}").into();
            error.downcast().map_or_else(|e| unavailable(&e), |Refusal(why)| Reply::Refused(why))
        });
        entry["event"] = match reply {
            Reply::Welcome { .. } => return send(&reply),
            Reply::Deposited => "deposited",
            Reply::Released(_) | Reply::Granted { .. } => "released",
            Reply::Refused(_) | Reply::Unavailable(_) => "refused",
        }
        .into();
        let unsent = json!({"event": "unsent", "peer": peer, "manifest": entry["manifest"]});
        if let Err(error) = self.store.log(entry) {
            reply = unavailable(&error);
            if let Some(change) = change.take() {
                self.undo(&change);
            }
        }
        send(&reply).inspect_err(|_| {
            if let Some(change) = &change {
                self.undo(change);
                let _ = self.store.log(unsent);
            }
        })
    }

    fn decide(
        &self,
        nonce: &Nonce,
        request: Result<Request, String>,
        exchange: &mut Exchange,
    ) -> Result<Reply> {
        let (request, rules) = (request.map_err(Refusal)?, &self.store.rules()?);
        match request {
            Request::Introduce { depositor } => {
                admit(rules, &depositor, &mut exchange.entry)?;
                let (measurements, limits) = (rules.measurements.len(), Some(rules.limits()));
                Ok(Reply::Welcome { measurements, limits })
            }
            Request::Deposit { depositor, deposit, signature } => {
                self.deposit(rules, depositor, &deposit, &signature, nonce, exchange)
            }
            Request::Release { manifest, recipient, evidence, job } => {
                exchange.entry["manifest"] = json!(manifest);
                let Ok(to) = keys::recipient(&recipient) else {
                    refuse!("recipient: it is not an age key");
                };
                let data = report_data(nonce, &manifest, job.as_ref(), &recipient);
                self.judge(rules, &manifest, &evidence, &data, &mut exchange.entry)?;
                let signer = SigningKey::from_pkcs8(&self.store.private_key)?;
                let key = self.spend(rules, &manifest, &to, exchange)?;
                if job.is_none() {
                    return Ok(Reply::Released(key));
                }
                let signature = signer.sign(Purpose::Grant, &grant::statement(&data, &evidence));
                Ok(Reply::Granted { key, signature })
            }
        }
    }

    fn deposit(
        &self,
        rules: &Rules,
        depositor: PublicKey,
        json: &str,
        signature: &Signature,
        nonce: &Nonce,
        exchange: &mut Exchange,
    ) -> Result<Reply> {
        let entry = &mut exchange.entry;
        admit(rules, &depositor, entry)?;
        let statement = deposit_statement(&self.store.key, nonce, json);
        if !Purpose::Deposit.verifies(&depositor, &statement, signature) {
            refuse!("the deposit was not signed by its depositor, for this connection");
        }
        let Ok(Deposit { key, policy }) = serde_json::from_str(json) else {
            refuse!("the deposit is malformed; use the same release of teesched as the broker");
        };
        (entry["manifest"], entry["policy"]) = (json!(policy.manifest), json!(policy));
        let lifetime = policy.expires.saturating_sub(now() + CLOCK_SLACK);
        let asked = Limits { emulated: policy.allow_emulated, lifetime, releases: policy.releases };
        if let Some(why) = rules.limits().excess(&asked) {
            refuse!("{why}");
        }
        if !policy.allow_emulated && !judge::shares_measurement(&policy, rules) {
            refuse!(
                "none of the job's measurements is among its `measurements`; seal with an image \
                 that its owner has listed, or ask them to list the job's, which are in its log"
            );
        }
        let (manifest, deposited, key) = (policy.manifest, Some(now()), Some(key));
        let record =
            Record { format: RECORD_FORMAT, depositor, policy, deposited, released: 0, key };
        if let Some(why) = self.lapse(&record, rules) {
            refuse!("{why}, and check your clock");
        }
        let _records = self.hold_records();
        if self.store.record(&manifest)?.is_some() {
            refuse!("this job has been deposited before; seal it again");
        }
        self.store.save(&record)?;
        exchange.change = Some(Change::Deposited(manifest));
        Ok(Reply::Deposited)
    }

    /// Refuses a guest that may not have the job's key.
    fn judge(
        &self,
        rules: &Rules,
        manifest: &Digest,
        evidence: &Evidence,
        report_data: &Bytes<64>,
        entry: &mut Value,
    ) -> Result<()> {
        entry["guest"] = match evidence {
            Evidence::Hardware { .. } => "hardware",
            Evidence::Emulated { .. } => "emulated: no protection",
        }
        .into();
        let record = self.live(manifest, rules, entry)?;
        let context = Context {
            endorsements: &self.store.endorsements()?,
            rules,
            standard: Standard { now: now(), ..self.standard.clone() },
            report_data: report_data.0,
            is_earlier: record.deposited.is_none(),
        };
        let verdict = judge::verdict(&record.policy, evidence, &context);
        if let Evidence::Hardware { report, .. } = evidence {
            for (key, value) in json!(verdict).as_object().into_iter().flatten() {
                entry[key] = value.clone();
            }
            if verdict.faults.is_empty() {
                entry["report"] = hex::encode(report).into();
            } else {
                self.store.keep_refused(manifest, report)?;
            }
        }
        if !verdict.faults.is_empty() {
            refuse!("{}", verdict.faults.join(". "));
        }
        Ok(())
    }

    /// Counts a release, and returns the job's key, encrypted.
    fn spend(
        &self,
        rules: &Rules,
        manifest: &Digest,
        to: &Recipient,
        exchange: &mut Exchange,
    ) -> Result<Vec<u8>> {
        // Another guest may have had the last release meanwhile.
        let _records = self.hold_records();
        let mut record = self.live(manifest, rules, &mut exchange.entry)?;
        let Some(key) = record.key.clone() else {
            refuse!("expired: its key has been erased; seal the job again")
        };
        let wrapped = keys::wrap(&key, to)?;
        record.released += 1;
        record.key.take_if(|_| record.released >= record.policy.releases);
        self.store.save(&record)?;
        exchange.entry["release"] = record.released.into();
        exchange.change = Some(Change::Counted(*manifest, key));
        Ok(wrapped)
    }

    fn undo(&self, change: &Change) {
        let _records = self.hold_records();
        let undone = match change {
            Change::Deposited(manifest) => self.store.forget(manifest),
            Change::Counted(manifest, key) => self.store.record(manifest).and_then(|record| {
                let Some(record) = record else { return Ok(()) };
                let (released, key) = (record.released.saturating_sub(1), Some(key.clone()));
                self.store.save(&Record { released, key, ..record })
            }),
        };
        if let Err(error) = undone {
            warn(format_args!("{error:#}"));
        }
    }

    /// The record of a job whose key may still be released.
    fn live(&self, manifest: &Digest, rules: &Rules, entry: &mut Value) -> Result<Record> {
        let Some(record) = self.store.record(manifest)? else {
            refuse!("unknown: no job with this manifest was deposited here");
        };
        if !name_depositor(rules, &record.depositor, entry) {
            refuse!("depositor: the job's user is no longer allowed here; ask the broker's owner");
        }
        if let Some(why) = self.lapse(&record, rules) {
            refuse!("{why}");
        }
        Ok(record)
    }

    /// Why the job's key is given to nobody any more. The owner may have lowered a limit.
    fn lapse(&self, record: &Record, rules: &Rules) -> Option<String> {
        let Record { policy, released, deposited, .. } = record;
        let latest = deposited.unwrap_or(self.store.since).saturating_add(rules.lifetime);
        let why = if *released >= policy.releases {
            let count = policy.releases;
            format!(
                "spent: it has had its {count} releases; seal the job again, with more --releases"
            )
        } else if *released >= rules.releases {
            format!(
                "spent: the broker's owner allows {} releases; seal the job again",
                rules.releases
            )
        } else if now() >= policy.expires {
            "expired: its time is over; seal the job again, with a later --expires".into()
        } else if now() >= latest {
            "expired: the broker's owner allows no job so old; seal the job again".into()
        } else {
            return None;
        };
        Some(why)
    }

    /// A key past the owner's limits goes too, so raising one later brings no job back.
    pub fn erase_expired_keys(&self) {
        let rules = self.store.rules().ok();
        let is_over = |record: &Record| match &rules {
            Some(rules) => self.lapse(record, rules).is_some(),
            None => now() >= record.policy.expires,
        };
        for manifest in self.store.jobs() {
            let _records = self.hold_records();
            let erased = self.store.record(&manifest).and_then(|record| match record {
                Some(record) if record.key.is_some() && is_over(&record) => {
                    self.store.save(&Record { key: None, ..record })
                }
                _ => Ok(()),
            });
            if let Err(error) = erased {
                warn(format_args!("{error:#}"));
            }
        }
    }

    fn hold_records(&self) -> MutexGuard<'_, ()> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns whether the key may deposit.
fn name_depositor(rules: &Rules, key: &PublicKey, entry: &mut Value) -> bool {
    let name = rules.depositor(key);
    (entry["depositor"], entry["name"]) = (json!(key), json!(name));
    name.is_some()
}

fn admit(rules: &Rules, key: &PublicKey, entry: &mut Value) -> Result<()> {
    if !name_depositor(rules, key, entry) {
        refuse!("you may not deposit; ask its owner to run `teesched broker allow DIR {key}`");
    }
    Ok(())
}

/// Only the owner is told all of a fault in the broker's own files.
fn unavailable(error: &anyhow::Error) -> Reply {
    warn(format_args!("{error:#}"));
    let fault = error.downcast_ref().map_or("it cannot use its own files".into(), BadLine::place);
    Reply::Unavailable(format!("{fault}; tell its owner"))
}
