//! Noticing the first run's results that a repeat comes across. It may skip work for them, as `make`
//! does, or fail on them, as `mkdir` does.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashSet;

use super::paths::Effect;
use super::shadow::Shadow;
use super::tracee::Tracee;

/// The most that a repeat did with a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Met {
    InPassing,
    /// It asked whether the file exists, or tried to make it.
    Sought,
    Opened,
    /// Then the first run may have done the same to an older file, as `sed -i` does.
    Replaced,
}

pub struct Leftovers {
    first_run: Range<SystemTime>,
    /// Each with whether it is known to be new, and not just changed.
    met: BTreeMap<PathBuf, (Met, bool)>,
    /// A process that has listed a directory may ask after all that is in it.
    listed: FxHashSet<(Option<i32>, PathBuf)>,
}

impl Leftovers {
    pub fn new(first_run: Range<SystemTime>) -> Self {
        Self { first_run, met: BTreeMap::new(), listed: FxHashSet::default() }
    }

    pub fn note_listing(&mut self, tracee: Tracee, shadow: &Shadow, directory: &Path) {
        let start = self.first_run.start - Duration::from_secs(1);
        let has_changed = |file: Metadata| {
            SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().unsigned_abs()) >= start
        };
        if self.listed.insert((tracee.process(), directory.into()))
            && !directory.starts_with(shadow.root())
            && shadow.file(directory).ok().flatten().is_some_and(has_changed)
        {
            for name in shadow.list(directory).unwrap_or_default() {
                self.admit(shadow, &directory.join(name));
            }
        }
    }

    pub fn note(
        &mut self,
        tracee: Tracee,
        shadow: &Shadow,
        path: &Path,
        effect: Effect,
        follows: bool,
    ) {
        let has = |flags: i32, all: i32| flags & all == all;
        let met = match effect {
            Effect::Open(flags) if has(flags, libc::O_CREAT | libc::O_EXCL) => Met::Sought,
            // The file makes no difference to this call.
            Effect::Open(flags) if has(flags, libc::O_CREAT | libc::O_WRONLY) => return,
            Effect::Open(_) | Effect::Run | Effect::Link => Met::Opened,
            Effect::Remove(_) | Effect::Replace | Effect::Move => Met::Replaced,
            Effect::Create => Met::Sought,
            Effect::Look if follows => Met::Sought,
            Effect::Look | Effect::Describe => Met::InPassing,
        };
        if self.met.contains_key(path) || self.admit(shadow, path) {
            let listing = (tracee.process(), path.parent().unwrap_or(path).into());
            if effect != Effect::Look || !self.listed.contains(&listing) {
                self.met.entry(path.into()).and_modify(|(most, _)| *most = met.max(*most));
            }
        }
    }

    /// Returns whether the file dates from the first run.
    fn admit(&mut self, shadow: &Shadow, path: &Path) -> bool {
        // The kernel's own files date from when they were first looked at.
        let is_the_kernels = ["/proc", "/sys", "/dev/pts"].iter().any(|top| path.starts_with(top));
        if is_the_kernels || shadow.is_taken(path) {
            return false;
        }
        let Ok(Some(file)) = shadow.file(path) else { return false };
        let is_recent =
            |file: &Metadata| file.modified().is_ok_and(|time| self.first_run.contains(&time));
        let is_changed = is_recent(&file);
        // NFS seldom tells when a file was made.
        let holds_nothing_older = || {
            let is_older = |name: &OsString| {
                shadow.file(&path.join(name)).ok().flatten().is_some_and(|file| !is_recent(&file))
            };
            !env::current_dir().is_ok_and(|here| here.starts_with(path))
                && shadow.list(path).is_ok_and(|names| !names.iter().any(is_older))
        };
        let is_new = match file.created() {
            Ok(time) => self.first_run.contains(&time),
            Err(_) => file.is_dir() && is_changed && holds_nothing_older(),
        };
        let is_one = is_new || (is_changed && (file.is_file() || file.is_symlink()));
        if is_one {
            self.met.entry(path.into()).or_insert((Met::InPassing, is_new));
        }
        is_one
    }

    /// Those that the repeat did not make again.
    pub fn found(&self, shadow: &Shadow) -> BTreeMap<PathBuf, Met> {
        let is_replaced = |path: &Path| matches!(self.met.get(path), Some((Met::Replaced, _)));
        let left = self.met.iter().filter(|(path, (_, is_new))| {
            !path.ancestors().any(is_replaced) && (*is_new || !shadow.is_taken(path))
        });
        left.map(|(path, (met, _))| {
            let is_written = shadow.is_taken(path) || shadow.has_changed(path);
            (path.clone(), if is_written { Met::InPassing } else { *met })
        })
        .collect()
    }
}
