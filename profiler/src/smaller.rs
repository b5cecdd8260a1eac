//! `--smaller`: keeping a second sample's figures and lacks in a profile.

use std::path::Path;

use anyhow::{Result, ensure};
use teesched_common::process::warn;
use teesched_common::profile::{LEAST_GROWTH, Profile, Sample};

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
    let comparable = |key: &str| smaller.is_lower_bound(key) == profile.is_lower_bound(key);
    let totals = smaller.totals().into_iter().filter(|(key, _)| comparable(key));
    let sample = Sample {
        cpu_s: smaller.cpu_s.unwrap_or(0.0),
        elapsed_s: smaller.quiet_s(),
        threads: smaller.working_threads(),
        further_threads: smaller.further_threads(),
        peak_resident_mib: smaller.peak_resident_mib,
        totals: totals.filter_map(|(key, count)| Some((key.into(), count?))).collect(),
    };
    let both = Profile { smaller: Some(sample.clone()), ..profile.clone() };
    ensure!(
        sample.cpu_growth(&both) >= Some(LEAST_GROWTH)
            || sample.growth_across_threads(&both).is_some(),
        "--smaller: that sample took {:.2} CPU-seconds and this one {:.2}; make this one at least \
         {LEAST_GROWTH} times as long, or run the same input with more threads",
        sample.cpu_s,
        profile.cpu_s.unwrap_or(0.0)
    );
    if sample.growth_to(&both).is_none() {
        warn(format_args!(
            "--smaller: more threads alone could explain this run's CPU time, so the two show \
             neither growth nor scaling; take both with --probe, and on the same input"
        ));
    }
    *profile = both;
    profile.add_lacks_of(smaller);
    Ok(())
}
