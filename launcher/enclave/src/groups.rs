//! The job's process groups. Gramine lets a process join one, but signals only the sender.
//!
//! Each process has a link in a folder that all twins share. Its target is the process's group.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// The folder, in the launch's directory.
pub const GROUPS: &str = "groups";

pub struct Groups(PathBuf);

impl Groups {
    pub fn new(stage: &Path) -> Self {
        Self(stage.join(GROUPS))
    }

    /// Does nothing if the process has a group already.
    pub fn add(&self, pid: i64, group: i64) {
        let _ = symlink(group.to_string(), self.0.join(pid.to_string()));
    }

    pub fn change(&self, pid: i64, group: i64) {
        self.set(&pid.to_string(), &group.to_string());
    }

    /// For a process that is being forked meanwhile, and so is no member yet.
    pub fn record_signal(&self, group: i64, signal: i64) {
        self.set(&format!("signal{group}"), &format!("{signal} {:?}", Instant::now()));
    }

    /// The group's last signal, and what tells it from an earlier one.
    pub fn last_signal(&self, group: i64) -> Option<(i64, String)> {
        let record = fs::read_link(self.0.join(format!("signal{group}"))).ok()?;
        let (signal, time) = record.to_str()?.split_once(' ')?;
        Some((signal.parse().ok()?, time.into()))
    }

    fn set(&self, name: &str, target: &str) {
        let draft = self.0.join(format!("draft{}", std::process::id()));
        let _ = symlink(target, &draft).and_then(|()| fs::rename(draft, self.0.join(name)));
    }

    pub fn remove(&self, pid: i64) {
        let _ = fs::remove_file(self.0.join(pid.to_string()));
    }

    /// Whether the process is still there.
    pub fn has(&self, pid: i64) -> bool {
        self.0.join(pid.to_string()).is_symlink()
    }

    /// Parents come first, so that none goes on because its child has died.
    pub fn members(&self, group: i64) -> BTreeSet<i32> {
        let group = PathBuf::from(group.to_string());
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let own = entries.filter(|entry| fs::read_link(entry.path()).is_ok_and(|to| to == group));
        own.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}
