//! User and group names, for sites whose rules go by them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::time::{Duration, Instant};

use nix::unistd::{Gid, Group, Uid, User, getgrouplist};
use teesched_core::site::{Owner, Site};

/// A directory server may be slow, and the controller holds its locks meanwhile. The node looks
/// names up afresh for every job, so a stale answer here costs no protection.
const REMEMBER: Duration = Duration::from_secs(300);
const MAX_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct Users(BTreeMap<(u32, u32), (Instant, Owner)>);

impl Users {
    pub fn owner(&mut self, site: &Site, uid: u32, gid: u32, account: Option<&str>) -> Owner {
        let account = account.map(String::from);
        if !site.names_users() {
            return Owner { account, ..Owner::default() };
        }
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        if self.0.get(&(uid, gid)).is_some_and(|(since, _)| since.elapsed() > REMEMBER) {
            self.0.remove(&(uid, gid));
        }
        let (_, names) =
            self.0.entry((uid, gid)).or_insert_with(|| (Instant::now(), look_up(uid, gid)));
        Owner { account, ..names.clone() }
    }
}

fn look_up(uid: u32, gid: u32) -> Owner {
    let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
    let member_of =
        |user: &User| getgrouplist(&CString::new(user.name.as_str()).ok()?, user.gid).ok();
    let mut gids = user.as_ref().and_then(member_of).unwrap_or_default();
    gids.push(Gid::from_raw(gid));
    Owner {
        user: user.map(|user| user.name),
        groups: gids.into_iter().filter_map(|gid| Some(Group::from_gid(gid).ok()??.name)).collect(),
        account: None,
    }
}
