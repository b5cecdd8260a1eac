//! Minimum levels that a job has through its account's parents.
//!
//! Only the controller knows those, and a prolog cannot ask it: newer releases load no
//! authentication there. So the prolog leaves the question, and the job's first step asks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use teesched_common::site::{Owner, Site, lineage};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Question {
    account: String,
    /// The accounts that the job must not be under, with the level of each that it lacks.
    unmet: BTreeMap<String, String>,
}

impl Question {
    /// `None` if no parent could ask for more than a job that `meets` these levels has.
    pub fn new(site: &Site, owner: &Owner, meets: &[String]) -> Option<Self> {
        let account = owner.account.as_ref()?.to_lowercase();
        let rules = site.rules_for(owner).filter(|rule| !site.covers(meets, &rule.level));
        let unmet: BTreeMap<_, _> = rules
            .flat_map(|rule| rule.accounts.iter().map(|a| (a.to_lowercase(), rule.level.clone())))
            .collect();
        (!unmet.is_empty()).then_some(Self { account, unmet })
    }

    /// The reason to refuse the job, if any. `parent` gives an account's, which is empty at the
    /// top, or `None` if the controller does not answer.
    pub fn objection(&self, parent: impl Fn(&str) -> Option<String>) -> Option<String> {
        let mut is_known = true;
        let parents = lineage(&self.account, |account| {
            let answer = parent(account);
            is_known &= answer.is_some();
            answer
        });
        let account = &self.account;
        if let Some((above, level)) = parents.iter().find_map(|a| self.unmet.get_key_value(a)) {
            return Some(format!(
                "the site requires level {level} for account {above}, which {account} is part of; submit it with --tee={level}"
            ));
        }
        (!is_known).then(|| {
            format!("the controller did not say whether account {account} has a minimum level; submit the job again")
        })
    }
}
