//! How to ask Slurm for memory, where a job on several nodes has so much for each CPU.
//!
//! Each node needs a whole overhead, however few of the CPUs it gets. Slurm takes only one figure,
//! for each CPU or for each node. The first must suit the smallest share and the second the largest.

use teesched_common::site::Platform;

use super::{Footprint, Request};

/// More CPUs than a node has.
const MAX_CPUS: usize = 1 << 12;

pub(super) struct Share {
    /// The CPUs of the node that the job's memory is stated for.
    pub cpus: u32,
    /// `None` where every node is given that node's memory.
    pub rate: Option<Rate>,
}

/// Memory for each CPU, which is enough on a node with the least CPUs or more.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub mib: u64,
    pub least_cpus: u32,
}

/// The figure that keeps Slurm's own layout and takes less in all.
pub(super) fn choose(
    platform: &Platform,
    request: &Request,
    footprint: &Footprint,
    native_mib: u64,
    node_mib: Option<u64>,
    max_per_cpu_mib: Option<u64>,
) -> Share {
    let spread = footprint.spread;
    let (busiest, launchers) = (request.cpus.unwrap_or(1).max(1), request.launchers(platform));
    let rate_on = |least_cpus: u32| {
        let each = if launchers > 1 { (busiest / launchers).max(1) } else { least_cpus };
        let overhead = platform.overhead_mib(native_mib.saturating_mul(each.into()));
        Rate { mib: native_mib.saturating_add(overhead.div_ceil(each.into())), least_cpus }
    };
    let for_node = Share { cpus: spread.most_cpus, rate: None };
    // Where MaxMemPerCPU forbids the smallest share's rate, a task or two move to that node.
    let shares = spread.least_cpus..=spread.least_cpus.max(spread.all_cpus / spread.most_nodes);
    let is_allowed = |rate: &Rate| max_per_cpu_mib.is_none_or(|most| rate.mib <= most);
    let Some(rate) = shares.take(MAX_CPUS).map(rate_on).find(is_allowed) else { return for_node };

    let (most_mib, total) =
        (node_mib.unwrap_or(u64::MAX), |mib: u64, n: u32| mib.saturating_mul(n.into()));
    let node_total = total(rate_on(spread.most_cpus).mib, spread.most_cpus);
    let fits = node_total <= most_mib
        && max_per_cpu_mib.is_none_or(|most| node_total <= total(most, spread.least_cpus));
    let is_better = total(node_total, spread.most_nodes) < total(rate.mib, spread.all_cpus)
        || total(rate.mib, busiest) > most_mib;
    if footprint.is_bounded && spread.least_cpus < spread.most_cpus && fits && is_better {
        return for_node;
    }
    let room = u32::try_from(most_mib / rate.mib.max(1)).unwrap_or(u32::MAX);
    Share { cpus: busiest.min(room).max(spread.mean_cpus()), rate: Some(rate) }
}
