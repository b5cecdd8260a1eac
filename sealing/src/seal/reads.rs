//! The data sets that a job reads. Only their descriptions are needed, and not their disks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::data::{self, Description, Input, Kind, Origin, Source};
use teesched_bundle::keys::PublicKey;
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_common::files;

use crate::places;

#[derive(Default)]
pub struct Reads {
    pub inputs: Vec<Input>,
    pub origins: Vec<Origin>,
    /// Who sealed those that are not public.
    pub depositors: Vec<PublicKey>,
}

/// `None` if the directory is no data set.
pub fn description(folder: &Path) -> Result<Option<(Digest, Description)>> {
    let path = folder.join(data::file::DESCRIPTION);
    if !path.exists() {
        return Ok(None);
    }
    let text = files::read_bytes(&path, MAX_BYTES)?;
    let found = Description::parse(&text).with_context(|| path.display().to_string())?;
    Ok(Some((digest(&text), found)))
}

impl Reads {
    pub fn of(folders: &[PathBuf], bundle: &Path) -> Result<Self> {
        let mut reads = Self::default();
        for folder in folders {
            let found = reads.find(folder);
            let (id, source) = found.with_context(|| format!("--data {}", folder.display()))?;
            let (name, path) = (places::name(folder)?, places::way(bundle, folder)?);
            reads.inputs.push(Input { name, path, id, source });
        }
        data::check_inputs(&reads.inputs)?;
        Ok(Self { origins: data::in_order(reads.origins), ..reads })
    }

    fn find(&mut self, folder: &Path) -> Result<(Digest, Source)> {
        match description(folder)? {
            Some((id, Description { kind: Kind::Secret(secret), .. })) => {
                self.origins.push(secret.origin(id));
                self.depositors.push(secret.owner);
                return Ok((id, Source::Secret));
            }
            Some((id, Description { kind: Kind::Public, disk, .. })) => {
                return Ok((id, Source::Public(disk)));
            }
            Some(_) => bail!("it is a root; give it to --root"),
            None => {}
        }
        let path = folder.join(file::MANIFEST);
        ensure!(
            path.exists(),
            "it is no data set and no bundle; make one with `teesched data seal`, or give plain \
             files to --input"
        );
        let text = files::read_bytes(&path, MAX_BYTES)?;
        let (id, job) = (digest(&text), Manifest::parse(&text)?);
        ensure!(job.keep, "that job keeps nothing; seal it again with --keep");
        self.origins.extend(job.origins);
        self.depositors.extend(job.depositor);
        Ok((id, Source::Kept { tasks: job.tasks }))
    }
}
