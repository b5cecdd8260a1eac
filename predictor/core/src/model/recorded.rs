//! Taking a platform's slowdown back out of a profile that was recorded in it.

use super::Model;
use super::regression::MAX_SLOWDOWN;
use teesched_common::profile::Profile;
use teesched_common::site::{Platform, Site};
use teesched_common::workload::Workload;

/// Enough to find the slowdown to a tenth of a percent.
const HALVINGS: usize = 14;

impl Model {
    /// The native run that would have taken the recorded time in the profile's guest. A native
    /// profile stays as it is, and an array keeps its times.
    #[must_use]
    pub fn as_if_native(&self, site: &Site, mut profile: Profile) -> Profile {
        let Some(guest) = &profile.guest else { return profile };
        let is_it = |p: &&Platform| p.tee == guest.tee && p.emulated == guest.emulated;
        let platform = site.platforms.get(&guest.platform).filter(is_it).cloned();
        let platform = platform.unwrap_or_else(|| Platform::reference(guest.tee));
        // A guest's CPUs are the job's own, so its waits for them will come again.
        profile.unloaded_s = None;
        // An array's counts may all come from other tasks than its longest, which was then hardly slowed.
        if profile.array.as_ref().is_some_and(|array| array.tasks > 1) {
            return profile;
        }
        if let Some(cost) = self.link_cost(&platform, &Workload::of(&profile)) {
            cost.fit_into(&mut profile);
        }
        // A faster run has higher rates, and so a higher slowdown: the two must agree.
        let (mut low, mut high) = (0.0, MAX_SLOWDOWN.ln());
        for _ in 0..HALVINGS {
            let middle = f64::midpoint(low, high);
            let native = profile.sped_up(middle.exp());
            match self.predict(&platform, &Workload::of(&native)) {
                Some(predicted) if predicted.slowdown > middle.exp() => low = middle,
                _ => high = middle,
            }
        }
        profile.sped_up(low.exp())
    }
}
