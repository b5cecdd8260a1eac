//! Noticing a repeat that skips work because the first run's result is there, as `make` does.

use std::fs::Metadata;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustc_hash::{FxHashMap, FxHashSet};

use super::shadow::Shadow;
use super::tracee::Tracee;

pub struct Leftovers {
    first_run: Range<SystemTime>,
    /// The first run's files that the repeat has come across, and whether it opened each.
    opened: FxHashMap<PathBuf, bool>,
    /// A process that has listed a directory may ask after all that is in it.
    listed: FxHashSet<(Option<i32>, PathBuf)>,
}

impl Leftovers {
    pub fn new(first_run: Range<SystemTime>) -> Self {
        Self { first_run, opened: FxHashMap::default(), listed: FxHashSet::default() }
    }

    pub fn note_listing(&mut self, tracee: Tracee, directory: &Path) {
        self.listed.insert((tracee.process(), directory.into()));
    }

    pub fn note(&mut self, tracee: Tracee, shadow: &Shadow, path: &Path, opens: bool) {
        let is_one = |file: Metadata| {
            file.is_file() && file.modified().is_ok_and(|time| self.first_run.contains(&time))
        };
        // The kernel's own files date from when they were first looked at.
        let is_the_kernels = path.starts_with("/proc") || path.starts_with("/sys");
        if is_the_kernels || !shadow.file(path).ok().flatten().is_some_and(is_one) {
            return;
        }
        let directory = path.parent().unwrap_or(path).into();
        if opens || !self.listed.contains(&(tracee.process(), directory)) {
            *self.opened.entry(path.into()).or_default() |= opens;
        }
    }

    /// One that the repeat asked after, and neither read, as it would a cache, nor made again.
    pub fn skipped(&self, shadow: &Shadow) -> Option<PathBuf> {
        let unused =
            self.opened.iter().filter(|(path, opened)| !**opened && !shadow.is_taken(path));
        unused.map(|(path, _)| path).min().cloned()
    }
}
