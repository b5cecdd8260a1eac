//! `--smaller`: keeping a second sample's totals and lacks in a profile.

use std::path::Path;

use anyhow::{Result, ensure};
use teesched_common::profile::{Profile, Sample};

/// Between runs closer than this, noise would pass for growth.
const LEAST_RATIO: f64 = 1.5;

pub fn load(file_or_name: &Path) -> Result<Profile> {
    let profile = Profile::load(file_or_name)?;
    ensure!(
        profile.cpu_s.is_some() && !profile.partial,
        "--smaller: {} is partial or has no CPU time; profile a whole run",
        file_or_name.display()
    );
    Ok(profile)
}

pub fn attach(profile: &mut Profile, smaller: &Profile) -> Result<()> {
    let (cpu_s, own_s) = (smaller.cpu_s.unwrap_or(0.0), profile.cpu_s.unwrap_or(0.0));
    ensure!(
        own_s >= LEAST_RATIO * cpu_s,
        "--smaller: that sample took {cpu_s:.2} CPU-seconds and this one {own_s:.2}; \
         make this one at least {LEAST_RATIO} times as long"
    );
    let comparable = |key: &str| smaller.is_lower_bound(key) == profile.is_lower_bound(key);
    let totals = smaller.totals().into_iter().filter(|(key, _)| comparable(key));
    let totals = totals.filter_map(|(key, count)| Some((key.into(), count?))).collect();
    profile.smaller = Some(Sample { cpu_s, peak_resident_mib: smaller.peak_resident_mib, totals });
    profile.add_lacks_of(smaller);
    Ok(())
}
