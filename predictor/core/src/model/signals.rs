//! What is known of a native run. Field names are the columns of a measurements file, so a table's
//! rows and a user's profile take one path through the model.

use serde::{Deserialize, Serialize};

use teesched_common::decision::Tier;

/// No figure is taken beyond this, so that no product of a few of them overflows.
const LARGEST: f64 = 1e18;
const LINES_PER_MIB: f64 = 16_384.0;
pub(super) const PAGES_PER_MIB: f64 = 256.0;
/// The cache lines that one channel of DDR4-2400 delivers. At this rate a job counts as half bound
/// by one node's memory.
pub(super) const NODE_LINES_PER_S: f64 = 19.2e9 / 64.0;
/// The most that a page's first touch takes. The reference profiles, from a VM, show 2 to 6 us.
const SLOW_FAULT_S: f64 = 6e-6;

/// A measured figure, or `None` if it cannot be one.
pub(super) fn figure(value: Option<f64>) -> Option<f64> {
    value.filter(|v| *v >= 0.0).map(|v| v.min(LARGEST))
}

/// A duration or a size, which may be divided by.
pub(super) fn extent(value: Option<f64>) -> Option<f64> {
    value.filter(|v| *v > 0.0).map(|v| v.clamp(1e-6, LARGEST))
}

/// One native run. Counts are totals over `native_s`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Signals {
    pub threads: Option<f64>,
    pub resident_mib: Option<f64>,
    pub native_s: Option<f64>,
    /// The threads of the run that the other figures were scaled from, if they were.
    pub native_threads: Option<f64>,
    pub native_cpu_s: Option<f64>,
    pub native_system_s: Option<f64>,
    /// The share of `threads` that was busy, where `native_cpu_s` is not given.
    pub native_cpu_util_pct: Option<f64>,
    pub native_syscalls: Option<f64>,
    /// A lower bound, where the calls could not be counted.
    pub native_syscalls_min: Option<f64>,
    pub native_voluntary_switches: Option<f64>,
    pub native_minor_faults: Option<f64>,
    /// Forks beyond those that start the job's first processes, which count as start-up.
    pub native_forks: Option<f64>,
    pub native_io_mib: Option<f64>,
    pub native_instructions: Option<f64>,
    pub native_loads: Option<f64>,
    pub native_mem_accesses: Option<f64>,
    pub native_llc_misses: Option<f64>,
    pub native_dtlb_misses: Option<f64>,
    /// What the probe counts: pages that miss the EPC and the TLB, lines that miss the cache, and
    /// loads that would wait for each other with speculative store bypass disabled.
    pub native_epc_misses: Option<f64>,
    pub native_tlb_misses: Option<f64>,
    pub native_cache_misses: Option<f64>,
    pub native_serial_loads: Option<f64>,
    /// MiB per CPU-second turned over at the size of the EPC, and at that of the cache.
    pub native_epc_turnover: Option<f64>,
    pub native_cache_turnover: Option<f64>,
    /// The run with speculative store bypass disabled, as a time or as a ratio.
    pub native_ssbd_s: Option<f64>,
    pub native_ssbd_slowdown: Option<f64>,
}

impl Signals {
    pub fn threads(&self) -> f64 {
        figure(self.threads).unwrap_or(1.0).clamp(1.0, 65_536.0)
    }

    pub fn resident_mib(&self) -> Option<f64> {
        extent(self.resident_mib)
    }

    /// The mean number of busy CPUs, if it was measured.
    pub fn busy(&self) -> Option<f64> {
        let from_util = || figure(self.native_cpu_util_pct).map(|pct| pct / 100.0 * self.threads());
        self.per_second(self.native_cpu_s).or_else(from_util).map(|busy| busy.min(65_536.0))
    }

    /// One thread never waits for another, which says nothing about many.
    pub fn hides_waits(&self) -> bool {
        self.threads() > 1.0 && self.native_threads.is_some_and(|threads| threads <= 1.0)
    }

    pub fn per_second(&self, count: Option<f64>) -> Option<f64> {
        Some(figure(count)? / extent(self.native_s)?)
    }

    pub fn ssbd_ratio(&self) -> Option<f64> {
        extent(self.native_ssbd_slowdown).or_else(|| self.per_second(extent(self.native_ssbd_s)))
    }

    /// Misses of both the cache and the TLB, per second: accesses that no prefetcher hides.
    pub fn random_misses(&self) -> Option<f64> {
        let both = |cache, tlb| Some(self.per_second(cache)?.min(self.per_second(tlb)?));
        both(self.native_cache_misses, self.native_tlb_misses)
            .or_else(|| both(self.native_llc_misses, self.native_dtlb_misses))
    }

    /// MiB per CPU-second that pass through the last-level cache.
    pub fn traffic(&self) -> Option<f64> {
        let busy = self.busy().unwrap_or(self.threads()).max(1.0);
        let counted = self.per_second(self.native_cache_misses).map(|n| n / LINES_PER_MIB / busy);
        counted.or(figure(self.native_cache_turnover))
    }

    /// The time in the kernel, less what the first touch of the job's memory took. That is a part
    /// of computing, and says nothing about I/O or waits.
    pub fn serving_s(&self) -> Option<f64> {
        let system_s = figure(self.native_system_s)?;
        let first_touches_s = || {
            let faults = extent(self.native_minor_faults)?;
            let first = faults.min(self.resident_mib()? * PAGES_PER_MIB);
            let entries = faults + figure(self.native_syscalls.or(self.native_syscalls_min))?;
            Some((system_s * first / entries).min(first * SLOW_FAULT_S))
        };
        Some(system_s - first_touches_s().unwrap_or(0.0))
    }

    /// The share of the main signals that was not measured: system calls, waits, paging and random
    /// access. Waits that one thread hides widen an interval as `crowding` instead.
    pub fn missing(&self) -> f64 {
        let paging = self.per_second(self.native_epc_misses).or(figure(self.native_epc_turnover));
        let signals = [
            self.per_second(self.native_syscalls),
            self.per_second(self.native_voluntary_switches).or(self.busy()),
            paging.or(self.traffic()),
            self.random_misses(),
        ];
        signals.iter().filter(|signal| signal.is_none()).count() as f64 / 4.0
    }

    pub fn tier(&self) -> Tier {
        let counts = [
            self.native_syscalls_min,
            self.native_minor_faults,
            self.native_forks,
            self.native_io_mib,
        ];
        if self.ssbd_ratio().is_some() {
            Tier::Probe
        } else if self.missing() < 1.0 || counts.iter().any(|c| self.per_second(*c).is_some()) {
            Tier::Profile
        } else {
            Tier::Request
        }
    }

    /// Only what a user with this much evidence would have.
    #[must_use]
    pub fn limited_to(self, tier: Tier) -> Self {
        let Self { threads, resident_mib, native_s, .. } = self;
        match tier {
            Tier::Request => Self { threads, resident_mib, native_s, ..Self::default() },
            Tier::Profile => Self { native_ssbd_s: None, native_ssbd_slowdown: None, ..self },
            Tier::Probe => self,
        }
    }

    /// The same work at this many times the pace, by as many times the busy CPUs.
    #[must_use]
    pub fn at_pace(self, factor: f64) -> Self {
        let native_ssbd_slowdown = self.ssbd_ratio();
        Self { native_s: self.native_s.map(|s| s / factor), native_ssbd_slowdown, ..self }
    }

    /// Without what the probe counts.
    #[must_use]
    pub fn uncounted(self) -> Self {
        Self {
            native_epc_misses: None,
            native_tlb_misses: None,
            native_cache_misses: None,
            native_serial_loads: None,
            ..self
        }
    }

    /// The features of Akram et al.: resident memory, time, and system calls, loads and memory
    /// accesses per million instructions.
    pub fn paper_features(&self) -> [Option<f64>; 5] {
        let per_million = |count| Some(figure(count)? / extent(self.native_instructions)? * 1e6);
        [
            self.resident_mib(),
            extent(self.native_s),
            per_million(self.native_syscalls),
            per_million(self.native_loads),
            per_million(self.native_mem_accesses),
        ]
    }
}
