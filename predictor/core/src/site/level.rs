//! Levels of sensitivity, and the rules that impose one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Platform, Site, Tee, check};
use crate::Result;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Level {
    pub needs: Vec<String>,
    pub max_slowdown: Option<f64>,
}

/// A level that applies, flag or no flag, to jobs that match any of the lists.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Minimum {
    pub level: String,
    pub accounts: Vec<String>,
    pub partitions: Vec<String>,
    pub groups: Vec<String>,
    pub except_users: Vec<String>,
}

/// Whose job it is, as far as is known.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub user: Option<String>,
    pub groups: Vec<String>,
    pub account: Option<String>,
}

impl Owner {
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

/// All of a job's levels together: every need, and the lowest ceiling.
#[derive(Debug, Clone, PartialEq)]
pub struct Requirement {
    /// The strictest level's name, or several joined by `+` where none covers the others.
    pub level: String,
    pub needs: Vec<String>,
    pub max_slowdown: Option<f64>,
}

impl Requirement {
    pub fn is_none(&self) -> bool {
        self.needs.is_empty()
    }

    pub fn missing_from<'a>(&'a self, platform: &'a Platform) -> impl Iterator<Item = &'a str> {
        self.needs.iter().map(String::as_str).filter(|need| !platform.provides(need))
    }
}

/// Adds the default levels, and their needs where a site sets only a ceiling for one.
pub(super) fn add_defaults(levels: &mut BTreeMap<String, Level>) {
    for (count, name) in ["none", "confidential", "restricted", "enclave"].into_iter().enumerate() {
        let level = levels.entry(name.into()).or_default();
        if level.needs.is_empty() {
            level.needs = Tee::Sgx2.properties()[..count].iter().map(|&need| need.into()).collect();
        }
    }
}

impl Site {
    /// Combines levels by name, in any letter case.
    pub fn requirement(&self, names: &[impl AsRef<str>]) -> Result<Requirement> {
        let mut levels = Vec::new();
        for name in names {
            let name = name.as_ref().trim();
            let found = self.levels.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
            levels.push(found.ok_or_else(|| check::unknown("level", name, self.levels.keys()))?);
        }
        levels.sort_by_key(|(name, level)| (std::cmp::Reverse(level.needs.len()), *name));
        let mut needs = BTreeSet::new();
        let mut shown = Vec::new();
        for (name, level) in &levels {
            let before = needs.len();
            needs.extend(&level.needs);
            if needs.len() > before {
                shown.push(name.as_str());
            }
        }
        Ok(Requirement {
            level: if shown.is_empty() { "none".into() } else { shown.join("+") },
            needs: needs.into_iter().cloned().collect(),
            max_slowdown: levels
                .iter()
                .filter_map(|(_, level)| level.max_slowdown)
                .reduce(f64::min),
        })
    }

    /// The minimum levels of a job in any of `partitions`.
    pub fn minimum_levels(&self, owner: &Owner, partitions: &[impl AsRef<str>]) -> Vec<&str> {
        let applies = |rule: &&Minimum| {
            let by_partition =
                partitions.iter().any(|p| rule.partitions.iter().any(|r| r == p.as_ref()));
            (by_partition || owner.is_in(&[], &rule.groups, &rule.accounts))
                && !owner.is_in(&rule.except_users, &[], &[])
        };
        self.minimums.iter().filter(applies).map(|rule| rule.level.as_str()).collect()
    }

    /// Whether any rule goes by user or group name. Looking names up can be slow.
    pub fn names_users(&self) -> bool {
        self.minimums.iter().any(|rule| !rule.groups.is_empty() || !rule.except_users.is_empty())
            || self
                .platforms
                .values()
                .any(|p| !p.allow_users.is_empty() || !p.allow_groups.is_empty())
    }
}
