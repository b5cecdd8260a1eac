//! What is known of a native run. Field names are the columns of a measurements file, so a table's
//! rows and a user's profile take one path through the model.

use serde::{Deserialize, Serialize};

use teesched_common::decision::Tier;

/// No figure is taken beyond this, so that no product of a few of them overflows.
const LARGEST: f64 = 1e18;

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

    pub fn per_second(&self, count: Option<f64>) -> Option<f64> {
        Some(figure(count)? / extent(self.native_s)?)
    }

    pub fn ssbd_ratio(&self) -> Option<f64> {
        extent(self.native_ssbd_slowdown).or_else(|| self.per_second(extent(self.native_ssbd_s)))
    }

    /// Misses of both the cache and the TLB, per second: accesses that no prefetcher hides.
    pub fn random_misses(&self) -> Option<f64> {
        Some(
            self.per_second(self.native_llc_misses)?.min(self.per_second(self.native_dtlb_misses)?),
        )
    }

    /// Whether each main signal was measured: system calls, waits, turnover and counters.
    pub fn measured(&self) -> [bool; 4] {
        [
            self.per_second(self.native_syscalls).is_some(),
            self.per_second(self.native_voluntary_switches).or(self.busy()).is_some(),
            figure(self.native_epc_turnover).or(figure(self.native_cache_turnover)).is_some(),
            self.random_misses().is_some(),
        ]
    }

    /// The share of the main signals that was not measured.
    pub fn missing(&self) -> f64 {
        self.measured().iter().filter(|seen| !**seen).count() as f64 / 4.0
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
