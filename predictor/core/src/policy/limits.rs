//! Raising a native job's time and memory for a platform, within that platform's limits.

use super::{Reason, Request};
use crate::model::Prediction;
use crate::sizing;
use crate::workload::Workload;
use teesched_common::decision::Enclave;
use teesched_common::site::Platform;

/// For platforms that set no default of their own.
pub const DEFAULT_TIME_MIN: u32 = 60;
/// A profile's peak is one run's; a default taken from it leaves this much room.
const HEADROOM: f64 = 1.25;
/// Slurm's parser turns down longer limits (`YEAR_MINUTES`), and its two largest values are flags.
const LONGEST_MIN: f64 = 365.0 * 24.0 * 60.0;

#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    /// `None` is no limit.
    pub time_limit_min: Option<u32>,
    pub least_time_min: Option<u32>,
    /// `None` is the whole node.
    pub mem_mib: Option<u64>,
    /// The part of it that is the job's own.
    pub native_mem_mib: Option<u64>,
    pub default_time: bool,
    pub default_mem: bool,
    /// The time was cut to the platform's limit.
    pub capped: bool,
    pub enclave: Option<Enclave>,
}

pub(super) fn raise(
    platform: &Platform,
    request: &Request,
    prediction: &Prediction,
    reasons: &mut Vec<Reason>,
) -> Limits {
    if let Some((cpus, limit)) =
        request.cpus.zip(platform.max_cpus).filter(|(cpus, limit)| cpus > limit)
    {
        reasons.push(Reason::Cpus { cpus, limit });
    }
    let native_mib = request.mem_mib.unwrap_or_else(|| {
        let profiled = request.profile.and_then(|profile| profile.peak_resident_mib).unwrap_or(0.0);
        platform.default_mem_mib().max((profiled * HEADROOM).ceil() as u64)
    });
    let (mem_mib, enclave) = memory(platform, request, native_mib, reasons);

    let minutes = |native_s: f64, factor: f64| {
        let seconds = if request.keep_time {
            native_s
        } else {
            native_s * factor.max(1.0) + prediction.startup_s
        };
        (seconds / 60.0).ceil().max(1.0)
    };
    let limit = platform.max_time_min.map_or(f64::INFINITY, f64::from);
    let shortest_s = request.least_time_s.or_else(|| {
        if request.time_s.is_some() { request.workload().time_s } else { request.native_s() }
    });
    if let Some(expected) =
        shortest_s.map(|s| minutes(s, prediction.slowdown)).filter(|&expected| expected > limit)
    {
        reasons.push(Reason::Time { expected_min: expected, limit_min: limit });
    }
    let native_s = request.time_s.unwrap_or_else(|| {
        let default_s = f64::from(platform.default_time_min.unwrap_or(DEFAULT_TIME_MIN)) * 60.0;
        default_s
            .max(request.native_s().unwrap_or(0.0) * HEADROOM)
            .max(request.least_time_s.unwrap_or(0.0))
    });
    let wanted = minutes(native_s, prediction.high);
    let fit = |minutes: f64| {
        Some(minutes.min(limit)).filter(|m| m.is_finite()).map(|m| m.min(LONGEST_MIN) as u32)
    };
    Limits {
        time_limit_min: fit(wanted),
        least_time_min: request.least_time_s.and_then(|s| fit(minutes(s, prediction.high))),
        mem_mib,
        native_mem_mib: mem_mib.and(Some(native_mib)),
        default_time: request.time_s.is_none(),
        default_mem: request.mem_mib.is_none(),
        capped: wanted > limit,
        enclave,
    }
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
    if whole_node {
        return (None, enclave);
    }
    let total = each_mib
        .max(enclave.as_ref().map_or(0, |enclave| enclave.memory_mib))
        .saturating_add(platform.overhead_mib(each_mib))
        .saturating_mul(launchers.into());
    if let Some(limit) = platform.max_mem_mib.filter(|&limit| total > limit) {
        reasons.push(Reason::Memory { mib: total, limit });
    }
    (Some(total), enclave)
}
