//! Raising a native job's time and memory for a platform, within that platform's limits.

use super::rules::Rules;
use super::{Placement, Reason, Request};
use crate::model::Prediction;
use teesched_common::decision::Enclave;
use teesched_common::sealed::Header;
use teesched_common::site::Platform;
use teesched_common::sizing;
use teesched_common::workload::Workload;

/// For platforms that set no default of their own.
const DEFAULT_TIME_MIN: u32 = 60;
/// What a job without a time limit is ranked as.
pub const ENDLESS_S: f64 = 24.0 * 3600.0;
/// Slurm's scheduler needs a moment to start even a job that fits at once.
const START_S: f64 = 30.0;
/// A profile's peak is one run's; a default taken from it leaves this much room.
const HEADROOM: f64 = 1.25;
/// The least memory that a recorded job is given, since a small one's files need room too.
const LEAST_MIB: u64 = 128;
/// Slurm's parser turns down longer limits (`YEAR_MINUTES`), and its two largest values are flags.
const LONGEST_MIN: f64 = 365.0 * 24.0 * 60.0;

/// A platform's largest node, as far as it is known.
#[derive(Debug, Clone, Copy)]
pub(super) struct Node {
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    /// `None` is no limit.
    pub time_limit_min: Option<u32>,
    pub least_time_min: Option<u32>,
    /// The least time that is of use, if anything gives it.
    expected_min: Option<f64>,
    /// With those that are added to keep within `MaxMemPerCPU`.
    pub cpus: u32,
    pub added_cpus: u32,
    /// How many guests or enclave trees may run at once.
    pub launchers: u32,
    /// `None` is the whole node.
    pub mem_mib: Option<u64>,
    /// The part of it that is the job's own.
    pub native_mem_mib: Option<u64>,
    /// `mem_mib` for each CPU, where the request was put that way and Slurm allows so much.
    pub mem_per_cpu_mib: Option<u64>,
    /// Whether the defaults come from a recording of the job.
    pub is_recorded: bool,
    pub default_time: bool,
    pub default_mem: bool,
    /// What the time was cut to.
    pub capped: Option<&'static str>,
    pub enclave: Option<Enclave>,
}

impl Limits {
    /// The platform's own GRES that the job takes.
    pub fn gres<'a>(&self, platform: &'a Platform) -> impl Iterator<Item = (&'a str, u64)> {
        let launchers = u64::from(self.launchers);
        let epc_mib = self.enclave.as_ref().map(|enclave| {
            enclave.epc_mib.saturating_mul(launchers).min(platform.epc_mib().unwrap_or(u64::MAX))
        });
        let slots = platform.key_slot_gres.as_deref().zip(Some(launchers));
        slots.into_iter().chain(platform.epc_gres.as_deref().zip(epc_mib))
    }

    /// Slurm drops a job once its time limit no longer fits before its deadline. With a least
    /// time, it shortens the limit instead.
    pub(super) fn meet_deadline(
        &mut self,
        job: &Placement,
        wait_s: f64,
        reasons: &mut Vec<Reason>,
    ) {
        let Some(deadline_s) = job.deadline_s else { return };
        let left_min = ((deadline_s - job.begin_s - START_S) / 60.0).floor().max(0.0);
        let expected_min = self.expected_min.unwrap_or(1.0);
        let limit_min = self.time_limit_min.map_or(f64::INFINITY, f64::from);
        if expected_min > left_min {
            reasons.push(Reason::Deadline { expected_min, left_min });
        } else if 2.0 * (limit_min + wait_s / 60.0) > left_min {
            // Backfill may cut a job to its least time, so one of unknown length keeps half.
            let least_min = self.expected_min.unwrap_or((limit_min.min(left_min) / 2.0).ceil());
            self.least_time_min = Some(least_min.min(limit_min).min(LONGEST_MIN) as u32);
            if limit_min > left_min {
                self.time_limit_min = Some(left_min.min(LONGEST_MIN) as u32);
                self.capped = Some("--deadline");
            }
        }
    }
}

/// The native time that the job's limit is sized for.
pub(super) fn native_s(platform: &Platform, request: &Request) -> f64 {
    request.time_s.unwrap_or_else(|| {
        let default_min = platform.default_time_min.unwrap_or(DEFAULT_TIME_MIN);
        let default_s = request.recorded_s().unwrap_or(f64::from(default_min) * 60.0);
        default_s
            .max(request.native_s().unwrap_or(0.0) * HEADROOM)
            .max(request.least_time_s.unwrap_or(0.0))
    })
}

pub(super) fn raise(
    platform: &Platform,
    request: &Request,
    prediction: &Prediction,
    rules: &Rules,
    node: Node,
    reasons: &mut Vec<Reason>,
) -> Limits {
    let own_cpus = request.cpus.unwrap_or(1).max(1);
    let native_mib = request.mem_mib.unwrap_or_else(|| {
        let profiled = request.profile.and_then(|profile| profile.peak_resident_mib).unwrap_or(0.0);
        let by_cpu = rules.memory.default_per_cpu_mib.unwrap_or(0).saturating_mul(own_cpus.into());
        let slurms = by_cpu.max(rules.memory.default_per_node_mib.unwrap_or(0));
        let slurms = fitting_mib(platform, request, slurms, most_mib(platform, rules, node));
        let usual = platform.default_mem_mib().max(slurms);
        let is_recorded = request.workload().recording().is_some() && profiled > 0.0;
        let least = if is_recorded { LEAST_MIB } else { usual };
        least.max((profiled * HEADROOM).ceil() as u64)
    });
    let (mem_mib, enclave) = memory(platform, request, native_mib, reasons);
    // Past MaxMemPerCPU, Slurm would multiply each task's CPUs. A total needs only a few more.
    let per_cpu_mib = mem_mib.map(|mib| mib.div_ceil(own_cpus.into()));
    let most_per_cpu = rules.memory.max_per_cpu_mib.filter(|&most| per_cpu_mib > Some(most));
    let cpus = mem_mib
        .zip(most_per_cpu)
        .map_or(own_cpus, |(mib, most)| mib.div_ceil(most.max(1)).try_into().unwrap_or(u32::MAX));
    if let Some(limit) = platform.max_cpus.filter(|&limit| cpus > limit) {
        reasons.push(match most_per_cpu.filter(|_| own_cpus <= limit) {
            Some(most) => {
                Reason::Memory { mib: mem_mib.unwrap_or(0), limit: most * u64::from(limit) }
            }
            None => Reason::Cpus { cpus: own_cpus, limit },
        });
    }

    let keeps_time =
        request.keep_time && (request.time_s.is_some() || request.recorded_s().is_none());
    let teardown_s = platform.teardown_s(mem_mib.or(platform.max_mem_mib).unwrap_or(0));
    let minutes = |native_s: f64, factor: f64| {
        let seconds = if keeps_time {
            native_s
        } else {
            native_s * factor.max(1.0) + prediction.startup_s + teardown_s
        };
        (seconds / 60.0).ceil().max(1.0)
    };
    let by_cpus = rules.cpu_min.map(|total| {
        ((total / u64::from(cpus)).clamp(1, u32::MAX.into()) as u32, "your limit on CPU minutes")
    });
    let (limit, whose) = (rules.time.into_iter().chain(by_cpus).min_by_key(|(limit, _)| *limit))
        .map_or((f64::INFINITY, ""), |(limit, whose)| (f64::from(limit), whose));
    let shortest_s = request.least_time_s.or_else(|| {
        if request.time_s.is_some() { request.workload().time_s } else { request.native_s() }
    });
    let expected_min = shortest_s.map(|s| minutes(s, prediction.slowdown));
    if let Some(expected) = expected_min.filter(|&expected| expected > limit) {
        reasons.push(Reason::Time { expected_min: expected, limit_min: limit, whose });
    }
    // Where a job was recorded, its time is known, whatever share of it the slowdown has.
    let guest = request.workload().recording().and_then(|run| run.guest.as_ref());
    let is_known = request.time_s.is_none() && guest.is_some_and(|g| g.platform == platform.name);
    let factor = if is_known { prediction.slowdown } else { prediction.high };
    let wanted = minutes(native_s(platform, request), factor);
    let fit = |minutes: f64| {
        Some(minutes.min(limit)).filter(|m| m.is_finite()).map(|m| m.min(LONGEST_MIN) as u32)
    };
    Limits {
        time_limit_min: fit(wanted),
        least_time_min: request.least_time_s.and_then(|s| fit(minutes(s, prediction.high))),
        expected_min,
        cpus,
        added_cpus: cpus - own_cpus,
        launchers: request.launchers(platform),
        mem_mib,
        mem_per_cpu_mib: request
            .mem_per_cpu_mib
            .and(per_cpu_mib)
            .filter(|_| most_per_cpu.is_none()),
        native_mem_mib: mem_mib.and(Some(native_mib)),
        is_recorded: guest.is_some(),
        default_time: request.time_s.is_none(),
        default_mem: request.mem_mib.is_none(),
        capped: (wanted > limit).then_some(whose),
        enclave,
    }
}

/// The most memory that Slurm would give a job, with the platform's share.
fn most_mib(platform: &Platform, rules: &Rules, node: Node) -> Option<u64> {
    let by_cpus = rules.memory.max_per_cpu_mib.zip(node.cpus);
    let by_cpus = by_cpus.map(|(mib, cpus)| mib.saturating_mul(cpus.into()));
    [platform.max_mem_mib, node.mem_mib, by_cpus].into_iter().flatten().min()
}

/// As much of a default as leaves room for the platform's share. It is often a whole node's worth.
fn fitting_mib(platform: &Platform, request: &Request, default: u64, most: Option<u64>) -> u64 {
    let fits = |mib| most.is_none() || memory(platform, request, mib, &mut Vec::new()).0 <= most;
    let (mut low, mut high) = (if fits(default) { default } else { 0 }, default);
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if fits(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}

fn memory(
    platform: &Platform,
    request: &Request,
    native_mib: u64,
    reasons: &mut Vec<Reason>,
) -> (Option<u64>, Option<Enclave>) {
    let launchers = request.launchers(platform);
    let whole_node = native_mib == 0;
    let each_mib = native_mib.div_ceil(launchers.into());
    let one_task = Workload {
        mem_mib: match request.mem_mib {
            None if request.profile.is_some() => None,
            Some(0) => None,
            _ => Some(each_mib as f64),
        },
        cpus: request.cpus.map(|cpus| cpus.div_ceil(launchers)),
        ..request.workload()
    };
    let enclave = sizing::enclave(platform, &one_task);
    let limit = sizing::largest_mib(platform);
    if let Some(mib) = enclave.as_ref().map(|enclave| enclave.size_mib).filter(|mib| *mib > limit) {
        reasons.push(Reason::Enclave { mib, limit });
    }
    if whole_node {
        return (None, enclave);
    }
    let input_mib = request.bundle.map_or(0, Header::memory_mib);
    let total = each_mib
        .max(enclave.as_ref().map_or(0, |enclave| enclave.memory_mib))
        .saturating_add(input_mib)
        .saturating_add(platform.overhead_mib(each_mib.saturating_add(input_mib)))
        .saturating_mul(launchers.into());
    if let Some(limit) = platform.max_mem_mib.filter(|&limit| total > limit) {
        reasons.push(Reason::Memory { mib: total, limit });
    }
    (Some(total), enclave)
}
