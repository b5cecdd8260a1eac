//! Where a bundle's root and data sets are on the cluster.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use teesched_bundle::bytes::digest;
use teesched_bundle::data::{self, Description, Input, Source};
use teesched_bundle::manifest::{MAX_BYTES, file};
use teesched_bundle::results;
use teesched_common::files;

use super::Bundle;

const SAME_PATH: &str = "put it at the same path from the bundle as when the job was sealed";

impl Bundle {
    pub fn root(&self) -> Result<File> {
        let path = self.manifest.root_path(&self.folder);
        let remedy = if self.manifest.shared_root.is_some() { SAME_PATH } else { "copy it again" };
        File::open(&path).with_context(|| format!("cannot read {}; {remedy}", path.display()))
    }

    /// The disks of one of its data sets, in order.
    pub fn disks(&self, input: &Input) -> Result<Vec<File>> {
        let (folder, name) = (self.folder.join(&input.path), input.name.escape_debug());
        let is_kept = matches!(input.source, Source::Kept { .. });
        let path = folder.join(if is_kept { file::MANIFEST } else { data::file::DESCRIPTION });
        let text = files::read_bytes(&path, MAX_BYTES).ok();
        let text = text.filter(|text| digest(text) == input.id).with_context(|| {
            let place = folder.display();
            format!("the data set {name} is not in {place}, or was changed; {SAME_PATH}")
        })?;
        let open = |path: PathBuf| {
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        if !is_kept {
            let (disk, file) =
                (Description::parse(&text)?.disk, open(folder.join(data::file::DISK))?);
            ensure!(
                disk.is_in(&file, 0) && file.metadata()?.len() == disk.bytes(),
                "the data set in {} was changed, or is not whole; copy it again",
                folder.display()
            );
            return Ok(vec![file]);
        }
        let kept = |task| results::folder(&folder, task).join(results::KEPT);
        let lacking: Vec<_> =
            input.tasks().into_iter().filter(|task| !kept(*task).exists()).collect();
        ensure!(lacking.is_empty(), input.incomplete(lacking.into_iter()));
        input.tasks().into_iter().map(kept).map(open).collect()
    }
}
