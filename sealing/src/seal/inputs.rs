//! The files that go into a payload or a data set. Links are followed, since what they point to is
//! not in the guest.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use teesched_bundle::archive::{self, Item};
use teesched_bundle::job::{INPUT, SCRIPT};

use crate::keyring::Keyring;

/// Keeps the list, which is held in memory, under 100 MiB.
const MAX_FILES: usize = 200_000;

fn item(name: &str, source: &Path) -> Result<Item> {
    Ok(Item { name: name.into(), source: source.into(), metadata: source.metadata()? })
}

/// A directory that stands for none of this machine's.
fn folder(name: &str) -> Result<Item> {
    item(name, Path::new("/"))
}

/// Adds `source` and all that is below it. None of that may be the file of the user's keys.
fn add(items: &mut Vec<Item>, name: &Path, source: &Path, keyring: Option<&Keyring>) -> Result<()> {
    let keys = keyring.map(|keyring| keyring.file().metadata()).transpose()?;
    for found in archive::list(name, &source.canonicalize()?, true) {
        let found = found.map_err(|error| anyhow!("{error}"))?;
        let (shown, it) = (found.source.display(), &found.metadata);
        ensure!(
            !found.is_special(),
            "{shown} is a pipe, a socket or a device; give files and directories"
        );
        ensure!(
            keys.as_ref().is_none_or(|keys| (it.dev(), it.ino()) != (keys.dev(), keys.ino())),
            "{shown} holds the keys to all of your results; leave it out"
        );
        ensure!(items.len() < MAX_FILES, "there are over {MAX_FILES} files; pack them with tar");
        items.push(found);
    }
    Ok(())
}

fn base_name(path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize()?;
    Ok(path.file_name().or(real.file_name()).context("it has no name")?.into())
}

/// The script, then each input under its base name.
pub fn list(script: &Path, inputs: &[PathBuf], keyring: &Keyring) -> Result<Vec<Item>> {
    let mut items = vec![item(SCRIPT, script)?, folder(INPUT)?];
    let mut names = BTreeMap::new();
    for input in inputs {
        let unusable = || format!("cannot use --input {}", input.display());
        let name = base_name(input).with_context(unusable)?;
        if let Some(other) = names.insert(name.clone(), input) {
            bail!(
                "--input {} and {} have the same base name; rename one, or give their directory",
                other.display(),
                input.display()
            );
        }
        add(&mut items, &Path::new(INPUT).join(name), input, Some(keyring))
            .with_context(unusable)?;
    }
    Ok(items)
}

/// What is in a directory, or one file.
pub fn list_set(source: &Path, keyring: Option<&Keyring>) -> Result<Vec<Item>> {
    let list = || {
        if !source.is_dir() {
            return list_under_top([(base_name(source)?, source.into())].into_iter(), keyring);
        }
        let mut items = Vec::new();
        add(&mut items, Path::new(""), source, keyring)?;
        ensure!(items.len() > 1, "it is empty; check the path, and that its disk is mounted");
        Ok(items)
    };
    list().with_context(|| format!("cannot seal {}", source.display()))
}

/// A set of these names and their sources.
pub fn list_under_top(
    mut parts: impl Iterator<Item = (PathBuf, PathBuf)>,
    keyring: Option<&Keyring>,
) -> Result<Vec<Item>> {
    let mut items = vec![folder("")?];
    parts.try_for_each(|(name, source)| add(&mut items, &name, &source, keyring)).map(|()| items)
}

/// The room that they take in the guest, where each file has whole pages and an inode.
pub fn stored_mib(items: &[Item]) -> u64 {
    let bytes = items.iter().map(|item| item.metadata.len().next_multiple_of(4096) + 1024);
    bytes.sum::<u64>().div_ceil(1 << 20)
}
