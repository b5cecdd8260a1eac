//! The node's files that Gramine checks against their content at the launch.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use teesched_common::site::Platform;

/// Every process of a job parses the list, so a long one makes each fork slow.
const MAX_FILES: usize = 20_000;

/// All paths are canonical.
#[derive(Default)]
pub struct Trusted {
    /// Files and directories, none of which is under another.
    pub roots: BTreeSet<PathBuf>,
    pub digests: BTreeMap<PathBuf, String>,
}

impl Trusted {
    /// The platform's `trusted_paths`, and this program, which is the first in the enclave.
    pub fn of(platform: &Platform) -> Result<Self> {
        let mut trusted = Self::default();
        trusted.add(&std::env::current_exe()?)?;
        for path in &platform.gramine.trusted_paths {
            let shown = path.display();
            ensure!(path.is_absolute(), "trusted path {shown} is relative; start it with /");
            trusted.add(path).context("check `trusted_paths` in teesched.toml")?;
        }
        let all = trusted.roots.clone();
        trusted.roots.retain(|root| !root.ancestors().skip(1).any(|above| all.contains(above)));
        Ok(trusted)
    }

    fn add(&mut self, root: &Path) -> Result<()> {
        let mut pending = vec![(root.to_path_buf(), true)];
        while let Some((mut path, is_root)) = pending.pop() {
            if is_root {
                path = path.canonicalize().with_context(|| unreadable(&path))?;
                self.roots.insert(path.clone());
            }
            if path.is_dir() {
                // As Gramine's own tools do, leave out linked directories and special files.
                let usable = |p: &PathBuf| p.is_file() || (p.is_dir() && !p.is_symlink());
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                let found = entries.map(|entry| entry.path()).filter(usable);
                pending.extend(found.map(|path| (path.clone(), path.is_symlink())));
            } else if !self.digests.contains_key(&path) {
                self.digests.insert(path.clone(), digest(&path)?);
            }
            ensure!(
                self.digests.len() + pending.len() <= MAX_FILES,
                "{} takes the trusted files past the limit of {MAX_FILES}",
                root.display()
            );
        }
        Ok(())
    }
}

pub fn digest(path: &Path) -> Result<String> {
    let mut hasher = Sha256::new();
    File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut hasher))
        .with_context(|| unreadable(path))?;
    Ok(hex::encode(hasher.finalize()))
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
