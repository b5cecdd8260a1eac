//! One request, and what has come of it so far.

use anyhow::Result;
use serde_json::{Value, json};
use teesched_bundle::broker::Nonce;
use teesched_bundle::bytes::Digest;
use teesched_bundle::keys::PublicKey;
use teesched_bundle::tasks::Task;

use super::erase;
use super::records::Record;
use super::store::Store;
use super::study::Study;

pub struct Exchange<'a> {
    pub nonce: &'a Nonce,
    /// For the log.
    pub entry: Value,
    /// To be undone if the caller is not told of it.
    pub change: Option<Change>,
}

pub enum Change {
    Deposited(Digest),
    /// With the key, which the job's record may no longer hold.
    Counted(Digest, Task, String),
}

impl Exchange<'_> {
    pub fn name_depositor(&mut self, study: Study, key: &PublicKey) {
        (self.entry["depositor"], self.entry["name"]) =
            (json!(key), json!(study.rules.name_of(key)));
    }

    /// Says who runs what on which data.
    pub fn name_job(&mut self, study: Study, job: &Record) -> Result<()> {
        self.name_depositor(study, &job.depositor);
        if let Some(manifest) = job.manifest()? {
            let read = manifest
                .data
                .iter()
                .map(|it| json!({"name": it.name, "id": it.id, "public": it.is_public()}));
            let origins = manifest.origins.iter().map(|it| json!({"name": it.name, "id": it.id}));
            (self.entry["data"], self.entry["origins"]) = (read.collect(), origins.collect());
            self.entry["job"] = job.name().into();
        }
        Ok(())
    }

    pub fn undo(&mut self, store: &Store) -> Result<()> {
        let Some(change) = self.change.take() else { return Ok(()) };
        let _records = store.hold_records()?;
        match change {
            Change::Deposited(id) => store.forget(&id),
            Change::Counted(id, task, key) => {
                let mut runs = store.runs(&id, task)?;
                runs.releases.retain(|release| release.nonce != *self.nonce);
                store.save_runs(&id, task, &runs)?;
                let is_spent = |record: &Record| record.key.is_none() && record.revoked.is_none();
                let Some(mut record) = store.record(&id)?.filter(is_spent) else { return Ok(()) };
                record.key = Some(key);
                // Its data may have been revoked meanwhile.
                store.save(&record).and_then(|()| erase::keys_of(store, &id))
            }
        }
    }
}
