//! A second run of the same command, which shows what grows with the input and with the threads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Profile;

/// Between runs whose work is closer than this, noise would pass for growth.
pub const LEAST_GROWTH: f64 = 1.5;
/// Resident sizes within this factor are the same, and so is work within the next.
const SAME_MEMORY: f64 = 1.1;
const SAME_WORK: f64 = 1.2;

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
    /// As [`Profile::further_threads`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub further_threads: Option<u64>,
    pub peak_resident_mib: Option<f64>,
    /// By the profile's keys. A count that is exact in one run and a bound in the other is left out.
    pub totals: BTreeMap<String, u64>,
}

impl Sample {
    /// Whether the profile's run needed more memory than this one, if both show it.
    pub fn is_outgrown_by(&self, profile: &Profile) -> Option<bool> {
        Some(profile.peak_resident_mib? > SAME_MEMORY * self.peak_resident_mib?)
    }

    /// The profile's work over this run's. `None` if more threads alone could explain its CPU time.
    pub fn growth_to(&self, profile: &Profile) -> Option<f64> {
        let is_more_work = |growth: &f64| {
            self.is_outgrown_by(profile) == Some(true)
                || self.thread_growth(profile).is_none_or(|threads| *growth > SAME_WORK * threads)
        };
        self.growth_across_threads(profile).or(self.cpu_growth(profile).filter(is_more_work))
    }

    /// The same for runs with different threads, if something but the CPU time shows it: threads
    /// that spin or stall take time and do no work. Without counts, runs of about the same CPU time
    /// are taken to have had the same input.
    pub fn growth_across_threads(&self, profile: &Profile) -> Option<f64> {
        let (threads, cpu) = (self.thread_growth(profile)?, self.cpu_growth(profile)?);
        let counts = [
            ("stores", profile.stores),
            ("loads", profile.loads),
            ("dtlb_misses", profile.dtlb_misses),
        ];
        let growth =
            |(key, count): (_, Option<u64>)| ratio(count? as f64, *self.totals.get(key)? as f64);
        let mut growths: Vec<f64> = counts.into_iter().filter_map(growth).collect();
        growths.sort_by(f64::total_cmp);
        // Spinning adds loads, and a loop that only reads adds no stores, so two counts must agree.
        let agreed = growths.windows(2).rev().find(|pair| pair[1] <= SAME_WORK * pair[0]);
        let growth = if growths.len() < 2 { 1.0 } else { agreed?[0] };
        // Threads can at most all waste their time.
        let waste = if growths.len() < 2 { 1.0 } else { threads };
        let dearer = cpu / growth;
        (waste.min(1.0) / LEAST_GROWTH < dearer && dearer < waste.max(1.0) * LEAST_GROWTH)
            .then_some(growth)
    }

    pub fn cpu_growth(&self, profile: &Profile) -> Option<f64> {
        ratio(profile.cpu_s?, self.cpu_s)
    }

    /// `None` unless the two runs' threads differ.
    fn thread_growth(&self, profile: &Profile) -> Option<f64> {
        let (own, other) = (self.threads?, profile.working_threads()?);
        (own != other).then(|| f64::from(other) / f64::from(own))
    }
}

fn ratio(now: f64, before: f64) -> Option<f64> {
    (now > 0.0 && before >= 0.0).then(|| now / before).filter(|ratio| !ratio.is_nan())
}
