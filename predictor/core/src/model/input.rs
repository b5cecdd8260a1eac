//! The model's input: the profile of a small sample, scaled to the size, CPUs and time of the job.
//!
//! Rates follow the job's pace, but for what is paid once. Curves are stretched with the memory.

use serde::{Deserialize, Serialize};

use super::growth::{FIXED_FORKS, Growth};
use super::pace::{Pace, active_s};
use super::signals::{Signals, extent, figure};
use super::target::Target;
use super::warning::Warning;
use teesched_common::profile::{BySize, COUNTER, Footprint, Profile, TLB_REACH_MIB};
use teesched_common::site::Platform;
use teesched_common::workload::Workload;

/// People ask for more memory than a job uses. Up to this factor, a request is the same job.
const HEADROOM: f64 = 1.25;
/// What a miss that the sample did not have adds to the native time. Lutsch et al.'s random reads
/// of 256 MiB take this long, and so does a cache line at the 6 GB/s of one core.
const MISS_S: f64 = 10e-9;
/// What a serial load adds in an enclave: five cycles at 3 GHz.
const SERIAL_LOAD_S: f64 = 5.0 / 3e9;
const MIB: f64 = 1_048_576.0;

/// The job over the profiled run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    pub memory: f64,
    pub cpus: f64,
    pub time: f64,
    /// The least and the most that the job's pace may be, over the one that was assumed.
    pub paces: [f64; 2],
}

impl Default for Scale {
    fn default() -> Self {
        Self { memory: 1.0, cpus: 1.0, time: 1.0, paces: [1.0; 2] }
    }
}

impl Scale {
    /// How far the job is from the sample. Memory counts most: the training rows were scaled in
    /// CPUs and time too, so their errors allow for that.
    pub fn distance(&self) -> f64 {
        self.memory.ln().abs() + 0.1 * (self.cpus.ln().abs() + self.time.ln().abs())
    }

    pub fn warning(&self) -> Option<Warning> {
        let Self { memory, cpus, time, .. } = *self;
        let change = memory.ln().abs() + cpus.ln().abs() + 0.25 * time.ln().abs();
        (change > 0.1).then_some(Warning::Scaled { memory, cpus, time })
    }
}

/// A workload on one platform, ready for the model.
#[derive(Debug, Clone, Copy)]
pub struct Input {
    pub target: Target,
    pub signals: Signals,
    pub scale: Scale,
    /// The sample was stretched to fill `--mem`, and nothing shows that the job will.
    pub is_stretched: bool,
}

impl Input {
    pub fn new(platform: &Platform, workload: &Workload) -> Self {
        let workload = &workload.or_as_recorded();
        let profile = workload.profile;
        let cpus = workload.cpus.filter(|cpus| *cpus > 0).map(f64::from);
        let sampled_threads = profile.and_then(Profile::working_threads).map(f64::from);
        let threads = cpus.or(sampled_threads);
        let sampled_mib = extent(profile.and_then(|p| p.peak_resident_mib));
        let sampled_s = extent(profile.and_then(Profile::quiet_s));
        let ratio = |job: Option<f64>, run: Option<f64>| job.zip(run).map_or(1.0, |(j, r)| j / r);
        let most_work = extent(workload.time_s).map_or(f64::INFINITY, |job_s| {
            ratio(Some(job_s), profile.and_then(active_s))
                * ratio(threads, sampled_threads).max(1.0)
        });
        let most_mib =
            profile.and_then(|profile| Growth { profile, work: most_work }.most_resident_mib());
        let resident_mib = match (extent(workload.mem_mib), sampled_mib) {
            (Some(asked), Some(used)) => {
                Some((asked / HEADROOM).min(most_mib.unwrap_or(asked)).max(used).min(asked))
            }
            (asked, used) => asked.or(used).or(extent(Some(platform.default_mem_mib() as f64))),
        };
        let memory = ratio(resident_mib, sampled_mib);
        // A job cannot fill more memory than its sample in the sample's time.
        let grown_s = sampled_s.map(|s| s * memory.max(1.0));
        let native_s = extent(workload.time_s).or(extent(grown_s));
        let mut scale = Scale {
            memory,
            cpus: ratio(threads, sampled_threads),
            time: ratio(native_s, sampled_s),
            ..Scale::default()
        };
        let target = Target::new(&platform.into(), threads.unwrap_or(1.0));
        let mut signals = Signals { threads, resident_mib, native_s, ..Signals::default() };
        if let Some(profile) = profile {
            let lines = misses(profile, profile.line_misses.as_ref(), target.llc_mib, memory);
            let pace = Pace::on(signals.threads(), profile, lines);
            scale.paces = [pace.least / pace.work, pace.most / pace.work];
            signals = scaled(profile, &signals, &target, memory, pace);
        }
        // Other CPUs can lose far less to the mitigation than an enclave's. The count holds for all.
        if platform.tee.is_enclave() && profile.is_some_and(|p| is_foreign(p, platform)) {
            let loads = signals.per_second(signals.native_serial_loads).unwrap_or(0.0);
            let counted = SERIAL_LOAD_S * loads / signals.busy().unwrap_or(1.0).max(1.0);
            let raised = |ratio: f64| if counted > 0.0 { ratio.max(1.0 + counted) } else { ratio };
            signals.native_ssbd_slowdown = signals.native_ssbd_slowdown.map(raised);
        }
        Self { target, signals, scale, is_stretched: memory > 1.0 && most_mib.is_none() }
    }
}

/// Whether the profile was taken on another kind of CPU than the platform's. Only Intel's have SGX.
pub(super) fn is_foreign(profile: &Profile, platform: &Platform) -> bool {
    profile.machine.cpu.as_deref().is_some_and(|probed| match platform.cpu.as_deref() {
        Some(own) => !own.contains(probed) && !probed.contains(own),
        None => platform.tee.is_enclave() && probed.contains("AMD"),
    })
}

fn scaled(
    profile: &Profile,
    request: &Signals,
    target: &Target,
    memory: f64,
    pace: Pace,
) -> Signals {
    // A count means nothing without the time it was counted over.
    let longer = request.native_s.zip(active_s(profile)).map(|(job_s, sample_s)| job_s / sample_s);
    let growth = longer.map(|longer| Growth { profile, work: pace.work * longer });
    let seconds = |value: Option<f64>| Some(figure(value)? * growth?.work);
    let count = |key, value: Option<u64>| Some(growth?.total(&[key], value? as f64, 0.0));
    let per_page = |key, value: Option<f64>| Some(growth?.per_page(key, value?, memory));
    let from_hardware = |key, value| {
        count(key, value).filter(|_| profile.sources.get(key).is_none_or(|s| s.from != COUNTER))
    };

    let bound = profile.is_lower_bound("syscalls");
    let syscalls = count("syscalls", profile.syscalls);
    let faults = per_page("minor_faults", profile.minor_faults.map(|n| n as f64));
    // Time in the kernel grows as the entries to it do, and many of those are paid once.
    let by_entries = || {
        let sampled = extent(Some(profile.syscalls? as f64 + profile.minor_faults? as f64))?;
        Some(figure(profile.system_s)? * (syscalls? + faults?) / sampled).filter(|_| !bound)
    };
    // The processes that are alive together count as start-up.
    let first_forks = profile.peak_processes.unwrap_or(1).saturating_sub(1) as f64;
    let forks = growth.zip(profile.forks).map(|(growth, forks)| {
        let total = growth.total(&["forks"], forks as f64, FIXED_FORKS.max(first_forks));
        (total - first_forks).max(0.0)
    });
    let io_mib = || Some(growth?.io_bytes(memory)? / MIB);
    let turnover = |size_mib: f64| {
        Some(envelope(profile.footprint.as_ref()?, size_mib / memory)? * pace.work / pace.busy)
    };
    let misses = |curve: &Option<BySize>, size_mib: f64| {
        Some(misses(profile, curve.as_ref(), size_mib, memory)? * growth?.work)
    };
    // An enclave that outgrows the EPC is paged out while it is built, so a first touch misses too.
    let first_touches = profile.first_touches.map(|pages| pages as f64);
    let first_touches =
        per_page("first_touches", first_touches.or_else(|| growth?.resident_pages()));
    let epc_misses = target.epc_mib.and_then(|mib| misses(&profile.page_misses, mib));

    Signals {
        native_cpu_s: seconds(profile.cpu_s)
            .map(|s| s * pace.busy / pace.work)
            .filter(|_| profile.peak_threads.is_some()),
        native_threads: profile.working_threads().map(f64::from),
        native_system_s: by_entries().or(seconds(profile.system_s)),
        native_syscalls: syscalls.filter(|_| !bound),
        native_syscalls_min: syscalls.filter(|_| bound),
        native_voluntary_switches: count("voluntary_switches", profile.voluntary_switches),
        native_minor_faults: faults,
        native_forks: forks,
        native_io_mib: io_mib(),
        native_instructions: count("instructions", profile.instructions),
        native_loads: count("loads", profile.loads),
        native_mem_accesses: count("mem_accesses", profile.mem_accesses),
        native_llc_misses: from_hardware("llc_misses", profile.llc_misses),
        native_dtlb_misses: from_hardware("dtlb_misses", profile.dtlb_misses),
        native_epc_misses: epc_misses.map(|again| again + first_touches.unwrap_or(0.0)),
        native_tlb_misses: misses(&profile.page_misses, TLB_REACH_MIB),
        native_cache_misses: misses(&profile.line_misses, target.llc_mib),
        native_serial_loads: count("serial_loads", profile.serial_loads),
        native_epc_turnover: target.epc_mib.and_then(turnover),
        native_cache_turnover: turnover(target.llc_mib),
        native_ssbd_slowdown: extent(profile.probe.as_ref().and_then(|probe| probe.ssbd_ratio)),
        ..*request
    }
}

/// The misses at this size in the sample's time, if it had `memory` times its memory. New misses
/// take time of their own, so only so many fit.
fn misses(profile: &Profile, curve: Option<&BySize>, size_mib: f64, memory: f64) -> Option<f64> {
    let (curve, cpu_s) = (curve?, extent(profile.cpu_s).or(extent(profile.quiet_s()))?);
    let (own, all) = (figure(curve.at(size_mib))?, figure(curve.at(size_mib / memory))?);
    let new = (all - own).max(0.0);
    Some(all.min(own) + new / (1.0 + new * MISS_S / cpu_s))
}

/// The highest turnover at this size or any larger one. Sampling noise can leave a curve rising,
/// and a larger job must not come out cheaper for it.
fn envelope(footprint: &Footprint, size_mib: f64) -> Option<f64> {
    let larger = footprint.turnover.iter().rev().take_while(|[size, _]| *size >= size_mib);
    let higher = |most: f64, [_, rate]: &[f64; 2]| if *rate > most { *rate } else { most };
    figure(Some(larger.fold(footprint.turnover_at(size_mib)?, higher)))
}
