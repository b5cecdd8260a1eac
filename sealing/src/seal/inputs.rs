//! The files that go into the payload.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::archive::{self, Item};
use teesched_bundle::job::{INPUT, SCRIPT};

/// Keeps the list, which is held in memory, under 100 MiB.
const MAX_FILES: usize = 200_000;

/// The script, then each input under its base name. Links are followed, since what they point to is
/// not in the guest. None may lead to the file of the user's `keys`.
pub fn list(script: &Path, inputs: &[PathBuf], keys: &Metadata) -> Result<Vec<Item>> {
    let item = |name: &str, source: &Path| -> Result<Item> {
        Ok(Item { name: name.into(), source: source.into(), metadata: source.metadata()? })
    };
    let mut items = vec![item(SCRIPT, script)?, item(INPUT, Path::new("/"))?];
    let mut names = BTreeMap::new();
    for input in inputs {
        let unusable = || format!("cannot use --input {}", input.display());
        let real = input.canonicalize().with_context(unusable)?;
        let name = input.file_name().or(real.file_name()).with_context(unusable)?;
        if let Some(other) = names.insert(name.to_owned(), input) {
            bail!(
                "--input {} and {} have the same base name; rename one, or give their directory",
                other.display(),
                input.display()
            );
        }
        for found in archive::list(&Path::new(INPUT).join(name), &real, true) {
            let found = found.map_err(|error| anyhow::anyhow!("{error}")).with_context(unusable)?;
            let shown = found.source.display();
            ensure!(
                !found.is_special(),
                "{shown} is a pipe, a socket or a device; give files and directories"
            );
            ensure!(
                (found.metadata.dev(), found.metadata.ino()) != (keys.dev(), keys.ino()),
                "{shown} holds the keys to all of your results; leave it out of the inputs"
            );
            ensure!(
                items.len() < MAX_FILES,
                "the inputs have over {MAX_FILES} files; pack them with tar"
            );
            items.push(found);
        }
    }
    Ok(items)
}

/// The room that they take in the guest, where each file has whole pages and an inode.
pub fn stored_mib(items: &[Item]) -> u64 {
    let bytes = items.iter().map(|item| item.metadata.len().next_multiple_of(4096) + 1024);
    bytes.sum::<u64>().div_ceil(1 << 20)
}
