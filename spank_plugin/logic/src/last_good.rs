//! Files that are read again when they change, and whose last good content outlives a bad edit.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use teesched_common::files::{self, Durability};
use teesched_common::site::{self, Site};
use teesched_common::{Error, Result};
use teesched_predictor::model::{self, Model};

use crate::catch_panic;
use crate::daemon::Daemon;

/// A fault can be repaired without touching the file, by a chmod of its directory.
const RETRY: Duration = Duration::from_secs(2);

pub trait Stored: Sized {
    /// The name of the last good copy.
    const COPY: &str;
    const MAX_BYTES: u64;
    fn parse(text: &str, path: &Path) -> Result<Self>;
    fn parse_copy(text: &str, path: &Path) -> Result<Self> {
        Self::parse(text, path)
    }
    /// What the administrator should hear about a file that is good enough to use.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
    /// What applies while there has never been a good file.
    fn fallback() -> Option<Self> {
        None
    }
}

impl Stored for Site {
    const COPY: &str = "teesched.toml.good";
    const MAX_BYTES: u64 = site::MAX_BYTES;

    fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::from_toml(text, path)
    }

    fn parse_copy(text: &str, path: &Path) -> Result<Self> {
        Self::from_accepted_toml(text, path)
    }

    fn warnings(&self) -> Vec<String> {
        let groups = self.minimums.iter().flat_map(|rule| &rule.groups);
        let unknown = groups.filter(|name| !site::group_exists(name));
        unknown
            .map(|name| format!("[[minimum]]: group {name} is not found; check its name"))
            .collect()
    }
}

impl Stored for Model {
    const COPY: &str = "model.json.good";
    const MAX_BYTES: u64 = model::MAX_BYTES;

    fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::from_json(text).map_err(|e| Error(format!("{}: {e}", path.display())))
    }

    fn fallback() -> Option<Self> {
        Some(Self::shipped().clone())
    }
}

pub type Stamp = (PathBuf, Option<(u64, u64, i64, i64)>);

/// What changes whenever the file does.
pub fn stamp(path: &Path) -> Stamp {
    let meta = fs::metadata(path).ok();
    (path.into(), meta.map(|m| (m.ino(), m.len(), m.ctime(), m.ctime_nsec())))
}

pub struct LastGood<T> {
    value: Option<T>,
    stamp: Option<Stamp>,
    fault: Option<(Error, Instant)>,
}

impl<T> Default for LastGood<T> {
    fn default() -> Self {
        Self { value: None, stamp: None, fault: None }
    }
}

impl<T: Stored> LastGood<T> {
    /// The content of `path`, else the last good one. Costs one `stat` while nothing changes.
    pub fn get(&mut self, daemon: &Daemon, path: &Path) -> Result<&T> {
        let stamp = Some(stamp(path));
        if stamp != self.stamp
            || self.fault.as_ref().is_some_and(|(_, when)| when.elapsed() > RETRY)
        {
            self.stamp = stamp;
            self.reload(daemon, path);
        }
        self.value.as_ref().ok_or_else(|| {
            self.fault.as_ref().map_or_else(|| Error("not loaded".into()), |(e, _)| e.clone())
        })
    }

    fn reload(&mut self, daemon: &Daemon, path: &Path) {
        let copy = daemon.state_dir.join(T::COPY);
        let read = |from: &Path| -> Result<(T, String)> {
            files::check_trusted(from, daemon.slurm_uid)?;
            let text = files::read_text(from, T::MAX_BYTES)?;
            let parse = if from == copy { T::parse_copy } else { T::parse };
            let crashed = || Error(format!("{} crashed its parser; restore it", from.display()));
            Ok((catch_panic(|| parse(&text, path)).ok_or_else(crashed)??, text))
        };
        match read(path) {
            Ok((value, text)) => {
                if !files::read_text(&copy, T::MAX_BYTES).is_ok_and(|kept| kept == text) {
                    let unkept = keep(daemon, &copy, text.as_bytes(), Durability::Synced).err();
                    let unkept = unkept.map(|error| format!("no last good copy is kept: {error}"));
                    for warning in value.warnings().into_iter().chain(unkept) {
                        daemon.log(&warning);
                    }
                }
                (self.value, self.fault) = (Some(value), None);
            }
            Err(error) => {
                if self.value.is_none() {
                    self.value = read(&copy).ok().map(|(value, _)| value).or_else(T::fallback);
                }
                // It is no fault that a site has not yet promoted a model.
                let is_expected = self.value.is_some() && !path.exists() && !copy.exists();
                if !is_expected && self.fault.as_ref().is_none_or(|(logged, _)| *logged != error) {
                    let then = if self.value.is_some() {
                        "keeping the last good one"
                    } else {
                        "refusing tagged jobs"
                    };
                    daemon.log(&format!("{error} ({then})"));
                }
                self.fault = Some((error, Instant::now()));
            }
        }
    }
}

/// For a daemon that has never had a usable site file: whether the one that it cannot use has
/// minimum levels, or may have. No job can then be told to be free of them.
pub fn may_have_minimums(path: &Path) -> bool {
    let is_rule = |line: &str| {
        let setting = line.split('#').next().unwrap_or_default();
        setting.trim_start_matches(['[', ' ', '\t', '"']).to_lowercase().starts_with("minim")
    };
    match files::read_text(path, site::MAX_BYTES) {
        Ok(text) => text.lines().any(is_rule),
        Err(_) => access(path, AccessFlags::R_OK) == Err(Errno::EACCES),
    }
}

/// Writes a file that the daemon will trust when it reads it again.
pub fn keep(daemon: &Daemon, path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
    files::make_private_dir(files::folder_of(path), "check its parent directory")?;
    files::check_trusted(files::folder_of(path), daemon.slurm_uid)?;
    files::write_atomic(path, bytes, 0o600, durability)
}
