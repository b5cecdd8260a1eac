//! Adding up the parts of a job: its batch script and its tasks.

use std::collections::BTreeSet;

use teesched_common::profile::{FORMAT, Profile, rounded};

use crate::curve::Curve;
use crate::machine;
use crate::run::Measured;
use crate::timeline::Timeline;
use crate::traffic::Exchanged;

pub fn merge(parts: &[&Measured]) -> Measured {
    let timeline = Timeline::sum(&parts.iter().map(|part| &part.timeline).collect::<Vec<_>>());
    let peak = timeline.peak();
    let profiles = || parts.iter().map(|part| &part.profile);
    let sum = |value: fn(&Profile) -> Option<f64>| {
        profiles().filter_map(value).reduce(|a, b| a + b).map(rounded)
    };
    let largest =
        |value: fn(&Profile) -> Option<f64>| profiles().filter_map(value).reduce(f64::max);
    let by_cpu =
        |a: &&Profile, b: &&Profile| a.cpu_s.unwrap_or(0.0).total_cmp(&b.cpu_s.unwrap_or(0.0));
    let busiest = profiles().max_by(by_cpu);
    let named = profiles().filter(|part| part.program.is_some()).max_by(by_cpu);
    let mut profile = Profile {
        format: FORMAT,
        program: named.and_then(|part| part.program.clone()),
        partial: profiles().any(|part| part.partial),
        exit_code: profiles().filter_map(|part| part.exit_code).max(),
        elapsed_s: Some(rounded(timeline.end - timeline.start())),
        cpu_s: sum(|part| part.cpu_s),
        system_s: sum(|part| part.system_s),
        peak_resident_mib: largest(|part| part.peak_resident_mib)
            .map(|mib| rounded(mib.max(peak.resident_mib))),
        peak_virtual_mib: largest(|part| part.peak_virtual_mib)
            .map(|mib| rounded(mib.max(peak.virtual_mib))),
        peak_process_virtual_mib: largest(|part| part.peak_process_virtual_mib),
        peak_threads: Some(peak.threads),
        peak_processes: Some(peak.processes),
        machine: busiest.map(|part| part.machine.clone()).unwrap_or_default(),
        sources: profiles().flat_map(|part| part.sources.clone()).collect(),
        ..Profile::default()
    };
    let cpus: BTreeSet<u32> = profiles()
        .filter_map(|part| part.machine.affinity.as_deref())
        .flat_map(teesched_common::procfs::parse_list)
        .collect();
    if !cpus.is_empty() {
        machine::set_affinity(&mut profile.machine, &cpus);
    }
    profile.add_totals(&profiles().collect::<Vec<_>>());
    // Parts that run together fill a memory together, so each has only its share of any size.
    let mut curve = Curve::default();
    for part in parts {
        let (footprint, share) =
            (part.profile.footprint.as_ref(), part.timeline.share_of(&timeline));
        let turnover_at =
            |size: f64| footprint.and_then(|f| f.turnover_at(size * share)).unwrap_or(0.0);
        if let Some(footprint) = footprint {
            curve.add(footprint.samples, part.profile.cpu_s.unwrap_or(0.0), turnover_at);
        }
    }
    profile.footprint = curve.footprint();
    let mut exchanged = Exchanged::default();
    for part in parts {
        exchanged.add(&part.exchanged);
    }
    Measured { profile, timeline, exchanged }
}

#[cfg(test)]
mod tests {
    use teesched_common::profile::{Footprint, Source};

    use super::*;
    use crate::timeline::tests::holding;

    fn sweeping_100_mib(from: f64, to: f64) -> Measured {
        let turnover = vec![[1.0, 1000.0], [100.0, 1000.0], [101.0, 0.0]];
        let mut profile = Profile {
            cpu_s: Some(to - from),
            peak_resident_mib: Some(100.0),
            syscalls: Some(10),
            footprint: Some(Footprint { samples: 1, turnover }),
            ..Profile::default()
        };
        profile.credit(&["syscalls"], &Source::exact("tracepoint"));
        Measured { profile, timeline: holding(100.0, from, to), ..Measured::default() }
    }

    fn resident_and_turnover_at_150(second_start: f64) -> (u64, u64) {
        let parts =
            [sweeping_100_mib(0.0, 5.0), sweeping_100_mib(second_start, second_start + 5.0)];
        let whole = merge(&[&parts[0], &parts[1]]).profile;
        assert_eq!((whole.syscalls, whole.cpu_s, whole.loads), (Some(20), Some(10.0), None));
        let turnover = whole.footprint.unwrap().turnover_at(150.0).unwrap();
        (whole.peak_resident_mib.unwrap() as u64, turnover.round() as u64)
    }

    #[test]
    fn tasks_that_each_fit_a_memory_overflow_it_only_together() {
        assert_eq!(resident_and_turnover_at_150(0.0), (200, 1000));
        assert_eq!(resident_and_turnover_at_150(5.0), (100, 0));
    }

    #[test]
    fn a_count_that_one_part_lacks_is_a_bound() {
        let whole = merge(&[&sweeping_100_mib(0.0, 1.0), &Measured::default()]).profile;
        assert_eq!((whole.syscalls, whole.sources["syscalls"].lower_bound), (Some(10), true));
    }
}
