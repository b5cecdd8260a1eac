//! The results of one task, and the best of them that is genuine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use teesched_bundle::archive::Fault;
use teesched_bundle::envelope::{self, Fingerprint};
use teesched_bundle::job::{SignedResult, Status};
use teesched_bundle::manifest::MAX_BYTES;
use teesched_bundle::results::{self, Slot};
use teesched_bundle::tasks::Task;
use teesched_common::files;

use super::trust::Trusted;
use crate::printable;

pub struct Results<'a> {
    job: &'a Trusted<'a>,
    task: Task,
    folder: PathBuf,
}

/// A result that has been decrypted.
pub struct Opened {
    pub status: Status,
    /// What the user should know of the task's other results.
    pub warnings: Vec<String>,
}

fn altered(slot: Slot) -> anyhow::Error {
    anyhow!("{} was changed; copy it from the cluster again", slot.result(Path::new("")).display())
}

impl<'a> Results<'a> {
    pub fn of(job: &'a Trusted, task: Task) -> Self {
        Self { job, task, folder: results::folder(job.bundle, task) }
    }

    pub fn exist(&self) -> bool {
        !Slot::all(&self.folder).is_empty()
    }

    /// Decrypts the named result, or else the best, into an empty directory. The inner error says
    /// why there is none to trust, and `target` is then still empty.
    pub fn unpack(&self, named: Option<Slot>, target: &Path) -> Result<Result<Opened>> {
        let mut slots = named.map_or_else(|| Slot::all(&self.folder), |slot| vec![slot]);
        slots.extend(slots.is_empty().then_some(Slot::Main));
        let mut damaged = Vec::new();
        for slot in self.ranked(&slots, &mut damaged) {
            let (file, fingerprint) = self.open(slot)?;
            match envelope::open(file, &fingerprint, &self.job.keyring.results, target) {
                Ok(status) => {
                    return Ok(Ok(Opened {
                        status,
                        warnings: self.warnings(slot, slots, &damaged),
                    }));
                }
                // Any recipient can write a file that starts like the genuine one.
                Err(fault @ Fault::Unwritable(..))
                    if envelope::is_whole(self.open(slot)?.0, &fingerprint) =>
                {
                    bail!("{}; make room, or give -o elsewhere", printable(&fault.to_string()));
                }
                Err(_) => damaged.push((slot, altered(slot))),
            }
            for entry in fs::read_dir(target)? {
                let path = entry?.path();
                fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
            }
        }
        Ok(Err(damaged.pop().context("there is no result")?.1))
    }

    fn warnings(
        &self,
        opened: Slot,
        mut slots: Vec<Slot>,
        damaged: &[(Slot, anyhow::Error)],
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        for (skipped, fault) in damaged {
            let path = skipped.result(&self.folder);
            warnings.push(format!("skipped a damaged result, {}: {fault:#}", path.display()));
            slots.retain(|slot| slot != skipped);
        }
        warnings.extend(slots.last().filter(|last| **last != opened && !self.job.manifest.keep).map(|last| {
            format!(
                "this is the result of an earlier run, since the last did not end as well; to see \
                 that one, unseal {}",
                last.result(&self.folder).display()
            )
        }));
        warnings
    }

    /// Best first: runs that succeeded with no signal, then with one or that were skipped, then the
    /// rest. Of equals, the last run is first. Those that do not open go to `damaged`.
    fn ranked(&self, slots: &[Slot], damaged: &mut Vec<(Slot, anyhow::Error)>) -> Vec<Slot> {
        let mut ranked = Vec::new();
        for &slot in slots {
            let status = self.open(slot).and_then(|(file, fingerprint)| {
                envelope::note::<Status>(file, &fingerprint, &self.job.keyring.results)
                    .map_err(|_| altered(slot))
            });
            let is_calm = |status: &Status| status.signal.is_none() && !status.skipped;
            match status.map(|status| (status.final_code() == 0, is_calm(&status))) {
                Ok((is_good, is_calm)) => ranked.push((is_good, is_good && is_calm, slot)),
                Err(fault) => damaged.push((slot, fault)),
            }
        }
        ranked.sort_unstable();
        ranked.into_iter().rev().map(|(.., slot)| slot).collect()
    }

    fn open(&self, slot: Slot) -> Result<(File, Fingerprint)> {
        let (path, signature) = (slot.result(&self.folder), slot.signature(&self.folder));
        ensure!(
            path.is_file() && signature.exists(),
            "{} or {} is missing; read the job's Slurm output, or copy both from the cluster",
            slot.result(Path::new("")).display(),
            slot.signature(Path::new("")).display()
        );
        let signature = files::read_bytes(&signature, MAX_BYTES)?;
        let fingerprint =
            SignedResult::check(&signature, &self.job.manifest, &self.job.id, self.task)?;
        let result =
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(result.metadata()?.len() == fingerprint.bytes, altered(slot));
        Ok((result, fingerprint))
    }
}
