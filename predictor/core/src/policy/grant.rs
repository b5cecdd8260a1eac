//! The memory that a job needs on a platform, and the CPUs that must come with it.

use teesched_common::decision::Enclave;
use teesched_common::sealed::Header;
use teesched_common::site::Platform;
use teesched_common::sizing;
use teesched_common::workload::Workload;

use super::nodes::Node;
use super::rules::Rules;
use super::{Footprint, Reason, Request, share};

/// A profile's peak is one run's; a default taken from it leaves this much room.
pub(super) const HEADROOM: f64 = 1.25;
/// The least memory that a recorded job is given, since a small one's files need room too.
const LEAST_MIB: u64 = 128;

/// [`super::Limits`] describes the fields.
pub(super) struct Grant {
    pub cpus: u32,
    pub added_cpus: u32,
    pub least_cpus: Option<u32>,
    pub all_cpus: u32,
    pub mem_mib: Option<u64>,
    pub native_mib: u64,
    pub all_mem_mib: Option<u64>,
    pub per_cpu_mib: Option<u64>,
    pub native_per_cpu_mib: Option<u64>,
    pub enclave: Option<Enclave>,
    own_cpus: u32,
}

impl Grant {
    pub fn of(
        platform: &Platform,
        request: &Request,
        rules: &Rules,
        node: Node,
        footprint: &Footprint,
        reasons: &mut Vec<Reason>,
    ) -> Self {
        let (spread, max_per_cpu) = (footprint.spread, rules.memory.max_per_cpu_mib);
        let (own_cpus, is_alone) = (request.cpus.unwrap_or(1).max(1), spread.most_nodes == 1);
        let by_default = || {
            let (mib, per_cpu) = default_mib(platform, request, rules, node, own_cpus);
            (mib, per_cpu.filter(|_| !is_alone))
        };
        let (native_mib, native_per_cpu) =
            request.mem_mib.map_or_else(by_default, |mib| (mib, request.mem_per_cpu_mib));
        let native_per_cpu = native_per_cpu.filter(|&mib| mib > 0);
        let shared = native_per_cpu.filter(|_| !is_alone).map(|mib| {
            (mib, share::choose(platform, request, footprint, mib, node.mem_mib, max_per_cpu))
        });
        let times = |mib: u64, count: u32| mib.saturating_mul(count.into());
        let native_mib = shared.as_ref().map_or(native_mib, |(mib, share)| times(*mib, share.cpus));
        let (total, enclave) = memory(platform, request, native_mib, reasons);
        let rate = shared.and_then(|(_, share)| Some((share.rate?, share.cpus)));
        let mem_mib = rate.map(|(rate, cpus)| times(rate.mib, cpus)).or(total);

        // Past MaxMemPerCPU, Slurm would multiply each task's CPUs. A total needs only a few more.
        let needed = (mem_mib.zip(max_per_cpu).filter(|_| rate.is_none()))
            .map(|(mib, most)| mib.div_ceil(most.max(1)).try_into().unwrap_or(u32::MAX))
            .filter(|&cpus| cpus > spread.least_cpus);
        let per_cpu_mib = match rate {
            Some((rate, _)) => Some(rate.mib),
            None if is_alone && needed.is_none() => {
                native_per_cpu.and(mem_mib).map(|mib| mib.div_ceil(own_cpus.into()))
            }
            None => None,
        };
        // A rate holds only if no node gets fewer CPUs than it was worked out for.
        let assumed = rate.map(|(rate, _)| rate.least_cpus).filter(|&cpus| {
            cpus > spread.least_cpus || !(footprint.is_bounded || request.exclusive)
        });
        let all_cpus = spread.all_cpus.max(needed.unwrap_or(0).saturating_mul(spread.fewest_nodes));
        Self {
            cpus: own_cpus.max(needed.unwrap_or(0)),
            added_cpus: needed.map_or(0, |cpus| cpus - spread.least_cpus),
            least_cpus: needed.or(assumed),
            all_cpus,
            mem_mib,
            native_mib,
            all_mem_mib: (rate.map(|(rate, _)| times(rate.mib, all_cpus)))
                .or(mem_mib.map(|mib| times(mib, spread.fewest_nodes))),
            per_cpu_mib,
            native_per_cpu_mib: native_per_cpu.filter(|_| per_cpu_mib.is_none()),
            enclave,
            own_cpus,
        }
    }

    /// Against the platform's limits on a node, and Slurm's on the whole job.
    pub fn check(
        &self,
        platform: &Platform,
        rules: &Rules,
        footprint: &Footprint,
        reasons: &mut Vec<Reason>,
    ) {
        let (mib, spread) = (self.mem_mib.unwrap_or(0), footprint.spread);
        if let Some(limit) = platform.max_mem_mib.filter(|&limit| mib > limit) {
            reasons.push(Reason::Memory { mib, limit });
        }
        // Every node gets what the busiest may need, which must not take the job to twice its CPUs.
        let is_uneven = spread.least_cpus < spread.most_cpus && self.native_per_cpu_mib.is_some();
        let over = platform.max_cpus.filter(|&limit| self.cpus > limit);
        let is_too_much = over.is_some() || self.all_cpus > spread.all_cpus.saturating_mul(2);
        if is_uneven && self.added_cpus > 0 && is_too_much {
            reasons.push(Reason::Uneven { cpus: self.cpus });
        } else if let Some(limit) = over {
            reasons.push(match rules.memory.max_per_cpu_mib.filter(|_| self.own_cpus <= limit) {
                Some(most) => Reason::Memory { mib, limit: most.saturating_mul(limit.into()) },
                None => Reason::Cpus { cpus: self.own_cpus, limit },
            });
        }
        if let Some((limit, whose)) = rules.cpus.filter(|(limit, _)| self.all_cpus > *limit) {
            reasons.push(Reason::AllCpus { cpus: self.all_cpus, limit, whose });
        }
        let mib = self.all_mem_mib.unwrap_or(0);
        if let Some((limit, whose)) = rules.mem_mib.filter(|(limit, _)| mib > *limit) {
            reasons.push(Reason::AllMemory { mib, limit, whose });
        }
    }
}

/// For a job that gives no memory: that of a node with `cpus`, and of each if `DefMemPerCPU` sets it.
fn default_mib(
    platform: &Platform,
    request: &Request,
    rules: &Rules,
    node: Node,
    cpus: u32,
) -> (u64, Option<u64>) {
    let profiled = request.profile.and_then(|profile| profile.peak_resident_mib).unwrap_or(0.0);
    let by_cpu = rules.memory.default_per_cpu_mib.unwrap_or(0).saturating_mul(cpus.into());
    let by_node = rules.memory.default_per_node_mib.unwrap_or(0);
    let slurms = fitting_mib(platform, request, by_cpu.max(by_node), node.mem_mib);
    let usual = platform.default_mem_mib().max(slurms);
    let is_recorded = request.workload().recording().is_some() && profiled > 0.0;
    let least = if is_recorded { LEAST_MIB } else { usual };
    let mib = least.max((profiled * HEADROOM).ceil() as u64);
    (mib, (mib == slurms && by_cpu > by_node).then(|| mib / u64::from(cpus)))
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
    (Some(total), enclave)
}
