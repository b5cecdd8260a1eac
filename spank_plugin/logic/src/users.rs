//! Remembering who users are, for sites whose rules go by user or group.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use teesched_common::site::Owner;

/// A directory server may be slow, and the controller holds its locks meanwhile. The node looks
/// names up afresh for every job, so a stale answer here costs no protection.
const REMEMBER: Duration = Duration::from_secs(300);
const MAX_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct Users {
    /// The groups that the answers are about.
    groups: Vec<String>,
    answers: BTreeMap<(u32, u32), (Instant, Owner)>,
}

impl Users {
    /// The user, and which of `groups` they are in.
    pub fn look_up(&mut self, uid: u32, gid: u32, groups: &BTreeSet<&str>) -> Owner {
        if self.answers.len() >= MAX_REMEMBERED || !self.groups.iter().eq(groups) {
            self.answers.clear();
            self.groups = groups.iter().map(ToString::to_string).collect();
        }
        let recent = self.answers.get(&(uid, gid)).filter(|(since, _)| since.elapsed() < REMEMBER);
        if let Some((_, owner)) = recent {
            return owner.clone();
        }
        let owner = Owner::look_up(uid, gid, groups);
        if owner.user.is_some() && owner.unknown_groups.is_empty() {
            self.answers.insert((uid, gid), (Instant::now(), owner.clone()));
        }
        owner
    }
}
