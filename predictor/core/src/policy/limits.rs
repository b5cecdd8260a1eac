//! Raising a native job's time and memory for a platform, within that platform's limits.

use super::grant::{Grant, HEADROOM};
use super::nodes::Node;
use super::rules::Rules;
use super::{Footprint, Placement, Reason, Request};
use crate::model::Prediction;
use teesched_common::decision::Enclave;
use teesched_common::site::Platform;

/// For platforms that set no default of their own.
const DEFAULT_TIME_MIN: u32 = 60;
/// What a job without a time limit is ranked as.
pub const ENDLESS_S: f64 = 24.0 * 3600.0;
/// Slurm's scheduler needs a moment to start even a job that fits at once.
const START_S: f64 = 30.0;
/// Slurm's parser turns down longer limits (`YEAR_MINUTES`), and its two largest values are flags.
const LONGEST_MIN: f64 = 365.0 * 24.0 * 60.0;

#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    /// `None` is no limit.
    pub time_limit_min: Option<u32>,
    pub least_time_min: Option<u32>,
    /// The least time that is of use, if anything gives it.
    expected_min: Option<f64>,
    pub footprint: Footprint,
    /// Of the busiest node, with those that are added to keep within `MaxMemPerCPU`.
    pub cpus: u32,
    /// The most that are added on one node.
    pub added_cpus: u32,
    /// What Slurm must be told to give every node, for its memory to be enough.
    pub least_cpus: Option<u32>,
    /// Over all of the fewest nodes.
    pub all_cpus: u32,
    pub all_mem_mib: Option<u64>,
    /// How many guests or enclave trees may run at once on a node.
    pub launchers: u32,
    /// Of the busiest node. `None` is the whole node.
    pub mem_mib: Option<u64>,
    /// The part of it that is the job's own.
    pub native_mem_mib: Option<u64>,
    /// `mem_mib` for each CPU, where the request was put that way and Slurm allows so much.
    pub mem_per_cpu_mib: Option<u64>,
    /// The job's own memory for each CPU, where Slurm is given a node's total in its place.
    pub native_mem_per_cpu_mib: Option<u64>,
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
    footprint: Footprint,
    reasons: &mut Vec<Reason>,
) -> Limits {
    let grant = Grant::of(platform, request, rules, node, &footprint, reasons);
    grant.check(platform, rules, &footprint, reasons);
    let Grant {
        cpus,
        added_cpus,
        least_cpus,
        all_cpus,
        mem_mib,
        native_mib,
        all_mem_mib,
        per_cpu_mib,
        native_per_cpu_mib,
        enclave,
        ..
    } = grant;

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
        (
            (total / u64::from(all_cpus)).clamp(1, u32::MAX.into()) as u32,
            "your limit on CPU minutes",
        )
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
        footprint,
        cpus,
        added_cpus,
        least_cpus,
        all_cpus,
        all_mem_mib,
        launchers: request.launchers(platform),
        mem_mib,
        mem_per_cpu_mib: per_cpu_mib,
        native_mem_per_cpu_mib: native_per_cpu_mib,
        native_mem_mib: mem_mib.and(Some(native_mib)),
        is_recorded: guest.is_some(),
        default_time: request.time_s.is_none(),
        default_mem: request.mem_mib.is_none(),
        capped: (wanted > limit).then_some(whose),
        enclave,
    }
}
