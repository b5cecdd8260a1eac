//! Answering one request.

use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use teesched_bundle::broker::{
    Deposit, Evidence, Nonce, Reply, Request, deposit_statement, report_data,
};
use teesched_bundle::bytes::Digest;
use teesched_bundle::keys::{self, PublicKey, Purpose, Signature};
use teesched_common::process::warn;

use super::judge::{self, Context};
use super::store::{RECORD_FORMAT, Record, Store};
use crate::now;

pub struct Broker {
    pub store: Store,
    /// Held from reading a job's record to writing it.
    records: Mutex<()>,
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
        Self { store, records: Mutex::default() }
    }

    /// `request` is an error if it could not be read. Nothing is granted unless it is logged.
    pub fn answer(&self, peer: IpAddr, nonce: &Nonce, request: Result<Request, String>) -> Reply {
        let mut entry = json!({"peer": peer});
        let outcome = match request {
            Err(why) => Err(anyhow::Error::msg(Refusal(why))),
            Ok(Request::Introduce { depositor }) => self.introduce(&depositor, &mut entry),
            Ok(Request::Deposit { depositor, deposit, signature }) => {
                self.deposit(depositor, &deposit, &signature, nonce, &mut entry)
            }
            Ok(Request::Release { manifest, recipient, evidence }) => {
                self.release(&manifest, &recipient, &evidence, nonce, &mut entry)
            }
        };
        let unavailable = |error: anyhow::Error| {
            warn(format_args!("{error:#}"));
            Reply::Unavailable("it cannot use its own files; tell its owner".into())
        };
        let reply = outcome.unwrap_or_else(|error| {
            entry["reason"] = format!("{error:#}").into();
            error.downcast().map_or_else(unavailable, |Refusal(why)| Reply::Refused(why))
        });
        entry["event"] = match reply {
            Reply::Welcome { .. } => return reply,
            Reply::Deposited => "deposited",
            Reply::Released(_) => "released",
            Reply::Refused(_) | Reply::Unavailable(_) => "refused",
        }
        .into();
        self.store.log(entry).map_or_else(unavailable, |()| reply)
    }

    fn introduce(&self, depositor: &PublicKey, entry: &mut Value) -> Result<Reply> {
        entry["depositor"] = json!(depositor);
        if !self.store.may_deposit(depositor)? {
            refuse!(
                "you may not deposit; ask its owner to run `teesched broker allow DIR {depositor}`"
            );
        }
        Ok(Reply::Welcome { measurements: self.store.measurements()?.len() })
    }

    fn deposit(
        &self,
        depositor: PublicKey,
        json: &str,
        signature: &Signature,
        nonce: &Nonce,
        entry: &mut Value,
    ) -> Result<Reply> {
        self.introduce(&depositor, entry)?;
        let statement = deposit_statement(&self.store.key, nonce, json);
        if !Purpose::Deposit.verifies(&depositor, &statement, signature) {
            refuse!("the deposit was not signed by its depositor, for this connection");
        }
        let Ok(Deposit { key, policy }) = serde_json::from_str(json) else {
            refuse!("the deposit is malformed; use the same release of teesched as the broker");
        };
        (entry["manifest"], entry["policy"]) = (json!(policy.manifest), json!(policy));
        if let Some(why) = judge::lapse(&policy, 0, now()) {
            refuse!("{why}, and check your clock");
        }
        let _records = self.hold_records();
        if self.store.record(&policy.manifest)?.is_some() {
            refuse!("this job has been deposited before; seal it again");
        }
        self.store.save(&Record {
            format: RECORD_FORMAT,
            depositor,
            policy,
            released: 0,
            key: Some(key),
        })?;
        Ok(Reply::Deposited)
    }

    fn release(
        &self,
        manifest: &Digest,
        recipient: &str,
        evidence: &Evidence,
        nonce: &Nonce,
        entry: &mut Value,
    ) -> Result<Reply> {
        entry["manifest"] = json!(manifest);
        entry["guest"] = match evidence {
            Evidence::Hardware { .. } => "hardware",
            Evidence::Emulated { .. } => "emulated: no protection",
        }
        .into();
        let Ok(to) = keys::recipient(recipient) else {
            refuse!("recipient: it is not an age key");
        };
        let policy = self.live(manifest)?.policy;
        let context = Context {
            endorsements: &self.store.endorsements(),
            listed: &self.store.measurements()?,
            report_data: report_data(nonce, manifest, recipient).0,
            now: now(),
        };
        let faults = judge::faults(&policy, evidence, &context);
        if !faults.is_empty() {
            if let Evidence::Hardware { report, .. } = evidence {
                self.store.keep_refused(manifest, report)?;
            }
            refuse!("{}", faults.join(". "));
        }

        // Another guest may have had the last release meanwhile.
        let _records = self.hold_records();
        let mut record = self.live(manifest)?;
        let Some(key) = record.key.clone() else { refuse!("expired: its key has been erased") };
        let wrapped = keys::wrap(&key, &to)?;
        record.released += 1;
        record.key.take_if(|_| record.released >= policy.releases);
        self.store.save(&record)?;
        entry["release"] = record.released.into();
        Ok(Reply::Released(wrapped))
    }

    /// The record of a job whose key may still be released.
    fn live(&self, manifest: &Digest) -> Result<Record> {
        let Some(record) = self.store.record(manifest)? else {
            refuse!("unknown: no job with this manifest was deposited here");
        };
        if let Some(why) = judge::lapse(&record.policy, record.released, now()) {
            refuse!("{why}");
        }
        Ok(record)
    }

    pub fn erase_expired_keys(&self) {
        for manifest in self.store.jobs() {
            let _records = self.hold_records();
            let erased = self.store.record(&manifest).and_then(|record| match record {
                Some(record) if record.key.is_some() && now() >= record.policy.expires => {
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
