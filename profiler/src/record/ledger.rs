//! Where the parts of a job meet: a file on the node, changed under a lock.
//!
//! Slurm starts tasks from slurmstepd, not from the batch script, so no process sees them all.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use teesched_common::files::{self, Durability};
use teesched_common::order::Origin;
use teesched_common::profile::{Profile, Source};

use super::merge::merge;
use crate::output::if_found;
use crate::run::Measured;
use crate::traffic;

const FORMAT: u32 = 1;
pub const BATCH: &str = "batch";
/// Finished tasks are kept apart while others overlap them, up to this many.
const MAX_FINISHED: usize = 256;
/// A job without a batch script never says that it is over, so its ledger is left behind.
const ABANDONED: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    format: u32,
    /// Whether the job's first task has started.
    pub has_first_task: bool,
    /// As the batch script was told it. A step knows its array only from variables.
    pub origin: Option<Origin>,
    batch: Option<Measured>,
    running: BTreeMap<String, Measured>,
    finished: Vec<Measured>,
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.batch.is_none() && self.running.is_empty() && self.finished.is_empty()
    }

    pub fn has_batch(&self) -> bool {
        self.batch.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    fn is_over(&self) -> bool {
        self.is_idle() && self.batch.as_ref().is_some_and(|batch| batch.profile.exit_code.is_some())
    }

    pub fn enter(&mut self, part: &str, measured: Measured) {
        if part == BATCH {
            self.batch = Some(measured);
        } else if measured.profile.exit_code.is_none() {
            self.running.insert(part.into(), measured);
        } else {
            self.running.remove(part);
            self.finished.push(measured);
            if self.is_idle() || self.finished.len() > MAX_FINISHED {
                self.finished = vec![merge(&self.finished.iter().collect::<Vec<_>>())];
            }
        }
    }

    /// This node's part so far of a job on so many `nodes`, and when it started.
    pub fn whole(&self, nodes: u32) -> (Profile, f64) {
        let parts: Vec<_> =
            self.batch.iter().chain(self.running.values()).chain(&self.finished).collect();
        let Measured { mut profile, timeline, exchanged } = merge(&parts);
        if let Some(batch) = &self.batch {
            profile.exit_code = batch.profile.exit_code;
        }
        if nodes > 1 {
            (profile.nodes, profile.traffic) = (Some(nodes), Some(exchanged.traffic(nodes)));
            profile.credit(&["traffic"], &Source::at_least(traffic::SOURCE));
        }
        (profile, timeline.start())
    }
}

pub struct Store {
    folder: PathBuf,
    file: PathBuf,
}

impl Store {
    /// In /tmp and not `$TMPDIR`, which a script may change between its steps. Any user can take
    /// that name first, and the parts then meet beside the profile.
    pub fn open(job: &str, node: &str, output: &Path) -> Result<Self> {
        let output = std::path::absolute(output)?;
        let name = format!("teesched-record-{}", geteuid());
        let folder = private_folder(Path::new("/tmp").join(&name)).or_else(|why| {
            let beside = output.with_file_name(format!(".{name}-{node}"));
            private_folder(beside).map_err(|_| why)
        })?;
        // Several of Slurm's nodes can be one machine.
        let name = Sha256::new()
            .chain_update(format!("{job} {node} "))
            .chain_update(output.as_os_str().as_bytes());
        Ok(Self { file: folder.join(hex::encode(&name.finalize()[..16])), folder })
    }

    /// Lets `change` act on the ledger while no other part can, waiting at most `patience` for that.
    pub fn update<T>(
        &self,
        patience: Duration,
        change: impl FnOnce(&mut Ledger) -> T,
    ) -> Result<T> {
        let _lock = self.lock(patience)?;
        let stored = if_found(fs::read(&self.file), &self.file)?
            .and_then(|bytes| serde_json::from_slice::<Ledger>(&bytes).ok());
        let mut ledger = stored.filter(|ledger| ledger.format == FORMAT).unwrap_or_else(|| {
            files::remove_older(&self.folder, ABANDONED);
            Ledger::default()
        });
        let result = change(&mut ledger);
        ledger.format = FORMAT;
        if ledger.is_over() {
            let _ = fs::remove_file(&self.file);
        } else {
            files::write_atomic(
                &self.file,
                &serde_json::to_vec(&ledger)?,
                0o600,
                Durability::Cached,
            )?;
        }
        Ok(result)
    }

    fn lock(&self, patience: Duration) -> Result<Flock<File>> {
        let (asked, shown) = (Instant::now(), self.folder.display());
        let mut folder =
            File::open(&self.folder).with_context(|| format!("cannot open {shown}"))?;
        loop {
            match Flock::lock(folder, FlockArg::LockExclusiveNonblock) {
                Ok(lock) => return Ok(lock),
                Err((again, Errno::EAGAIN)) if asked.elapsed() < patience => folder = again,
                Err((_, errno)) => bail!("cannot lock {shown}: {}", errno.desc()),
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn private_folder(folder: PathBuf) -> Result<PathBuf> {
    let shown = folder.display();
    let created = DirBuilder::new().mode(0o700).create(&folder);
    let meta = fs::symlink_metadata(&folder)
        .map_err(|e| created.err().unwrap_or(e))
        .with_context(|| format!("cannot create {shown}"))?;
    ensure!(
        meta.is_dir() && meta.uid() == geteuid().as_raw() && meta.mode().trailing_zeros() >= 6,
        "{shown} is not a private directory of yours; have it removed"
    );
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::tests::holding;

    #[test]
    fn a_thousand_steps_take_bounded_space() {
        let mut ledger = Ledger::default();
        for step in 0..1000 {
            let profile = Profile {
                exit_code: Some(0),
                cpu_s: Some(1.0),
                peak_resident_mib: Some(5.0),
                ..Profile::default()
            };
            let start = f64::from(2 * step);
            ledger.enter(
                &format!("{step}.0"),
                Measured {
                    profile,
                    timeline: holding(5.0, start, start + 1.0),
                    ..Measured::default()
                },
            );
        }
        let (whole, _) = ledger.whole(1);
        assert_eq!((whole.cpu_s, whole.peak_resident_mib), (Some(1000.0), Some(5.0)));
        assert!(serde_json::to_vec(&ledger).unwrap().len() < 16_384);
    }

    #[test]
    fn the_stored_sample_loads() {
        let text = include_str!("../../../tests/profiler/data/ledger-v1.json");
        let ledger: Ledger = serde_json::from_str(text).unwrap();
        assert_eq!((ledger.format, ledger.whole(1).0.exit_code), (FORMAT, Some(0)));
    }
}
