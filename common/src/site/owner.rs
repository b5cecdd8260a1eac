//! Whose job it is, and which of the site file's groups they are in.

use std::collections::BTreeSet;
use std::ffi::CString;

use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Owner {
    pub user: Option<String>,
    /// The groups that the user is in, as the site file writes them.
    pub groups: Vec<String>,
    /// The groups that the user may or may not be in, because a look-up failed.
    pub unknown_groups: Vec<String>,
    pub account: Option<String>,
    /// The accounts above that one, as far as they are known.
    pub parents: Vec<String>,
}

impl Owner {
    /// Asks the system about a job's user and `groups`, which are names or numeric ids.
    ///
    /// The C library gives a short list and no error while a directory service is down. So the
    /// user counts as outside a group only if both can be found.
    pub fn look_up(uid: u32, gid: u32, groups: &BTreeSet<&str>) -> Self {
        let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let member_of =
            |user: &User| getgrouplist(&CString::new(user.name.as_str()).ok()?, user.gid).ok();
        let listed = user.as_ref().and_then(member_of);
        let is_own = |id: Gid| id.as_raw() == gid || listed.iter().flatten().any(|own| *own == id);
        let mut owner = Self { user: user.map(|user| user.name), ..Self::default() };
        for &name in groups {
            let number = name.parse().ok().map(Gid::from_raw);
            let found = Group::from_name(name).and_then(|named| {
                number.filter(|_| named.is_none()).map_or(Ok(named), Group::from_gid)
            });
            let has_user = |group: &Group| {
                is_own(group.gid)
                    || owner.user.as_ref().is_some_and(|user| group.mem.contains(user))
            };
            match found {
                Ok(Some(group)) if has_user(&group) => owner.groups.push(name.into()),
                _ if number.is_some_and(is_own) => owner.groups.push(name.into()),
                Ok(Some(_)) if listed.is_some() => {}
                Ok(None) if listed.is_some() && all_groups_are_local() => {}
                _ => owner.unknown_groups.push(name.into()),
            }
        }
        owner
    }

    /// Whether any list names this owner. Slurm ignores the case of accounts.
    pub fn is_in(&self, users: &[String], groups: &[String], accounts: &[String]) -> bool {
        self.user.as_ref().is_some_and(|user| users.contains(user))
            || self.groups.iter().any(|group| groups.contains(group))
            || self
                .account
                .as_ref()
                .is_some_and(|own| accounts.iter().any(|a| a.eq_ignore_ascii_case(own)))
    }
}

/// The accounts above one, nearest first and in lower case. An empty name is no account.
pub fn lineage(account: &str, mut parent: impl FnMut(&str) -> Option<String>) -> Vec<String> {
    let mut line = vec![account.to_lowercase()];
    while let Some(above) = parent(&line[line.len() - 1])
        .map(|name| name.to_lowercase())
        .filter(|name| !name.is_empty() && !line.contains(name))
    {
        line.push(above);
    }
    line.split_off(1)
}

/// Whether a group of this name or number can be found.
pub fn group_exists(name: &str) -> bool {
    let by_number = || Group::from_gid(Gid::from_raw(name.parse().ok()?)).ok()?;
    Group::from_name(name).ok().flatten().or_else(by_number).is_some()
}

/// Whether "no such group" can be believed. A directory service that is down may say the same.
fn all_groups_are_local() -> bool {
    let settings = std::fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    let line = settings.lines().find_map(|line| line.trim_start().strip_prefix("group:"));
    let mut sources =
        line.unwrap_or_default().split_whitespace().take_while(|w| !w.starts_with('#'));
    sources.all(|source| ["files", "systemd"].contains(&source) || source.starts_with('['))
        && matches!(Group::from_gid(Gid::from_raw(0)), Ok(Some(_)))
}
