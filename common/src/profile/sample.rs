//! A second run of the same command, which shows what grows with the input and with the threads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Profile;

/// Between runs whose work is closer than this, noise would pass for growth.
pub const LEAST_GROWTH: f64 = 1.5;

/// What is kept of the other run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub cpu_s: f64,
    /// On a quiet machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elapsed_s: Option<f64>,
    /// As [`Profile::working_threads`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<u32>,
    pub peak_resident_mib: Option<f64>,
    /// By the profile's keys. A count that is exact in one run and a bound in the other is left out.
    pub totals: BTreeMap<String, u64>,
}

impl Sample {
    pub fn has_other_threads_than(&self, profile: &Profile) -> bool {
        self.threads.zip(profile.working_threads()).is_some_and(|(own, other)| own != other)
    }

    /// The profile's work over this run's. CPU time measures it, unless their threads differ.
    pub fn growth_to(&self, profile: &Profile) -> Option<f64> {
        self.growth_across_threads(profile).or_else(|| self.cpu_growth(profile))
    }

    /// The same for runs with different threads, if something but the CPU time shows it. Threads
    /// that spin or stall take time and do no work, but they store nothing either. Without a count
    /// of stores, runs of about the same CPU time are taken to have had the same input.
    pub fn growth_across_threads(&self, profile: &Profile) -> Option<f64> {
        let stores = || ratio(profile.stores? as f64, *self.totals.get("stores")? as f64);
        let is_alike = |growth: f64| growth.max(1.0 / growth) < LEAST_GROWTH;
        let same_input = || is_alike(self.cpu_growth(profile)?).then_some(1.0);
        self.has_other_threads_than(profile).then(|| stores().or_else(same_input))?
    }

    fn cpu_growth(&self, profile: &Profile) -> Option<f64> {
        ratio(profile.cpu_s?, self.cpu_s)
    }
}

fn ratio(now: f64, before: f64) -> Option<f64> {
    (now > 0.0 && before >= 0.0).then(|| now / before).filter(|ratio| !ratio.is_nan())
}
