//! What a job's data comes from, and whether its keys may still be given out.

use anyhow::Result;
use teesched_bundle::data::{Input, Part, Source};
use teesched_bundle::tasks::Task;

use super::records::Record;
use super::refuse;
use super::rules::Rules;
use super::store::Store;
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
            for input in manifest.data.iter().filter(|it| !it.is_public()) {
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

    /// By the owner's limit as it is now.
    pub fn is_too_old(&self, record: &Record) -> bool {
        now() >= record.deposited.unwrap_or(self.store.since).saturating_add(self.rules.lifetime)
    }

    /// Why nothing of it is given out, be it its own key or what it kept.
    fn end(&self, record: &Record) -> Option<String> {
        let why = if record.revoked.is_some() {
            format!("revoked: the broker's owner has revoked {}", record.title())
        } else if self.is_too_old(record) {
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

    /// Why none of a job's tasks starts any more.
    pub fn lapse_of_all(&self, job: &Record, upstream: &[Record]) -> Result<Option<String>> {
        let mut fewest = usize::MAX;
        for task in job.manifest()?.map_or(vec![None], |manifest| manifest.each_task()) {
            fewest = fewest.min(self.store.runs(&job.id(), task)?.starts().count());
            if fewest == 0 {
                break;
            }
        }
        Ok(self.lapse(job, upstream, fewest))
    }

    /// The disks of one of a job's sets, if they are all there.
    pub fn parts(&self, upstream: &[Record], input: &Input) -> Result<Vec<Part>> {
        let name = &input.name;
        let parts = match &input.source {
            Source::Public(disk) => return Ok(vec![Part { disk: *disk, key: None }]),
            Source::Secret => {
                let set = upstream.iter().find(|source| source.id() == input.id);
                let part = |set: &Record| {
                    let key = set.key.as_ref().and_then(|key| key.parse().ok());
                    Some(Part { disk: set.set()?.0, key })
                };
                vec![set.and_then(part)]
            }
            Source::Kept { .. } => {
                let kept = |task: Task| Ok(self.store.runs(&input.id, task)?.kept);
                input.tasks().into_iter().map(kept).collect::<Result<_>>()?
            }
        };
        if parts.contains(&None) {
            let lacking = input.tasks().into_iter().zip(&parts).filter(|(_, part)| part.is_none());
            refuse!("{}", input.incomplete(lacking.map(|(task, _)| task)));
        }
        let parts: Vec<Part> = parts.into_iter().flatten().collect();
        if parts.iter().any(|part| part.key.is_none()) {
            refuse!("expired: the key of the data set {name} has been erased; make that set again");
        }
        Ok(parts)
    }
}
