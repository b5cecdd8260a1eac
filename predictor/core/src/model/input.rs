//! The model's input: the profile of a small sample, scaled to the size, CPUs and time of the job.
//!
//! Rates per busy CPU are kept. The footprint curve is stretched with the memory.

use super::signals::{Signals, extent, figure};
use super::target::Target;
use super::warning::Warning;
use crate::workload::Workload;
use teesched_common::profile::{Footprint, Profile};
use teesched_common::site::Platform;

/// People ask for more memory than a job uses. Up to this factor, a request is the same job.
const HEADROOM: f64 = 1.25;
const PAGES_PER_MIB: f64 = 256.0;
const MIB: f64 = 1_048_576.0;

/// The job over the profiled run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scale {
    pub memory: f64,
    pub cpus: f64,
    pub time: f64,
}

impl Scale {
    pub const SAME: Self = Self { memory: 1.0, cpus: 1.0, time: 1.0 };

    /// How far the job is from the sample. Time counts least: a request gives only a limit.
    pub fn distance(&self) -> f64 {
        self.memory.ln().abs() + self.cpus.ln().abs() + 0.25 * self.time.ln().abs()
    }

    pub fn warning(&self) -> Option<Warning> {
        let Self { memory, cpus, time } = *self;
        (self.distance() > 0.1).then_some(Warning::Scaled { memory, cpus, time })
    }
}

/// A workload on one platform, ready for the model.
#[derive(Debug, Clone, Copy)]
pub struct Input {
    pub target: Target,
    pub signals: Signals,
    pub scale: Scale,
}

impl Input {
    pub fn new(platform: &Platform, workload: &Workload) -> Self {
        let profile = workload.profile;
        let cpus = workload.cpus.filter(|cpus| *cpus > 0).map(f64::from);
        let sampled_threads = profile.and_then(threads);
        let threads = cpus.or(sampled_threads);
        let sampled_mib = extent(profile.and_then(|p| p.peak_resident_mib));
        let resident_mib = match (extent(workload.mem_mib), sampled_mib) {
            (Some(asked), Some(used)) => Some((asked / HEADROOM).max(used).min(asked)),
            (asked, used) => asked.or(used).or(extent(Some(platform.default_mem_mib() as f64))),
        };
        let sampled_s = extent(profile.and_then(|p| p.elapsed_s));
        let ratio = |job: Option<f64>, run: Option<f64>| job.zip(run).map_or(1.0, |(j, r)| j / r);
        // A job cannot fill more memory than its sample in the sample's time.
        let grown_s = sampled_s.map(|s| s * ratio(resident_mib, sampled_mib).max(1.0));
        let native_s = extent(workload.time_s).or(extent(grown_s));
        let scale = Scale {
            memory: ratio(resident_mib, sampled_mib),
            cpus: ratio(threads, sampled_threads),
            time: ratio(native_s, sampled_s),
        };
        let target = Target::new(&platform.into(), threads.unwrap_or(1.0));
        let request = Signals { threads, resident_mib, native_s, ..Signals::default() };
        let signals = profile.map_or(request, |profile| scaled(profile, &request, &target, scale));
        Self { target, signals, scale }
    }
}

/// The threads that could run at once.
fn threads(profile: &Profile) -> Option<f64> {
    let cpus = profile.machine.cpus.map_or(f64::INFINITY, f64::from);
    let busy = || Some((figure(profile.cpu_s)? / extent(profile.elapsed_s)?).ceil());
    Some(profile.peak_threads.map(|n| n as f64).or_else(busy)?.min(cpus).clamp(1.0, 65_536.0))
}

fn scaled(profile: &Profile, request: &Signals, target: &Target, scale: Scale) -> Signals {
    let elapsed = extent(profile.elapsed_s);
    let busy = figure(profile.cpu_s).zip(elapsed).map(|(cpu, wall)| cpu / wall);
    let more_cpus = match busy {
        _ if scale.cpus >= 1.0 => scale.cpus,
        Some(busy) if busy > 0.0 => (request.threads() / busy).min(1.0),
        _ => scale.cpus,
    };
    // A count means nothing without the time it was counted over.
    let work = elapsed.map(|_| more_cpus * scale.time);
    let total = |value: Option<f64>| Some(figure(value)? * work?);
    let count = |value: Option<u64>| total(value.map(|n| n as f64));

    let bound = profile.sources.get("syscalls").is_some_and(|source| source.lower_bound);
    // One thread never waits for another, which says nothing about many.
    let alone = scale.cpus > 1.0 && threads(profile) == Some(1.0);
    let first_processes = profile.peak_processes.unwrap_or(1).saturating_sub(1);
    // Each resident page is touched for the first time once, however long the job runs.
    let faults = profile.minor_faults.zip(work).map(|(faults, work)| {
        let pages = extent(profile.peak_resident_mib).unwrap_or(0.0) * PAGES_PER_MIB;
        let first = pages.min(faults as f64);
        first * scale.memory + (faults as f64 - first) * work
    });
    let bytes = profile.read_bytes.zip(profile.written_bytes).map(|(r, w)| r as f64 + w as f64);
    let turnover = |size_mib: f64| envelope(profile.footprint.as_ref()?, size_mib / scale.memory);

    Signals {
        native_cpu_s: total(profile.cpu_s).filter(|_| !alone && profile.peak_threads.is_some()),
        native_system_s: total(profile.system_s),
        native_syscalls: count(profile.syscalls).filter(|_| !bound),
        native_syscalls_min: count(profile.syscalls).filter(|_| bound),
        native_voluntary_switches: count(profile.voluntary_switches).filter(|_| !alone),
        native_minor_faults: faults,
        native_forks: count(profile.forks.map(|forks| forks.saturating_sub(first_processes))),
        native_io_mib: total(bytes.map(|bytes| bytes / MIB)),
        native_instructions: count(profile.instructions),
        native_loads: count(profile.loads),
        native_mem_accesses: count(profile.mem_accesses),
        native_llc_misses: count(profile.llc_misses),
        native_dtlb_misses: count(profile.dtlb_misses),
        native_epc_turnover: target.epc_mib.and_then(turnover),
        native_cache_turnover: turnover(target.llc_mib),
        native_ssbd_slowdown: extent(profile.probe.as_ref().and_then(|probe| probe.ssbd_ratio)),
        ..*request
    }
}

/// The highest turnover at this size or any larger one. Sampling noise can leave a curve rising,
/// and a larger job must not come out cheaper for it.
fn envelope(footprint: &Footprint, size_mib: f64) -> Option<f64> {
    let larger = footprint.turnover.iter().rev().take_while(|[size, _]| *size >= size_mib);
    let higher = |most: f64, [_, rate]: &[f64; 2]| if *rate > most { *rate } else { most };
    figure(Some(larger.fold(footprint.turnover_at(size_mib)?, higher)))
}
