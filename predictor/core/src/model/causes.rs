//! The causes of slowdown, and how strongly a job shows each. A model holds a unit cost for each
//! cause; cost times strength is the extra time per second of native time.
//!
//! Where a cause's signal was not measured, an `assumed` cause takes its place, at a cost fitted
//! to the measurements that lack the signal too.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use super::signals::{NODE_LINES_PER_S, PAGES_PER_MIB, Signals, extent, figure};
use super::target::{Placement, Target};

macro_rules! causes {
    ($($variant:ident, $name:literal, $text:literal;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Cause {
            $(#[doc = $text] #[serde(rename = $name)] $variant,)*
        }

        impl Cause {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn text(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

causes! {
    Base, "base", "the platform's steady cost";
    Virtualisation, "virtualisation", "virtualisation";
    Paging, "paging", "paging past the EPC";
    PagingAssumed, "paging-assumed", "paging past the EPC (assumed from the size)";
    Calls, "calls", "system calls";
    ContendedCalls, "contended-calls", "system calls from several threads at once";
    CallsAssumed, "calls-assumed", "system calls (assumed typical)";
    Switches, "switches", "threads that sleep and wake";
    ContendedSwitches, "contended-switches", "threads that wake many others at once";
    PolledSwitches, "polled-switches", "threads that sleep and wake on a polling CPU";
    IdleThreads, "idle-threads", "threads that wait for each other";
    WaitsAssumed, "waits-assumed", "waits between threads (assumed from their number)";
    Faults, "faults", "page faults";
    Growth, "growth", "growing the enclave with EDMM";
    GrowthAssumed, "growth-assumed", "growing the enclave with EDMM (assumed typical)";
    Forks, "forks", "starting processes";
    Io, "io", "reading and writing files";
    StoreBypass, "store-bypass", "speculative store bypass being disabled";
    SerialLoads, "serial-loads", "loads that wait for stores, as store bypass is disabled";
    StoreBypassAssumed, "store-bypass-assumed", "store bypass being disabled (assumed typical)";
    RandomAccess, "random-access", "random access to encrypted memory";
    TlbMisses, "tlb-misses", "misses of the TLB";
    MemoryAssumed, "memory-assumed", "encrypted memory beyond the cache (assumed from the size)";
    Numa, "numa", "guest memory on one NUMA node";
    NumaAssumed, "numa-assumed", "guest memory on one NUMA node (assumed from the size)";
    Remote, "remote", "memory on another socket";
}

/// One figure for each cause. In a file it is a map, in which an absent cause is zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(from = "BTreeMap<Cause, f64>")]
pub struct ByCause(pub [f64; Cause::ALL.len()]);

impl From<BTreeMap<Cause, f64>> for ByCause {
    fn from(map: BTreeMap<Cause, f64>) -> Self {
        Self(Cause::ALL.map(|cause| map.get(&cause).copied().unwrap_or(0.0)))
    }
}

impl Index<Cause> for ByCause {
    type Output = f64;

    fn index(&self, cause: Cause) -> &f64 {
        &self.0[cause as usize]
    }
}

impl IndexMut<Cause> for ByCause {
    fn index_mut(&mut self, cause: Cause) -> &mut f64 {
        &mut self.0[cause as usize]
    }
}

/// The turnover, in MiB per CPU-second, at which a job counts as half bound by memory.
const BUSY_TURNOVER: f64 = 1000.0;
/// The wake-ups per CPU-second at which a job counts as half bound by them.
const BUSY_SWITCHES: f64 = 10_000.0;
/// The share beyond the cache of a job whose size is unknown.
const USUAL_BEYOND_CACHE: f64 = 0.5;

/// Everything that a regression reads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Features {
    pub strengths: ByCause,
    /// The thread count on a log scale: 0 for one thread and 1 for 128.
    pub threads: f64,
    /// How far the job works beyond the cache, from 0 to 1.
    pub memory: f64,
    /// How far the job does anything but compute, from 0 to 1. From here on, the features only
    /// size the interval.
    pub waiting: f64,
    /// How far it has many threads that may wait for each other.
    pub crowding: f64,
    /// The share of the main signals that was not measured.
    pub unmeasured: f64,
    pub on_library_os: bool,
}

impl Features {
    pub fn new(target: &Target, run: &Signals) -> Self {
        let threads = run.threads().log2() / 7.0;
        let beyond = |size: f64| run.resident_mib().map(|mib| (1.0 - size / mib).max(0.0));
        let traffic = run.traffic();
        let memory = beyond(target.llc_mib).unwrap_or(USUAL_BEYOND_CACHE)
            * traffic.map_or(1.0, |rate| rate / (rate + BUSY_TURNOVER));
        let busy = run.busy().unwrap_or(run.threads()).max(1.0);

        let mut x = ByCause::default();
        x[Cause::Base] = 1.0;
        x[Cause::Virtualisation] = target.against_metal.into();

        // Faults are served one at a time, so those of all threads add up. Where it is not known
        // how well threads scale, Akram et al.'s CG stands in: six of them gained 1.4x in an
        // enclave and 4x outside, so the slowdown grew as about the root of their number.
        let past_epc = target.epc_mib.and_then(beyond);
        let counted = run.per_second(run.native_epc_misses).map(|pages| pages / PAGES_PER_MIB);
        let sampled = figure(run.native_epc_turnover).map(|mib| mib * run.busy().unwrap_or(busy));
        match (counted.or(sampled), past_epc) {
            (Some(_), Some(0.0)) | (None, None) => {}
            (Some(mib), _) => x[Cause::Paging] = mib,
            (None, Some(share)) => x[Cause::PagingAssumed] = share * share * busy.sqrt(),
        }

        match run.per_second(run.native_syscalls.or(run.native_syscalls_min)) {
            Some(calls) => {
                x[Cause::Calls] = calls / busy;
                x[Cause::ContendedCalls] = calls - calls / busy;
            }
            None => x[Cause::CallsAssumed] = target.unmodified.into(),
        }
        let idle = run.busy().map(|busy| (1.0 - busy / run.threads()).max(0.0));
        match (run.per_second(run.native_voluntary_switches), idle) {
            (switches, _) if target.idle_poll => {
                x[Cause::PolledSwitches] = switches.unwrap_or(0.0) / busy;
            }
            (Some(switches), _) => {
                x[Cause::Switches] = switches / busy;
                x[Cause::ContendedSwitches] = switches - switches / busy;
            }
            // Threads that are nearly always idle are asleep, and do not wake each other.
            (None, Some(idle)) => {
                x[Cause::IdleThreads] = idle * idle * (1.0 - idle) * (run.threads() - 1.0);
            }
            (None, None) => x[Cause::WaitsAssumed] = threads * threads,
        }
        if run.hides_waits() && !target.idle_poll {
            x[Cause::WaitsAssumed] = threads * threads;
        }

        let faults = run.per_second(run.native_minor_faults);
        x[Cause::Faults] = faults.unwrap_or(0.0) / busy;
        if target.edmm {
            let pages = || Some(run.resident_mib()? * PAGES_PER_MIB / extent(run.native_s)?);
            match faults.or_else(pages) {
                Some(rate) => x[Cause::Growth] = rate,
                None => x[Cause::GrowthAssumed] = 1.0,
            }
        }
        x[Cause::Forks] = run.per_second(run.native_forks).unwrap_or(0.0) / busy;
        x[Cause::Io] = run.per_second(run.native_io_mib).unwrap_or(0.0) / busy;

        match (run.ssbd_ratio(), run.per_second(run.native_serial_loads)) {
            (Some(ratio), _) => x[Cause::StoreBypass] = (ratio - 1.0).max(0.0),
            (None, Some(loads)) => x[Cause::SerialLoads] = loads / busy,
            (None, None) => x[Cause::StoreBypassAssumed] = 1.0,
        }
        x[Cause::TlbMisses] = run.per_second(run.native_tlb_misses).unwrap_or(0.0) / busy;
        match run.random_misses() {
            Some(misses) => x[Cause::RandomAccess] = misses / busy,
            None => x[Cause::MemoryAssumed] = memory,
        }

        // It takes several threads to saturate one node's memory controllers.
        let elsewhere = 1.0 - 1.0 / target.numa_nodes;
        let crowded = match run.per_second(run.native_cache_misses) {
            Some(lines) => lines / (lines + NODE_LINES_PER_S),
            None => (1.0 - 1.0 / run.threads().sqrt()) * memory,
        };
        match target.placement {
            Placement::Default if traffic.is_some() => x[Cause::Numa] = elsewhere * crowded,
            Placement::Default => x[Cause::NumaAssumed] = elsewhere * crowded,
            Placement::Remote => x[Cause::Remote] = memory,
            Placement::HalfLocal => x[Cause::Remote] = memory / 2.0,
            Placement::Balanced => {}
        }
        // Waits cost little up to about 16 threads, and then steeply more.
        let waiting = waiting(run, busy);
        let crowding = threads.powi(4) * if run.hides_waits() { 1.0 } else { waiting };
        let (unmeasured, on_library_os) = (run.missing(), target.in_enclave && target.unmodified);
        Self { strengths: x, threads, memory, waiting, crowding, unmeasured, on_library_os }
    }
}

/// The greatest of the signs that a job sleeps or is in the kernel. Without any, it may well be.
fn waiting(run: &Signals, busy: f64) -> f64 {
    let Some(working) = run.busy() else { return 1.0 };
    let computing = (working - run.per_second(run.serving_s()).unwrap_or(0.0)) / busy;
    let sleeping = match run.per_second(run.native_voluntary_switches) {
        Some(switches) => switches / (switches + BUSY_SWITCHES * busy),
        None => 1.0 - working / run.threads(),
    };
    (1.0 - computing).max(sleeping).clamp(0.0, 1.0)
}
