//! Levels of sensitivity, and the rules that impose one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Owner, Platform, Property, Site, spelling};
use crate::{Result, fail};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Level {
    pub needs: Vec<Property>,
    pub max_slowdown: Option<f64>,
    /// Whether its jobs may use `--tee-record`. They may, unless this is false or they are sealed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<bool>,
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

/// All of a job's levels together: every need, and the lowest ceiling.
#[derive(Debug, Clone, PartialEq)]
pub struct Requirement {
    /// The strictest level's name, or several joined by `+` where none covers the others.
    pub level: String,
    pub needs: Vec<Property>,
    pub max_slowdown: Option<f64>,
    /// A level among them that turns `--tee-record` off.
    forbids_recording: Option<String>,
}

impl Requirement {
    /// Refuses `--tee-record` where it is off.
    pub fn check_recording(&self) -> Result<()> {
        let Some(level) = &self.forbids_recording else { return Ok(()) };
        fail!(
            "--tee-record is off at level {level}; leave it out, or record an untagged job on sample data"
        )
    }

    pub fn is_sealed(&self) -> bool {
        self.needs.contains(&Property::SealedJobs)
    }

    pub fn is_none(&self) -> bool {
        self.needs.is_empty()
    }

    pub fn missing_from<'a>(
        &'a self,
        platform: &'a Platform,
    ) -> impl Iterator<Item = &'a Property> {
        self.needs.iter().filter(|need| !platform.provides(need))
    }
}

/// Adds the default levels, and their needs where a site sets only a ceiling for one.
pub(super) fn add_defaults(levels: &mut BTreeMap<String, Level>) {
    use Property::{EncryptedMemory, MemoryIntegrity, SealedJobs, SmallTcb};
    for (name, needs) in [
        ("none", vec![]),
        ("confidential", vec![EncryptedMemory]),
        ("restricted", vec![EncryptedMemory, MemoryIntegrity]),
        ("enclave", vec![EncryptedMemory, MemoryIntegrity, SmallTcb]),
        ("sealed", vec![EncryptedMemory, MemoryIntegrity, SealedJobs]),
    ] {
        let level = levels.entry(name.into()).or_default();
        if level.needs.is_empty() {
            level.needs = needs;
        }
    }
}

/// Several levels are joined by `,` on the way in, and by `+` in a decision.
pub fn split_levels(value: &str) -> impl Iterator<Item = &str> {
    value.split([',', '+']).map(str::trim)
}

/// Whether a level's name asks for protection. This must not depend on the site file.
pub fn is_tag(level: &str) -> bool {
    !level.eq_ignore_ascii_case("none")
}

impl Site {
    /// Combines levels by name, in any letter case.
    pub fn requirement(&self, names: &[impl AsRef<str>]) -> Result<Requirement> {
        let mut levels = Vec::new();
        for name in names {
            let name = name.as_ref().trim();
            let found = self.levels.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
            levels.push(found.ok_or_else(|| spelling::unknown("level", name, self.levels.keys()))?);
        }
        levels.sort_by_key(|(name, level)| (std::cmp::Reverse(level.needs.len()), *name));
        let mut needs = BTreeMap::new();
        let mut shown = Vec::new();
        for (name, level) in &levels {
            let before = needs.len();
            needs.extend(level.needs.iter().map(|need| (need.as_ref(), need)));
            if needs.len() > before {
                shown.push(name.as_str());
            }
        }
        Ok(Requirement {
            level: if shown.is_empty() { "none".into() } else { shown.join("+") },
            needs: needs.into_values().cloned().collect(),
            max_slowdown: levels
                .iter()
                .filter_map(|(_, level)| level.max_slowdown)
                .reduce(f64::min),
            forbids_recording: levels
                .iter()
                .find(|(_, level)| {
                    level.record == Some(false) || level.needs.contains(&Property::SealedJobs)
                })
                .map(|(name, _)| (*name).clone()),
        })
    }

    /// The level that a word names, abbreviates or misspells. A file's name is none of these.
    pub fn level_meant(&self, word: &str) -> Option<&str> {
        let word = word.to_lowercase();
        let distance = |name: &str| {
            let name = name.to_lowercase();
            let slips = strsim::damerau_levenshtein(&word, &name);
            let is_near =
                slips <= (name.len() + 1) / 4 || (word.len() >= 4 && name.starts_with(&word));
            (slips == 0 || (is_near && !word.contains(['.', '/']))).then_some(slips)
        };
        let near = self.levels.keys().filter_map(|name| Some((distance(name)?, name.as_str())));
        near.min().map(|(_, name)| name)
    }

    /// The minimums that do not leave this user out.
    pub fn rules_for<'a>(&'a self, owner: &'a Owner) -> impl Iterator<Item = &'a Minimum> {
        self.minimums.iter().filter(|rule| !owner.is_in(&rule.except_users, &[], &[]))
    }

    /// Whether a job's account can change its level, or the platforms that are open to it.
    pub fn has_rules_by_account(&self) -> bool {
        self.minimums.iter().any(|rule| !rule.accounts.is_empty())
            || self.platforms.values().any(|platform| !platform.allow_accounts.is_empty())
    }

    /// Every level of a job in any of `partitions`: those that it `asked` for, and the site's
    /// minimums. It is an error if a rule that would raise them cannot be evaluated.
    pub fn levels_of(
        &self,
        owner: &Owner,
        partitions: &[impl AsRef<str>],
        asked: &[String],
    ) -> Result<Vec<String>> {
        let rules = || self.rules_for(owner);
        let is_above = |name: &String| owner.parents.contains(&name.to_lowercase());
        let applies = |rule: &&Minimum| {
            partitions
                .iter()
                .any(|p| rule.partitions.iter().any(|r| r.eq_ignore_ascii_case(p.as_ref())))
                || owner.is_in(&[], &rule.groups, &rule.accounts)
                || rule.accounts.iter().any(is_above)
        };
        let minimums = rules().filter(applies).map(|rule| &rule.level);
        let levels: Vec<String> = asked.iter().chain(minimums).cloned().collect();
        for rule in rules() {
            let unknown = rule.groups.iter().find(|group| owner.unknown_groups.contains(group));
            if let Some(group) = unknown.filter(|_| !self.covers(&levels, &rule.level)) {
                fail!(
                    "group {group} needs level {0}, and this user's groups cannot be looked up; \
                     try again later, give --tee={0}, or ask your administrator to check the \
                     directory service and that group's name",
                    rule.level
                );
            }
        }
        Ok(levels)
    }

    /// The names of the levels that a platform meets, for a job that is not sealed.
    pub fn levels_met(&self, platform: &Platform) -> Vec<String> {
        let has = |need: &Property| *need != Property::SealedJobs && platform.provides(need);
        let met = |level: &Level| level.needs.iter().all(has);
        self.levels.iter().filter(|(_, level)| met(level)).map(|(name, _)| name.clone()).collect()
    }

    /// The owner of a job, as far as the site's rules and access lists need to know.
    pub fn owner(&self, uid: u32, gid: u32, account: Option<&str>) -> Owner {
        let found = self.named_groups().map(|groups| Owner::look_up(uid, gid, &groups));
        Owner { account: account.map(String::from), ..found.unwrap_or_default() }
    }

    /// Whether a job with `levels` has all that `other` needs. An unknown level is never covered.
    pub fn covers(&self, levels: &[String], other: &str) -> bool {
        let both = self.requirement(levels).ok().zip(self.requirement(&[other]).ok());
        both.is_some_and(|(own, other)| other.needs.iter().all(|need| own.needs.contains(need)))
    }

    /// The groups that rules and access lists name, or `None` if they name no user or group at
    /// all. Looking names up can be slow.
    pub fn named_groups(&self) -> Option<BTreeSet<&str>> {
        let rules = self.minimums.iter().map(|rule| (&rule.groups, &rule.except_users));
        let lists = rules.chain(self.platforms.values().map(|p| (&p.allow_groups, &p.allow_users)));
        let named = lists.clone().any(|(groups, users)| groups.len() + users.len() > 0);
        named.then(|| lists.flat_map(|(groups, _)| groups).map(String::as_str).collect())
    }
}
