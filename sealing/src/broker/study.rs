//! What a job's data comes from, and whether its keys may still be given out.

use anyhow::Result;
use teesched_bundle::data::Source;
use teesched_bundle::tasks::Task;

use super::records::Record;
use super::rules::Rules;
use super::store::Store;
use super::{Refusal, refuse};
use crate::now;

/// The jobs and data sets that one job's data may come from.
const MAX_UPSTREAM: usize = 100;

#[derive(Clone, Copy)]
pub struct Study<'a> {
    pub store: &'a Store,
    pub rules: &'a Rules,
}

/// Whether some of a job's data is another person's.
pub fn needs_approval(job: &Record, upstream: &[Record]) -> bool {
    upstream.iter().any(|source| source.depositor != job.depositor)
}

impl Study<'_> {
    /// The secret sets and the jobs whose output it reads, and theirs in turn.
    pub fn upstream(&self, job: &Record) -> Result<Vec<Record>> {
        let (mut found, mut ahead) = (Vec::<Record>::new(), Vec::from_iter(job.manifest()?));
        while let Some(manifest) = ahead.pop() {
            for input in manifest.data.iter().filter(|it| !matches!(it.source, Source::Public(_))) {
                if found.iter().any(|known| known.id() == input.id) {
                    continue;
                }
                // Only a subject ties a record to its id.
                let Some(record) = self.store.record(&input.id)?.filter(|it| it.subject.is_some())
                else {
                    refuse!(
                        "unknown: the data set {} was not deposited here; seal all of a study with one --broker",
                        input.name
                    );
                };
                if found.len() == MAX_UPSTREAM {
                    refuse!(
                        "the job's data comes from over {MAX_UPSTREAM} jobs and data sets; join some steps"
                    );
                }
                ahead.extend(record.manifest()?);
                found.push(record);
            }
        }
        Ok(found)
    }

    /// Why nothing of it is given out ever again, be it its own key or what it kept.
    pub fn end(&self, record: &Record) -> Option<String> {
        let since = record.deposited.unwrap_or(self.store.since);
        let why = if record.revoked.is_some() {
            format!("revoked: the broker's owner has revoked {}", record.title())
        } else if now() >= since.saturating_add(self.rules.lifetime) {
            format!(
                "expired: {} is older than the broker's owner allows; seal it again",
                record.title()
            )
        } else if record.is_set() && now() >= record.policy.expires {
            format!("expired: the time of {} is over; its owner must seal it again", record.title())
        } else {
            return None;
        };
        Some(why)
    }

    /// Refuses a job that has ended, or whose data has. Returns what is upstream of it.
    pub fn standing(&self, job: &Record) -> Result<Vec<Record>> {
        let upstream = self.upstream(job)?;
        for record in [job].into_iter().chain(&upstream) {
            if let Some(why) = self.end(record) {
                refuse!("{why}");
            }
            if self.rules.depositor(&record.depositor).is_none() {
                refuse!(
                    "depositor: the user who sealed {} is no longer allowed here; ask the broker's owner",
                    record.title()
                );
            }
        }
        Ok(upstream)
    }

    /// Why a task that has started so often starts no more. The owner may have lowered a limit.
    pub fn lapse(&self, job: &Record, upstream: &[Record], starts: usize) -> Option<String> {
        let count = job.released.saturating_add(starts as u32);
        let is_spent = |record: &&Record| count >= record.policy.releases;
        let why = if is_spent(&job) {
            let count = job.policy.releases;
            format!(
                "spent: it has had its {count} releases; seal the job again, with more --releases"
            )
        } else if count >= self.rules.releases {
            let count = self.rules.releases;
            format!("spent: the broker's owner allows {count} releases; seal the job again")
        } else if let Some(set) = upstream.iter().filter(|it| it.is_set()).find(is_spent) {
            let (set, count) = (set.title(), set.policy.releases);
            format!("spent: {set} allows {count} releases; seal the job again")
        } else if now() >= job.policy.expires {
            "expired: its time is over; seal the job again, with a later --expires".into()
        } else {
            return None;
        };
        Some(why)
    }

    /// The starts that count for the job as a whole. Each task of an array has its own.
    pub fn own_starts(&self, job: &Record) -> Result<usize> {
        const NO_ARRAY: Task = None;
        Ok(self.store.runs(&job.id(), NO_ARRAY)?.starts().count())
    }

    /// Erases those of a record's keys that nothing may have any more. A key past the owner's
    /// limits goes too, so raising one later brings nothing back.
    fn erase(&self, mut record: Record) -> Result<()> {
        // A record that is missing may be restored.
        let upstream = match self.upstream(&record) {
            Err(error) if error.is::<Refusal>() => Vec::new(),
            found => found?,
        };
        let id = record.id();
        let has_ended = [&record].into_iter().chain(&upstream).any(|it| self.end(it).is_some());
        let has_lapsed = self.lapse(&record, &upstream, self.own_starts(&record)?).is_some();
        if record.key.is_some() && (has_ended || has_lapsed) {
            record.key = None;
            self.store.save(&record)?;
        }
        for task in self.store.started_tasks(&id).into_iter().filter(|_| has_ended) {
            let mut runs = self.store.runs(&id, task)?;
            if runs.kept.as_mut().and_then(|part| part.key.take()).is_some() {
                self.store.save_runs(&id, task, &runs)?;
            }
        }
        Ok(())
    }
}

/// Returns the faults that it met, each of which has left some keys as they were.
pub fn erase_ended_keys(store: &Store) -> Vec<anyhow::Error> {
    let unlimited = Rules { lifetime: u64::MAX, releases: u32::MAX, ..Rules::default() };
    let study = Study { store, rules: &store.rules().unwrap_or(unlimited) };
    let erase = |id| {
        let _records = store.hold_records()?;
        store.record(&id)?.map_or(Ok(()), |record| study.erase(record))
    };
    store.ids().filter_map(|id| erase(id).err()).collect()
}
