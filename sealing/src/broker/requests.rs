//! Answering one request, and logging it.

use std::io;
use std::net::IpAddr;

use anyhow::Result;
use serde_json::json;
use teesched_bundle::broker::{Nonce, Reply, Request};
use teesched_common::process::warn;
use teesched_verify::Standard;

use super::exchange::Exchange;
use super::lines::BadLine;
use super::release::{self, Asker};
use super::store::Store;
use super::study::Study;
use super::{Refusal, deposit};

pub struct Broker {
    pub store: Store,
    /// The built-in one, but for its time.
    pub standard: Standard,
}

impl Broker {
    pub fn new(store: Store) -> Self {
        Self { store, standard: Standard::at(0) }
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
        let mut exchange = Exchange { nonce, entry: json!({"peer": peer}), change: None };
        let outcome = self.decide(request, &mut exchange);
        let mut entry = exchange.entry.take();
        let mut reply = outcome.unwrap_or_else(|error| {
            entry["reason"] = format!("{error:#}").into();
            error.downcast().map_or_else(|e| unavailable(&e), |Refusal(why)| Reply::Refused(why))
        });
        entry["event"] = match reply {
            Reply::Welcome { .. } => return send(&reply),
            Reply::Deposited => "deposited",
            Reply::Started { .. } if exchange.change.is_none() => "skipped",
            Reply::Released(_) | Reply::Started { .. } => "released",
            Reply::Kept(_) => "committed",
            Reply::Refused(_) | Reply::Unavailable(_) => "refused",
        }
        .into();
        let (manifest, task) = (&entry["manifest"], &entry["task"]);
        let unsent = json!({"event": "unsent", "peer": peer, "manifest": manifest, "task": task});
        let undo = |exchange: &mut Exchange| {
            exchange.undo(&self.store).unwrap_or_else(|error| warn(format_args!("{error:#}")));
        };
        if let Err(error) = self.store.log(entry) {
            reply = unavailable(&error);
            undo(&mut exchange);
        }
        send(&reply).inspect_err(|_| {
            if exchange.change.is_some() {
                undo(&mut exchange);
                let _ = self.store.log(unsent);
            }
        })
    }

    fn decide(&self, request: Result<Request, String>, exchange: &mut Exchange) -> Result<Reply> {
        let (request, rules) = (request.map_err(Refusal)?, &self.store.rules()?);
        let study = Study { store: &self.store, rules };
        match request {
            Request::Introduce { depositor } => {
                deposit::admit(study, &depositor, exchange)?;
                let (measurements, limits) = (rules.measurements.len(), Some(rules.limits()));
                Ok(Reply::Welcome { measurements, limits })
            }
            Request::Deposit { depositor, deposit, signature } => {
                deposit::take(study, depositor, &deposit, &signature, exchange)
            }
            Request::Release { manifest, recipient, evidence, job, run } => {
                let asker = Asker { id: manifest, recipient, evidence, job, run };
                release::give(study, &self.standard, &asker, exchange)
            }
            Request::Commit { manifest, run, part, signature } => {
                release::commit(study, manifest, run, part, &signature, exchange)
            }
        }
    }
}

/// Only the owner is told all of a fault in the broker's own files.
fn unavailable(error: &anyhow::Error) -> Reply {
    warn(format_args!("{error:#}"));
    let fault = error.downcast_ref().map_or("it cannot use its own files".into(), BadLine::place);
    Reply::Unavailable(format!("{fault}; tell its owner"))
}
