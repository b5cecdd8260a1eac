//! The width of a 90% interval, as a sum over what is in doubt.
//!
//! Each group of causes is in doubt in proportion to its extra time, so a job does not inherit the
//! uncertainty of a cause that it lacks. The other doubts are costs that no cause shows.

use std::collections::BTreeMap;

use serde::Deserialize;
use strum::{EnumCount, IntoStaticStr, VariantArray};

use super::causes::{ByCause, Cause, Features};

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    EnumCount,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Doubt {
    Steady,
    Paging,
    PagingAssumed,
    StoreBypass,
    Memory,
    Numa,
    Kernel,
    /// Costs of which a profile shows only a sign: a growing enclave, and idle threads.
    Indirect,
    Assumed,
    Always,
    Unmeasured,
    Uncounted,
    /// An enclave runs an unmodified program on a library OS, which has costs of its own.
    Runtime,
    /// The same, and the program's system calls were not counted.
    UnknownCalls,
    Waiting,
    Threads,
    Crowding,
}

type ByDoubt = [f64; Doubt::COUNT];

impl Doubt {
    pub fn of(cause: Cause) -> Self {
        use Cause as C;
        match cause {
            C::Base | C::Virtualisation => Self::Steady,
            C::Paging => Self::Paging,
            C::PagingAssumed => Self::PagingAssumed,
            C::StoreBypass => Self::StoreBypass,
            C::SerialLoads | C::RandomAccess | C::TlbMisses => Self::Memory,
            C::Numa | C::NumaAssumed | C::Remote => Self::Numa,
            C::Calls
            | C::ContendedCalls
            | C::Faults
            | C::Forks
            | C::Io
            | C::Switches
            | C::ContendedSwitches
            | C::PolledSwitches => Self::Kernel,
            C::Growth | C::IdleThreads => Self::Indirect,
            C::CallsAssumed
            | C::WaitsAssumed
            | C::GrowthAssumed
            | C::StoreBypassAssumed
            | C::MemoryAssumed => Self::Assumed,
        }
    }

    /// From 0 to 1: how far the job may have this cost, though no cause shows it.
    pub fn hidden_in(self, features: &Features) -> f64 {
        match self {
            Self::Always => 1.0,
            Self::Unmeasured => features.unmeasured,
            Self::Uncounted => features.strengths[Cause::StoreBypassAssumed],
            Self::Runtime if features.on_library_os => 1.0,
            Self::UnknownCalls if features.on_library_os => features.strengths[Cause::CallsAssumed],
            Self::Waiting => features.waiting,
            Self::Threads => features.threads.powi(2),
            Self::Crowding => features.crowding,
            _ => 0.0,
        }
    }
}

/// A figure for each doubt, at the lower end and at the upper. An end lies a factor of 1 + the sum
/// of figure × amount from the prediction.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "Stored")]
pub struct Spread {
    ends: [ByDoubt; 2],
    /// Formats 1 and 2 give the log of that factor, and no hidden cost shrinks as the others grow.
    in_logs: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    below: End,
    above: End,
    base: Option<f64>,
    #[serde(default)]
    waiting: f64,
    #[serde(default)]
    crowding: f64,
    #[serde(default)]
    threads: f64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a figure for each known doubt")]
enum End {
    ByDoubt(BTreeMap<Doubt, f64>),
    /// In formats 1 and 2, one figure multiplies all doubts.
    Shared(f64),
}

impl TryFrom<Stored> for Spread {
    type Error = &'static str;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        let Stored { below, above, base, waiting, crowding, threads } = stored;
        let each =
            |figure: &dyn Fn(Doubt) -> f64| std::array::from_fn(|i| figure(Doubt::VARIANTS[i]));
        match (below, above, base) {
            (End::ByDoubt(below), End::ByDoubt(above), None) => {
                let ends = [below, above].map(|end| each(&|d| end.get(&d).copied().unwrap_or(0.0)));
                Ok(Self { ends, in_logs: false })
            }
            (End::Shared(below), End::Shared(above), Some(base)) => {
                let weight = |doubt| match doubt {
                    Doubt::Always => base,
                    Doubt::Unmeasured => 0.1 * base,
                    Doubt::Uncounted | Doubt::Runtime | Doubt::UnknownCalls => 0.0,
                    Doubt::Waiting => waiting,
                    Doubt::Threads => threads,
                    Doubt::Crowding => crowding,
                    _ => 1.0,
                };
                Ok(Self {
                    ends: [below, above].map(|end| each(&|d| end * weight(d))),
                    in_logs: true,
                })
            }
            _ => Err("a `spread` mixes two formats"),
        }
    }
}

/// A job as a regression sees it.
pub struct Predicted<'a> {
    pub features: &'a Features,
    /// Extra time per second of native time.
    pub extra: ByCause,
    pub log_slowdown: f64,
}

impl Spread {
    fn amounts(&self, job: &Predicted) -> ByDoubt {
        let (native_share, all) = ((-job.log_slowdown).exp(), job.extra.0.iter().sum::<f64>());
        let hidden_share = if self.in_logs { 1.0 } else { native_share };
        let mut amounts: ByDoubt =
            std::array::from_fn(|i| Doubt::VARIANTS[i].hidden_in(job.features) * hidden_share);
        let per_extra = (1.0 - native_share) / all.max(f64::MIN_POSITIVE);
        for cause in Cause::ALL {
            amounts[Doubt::of(cause) as usize] += per_extra * job.extra[cause];
        }
        amounts
    }

    /// The logs of the factors below and above.
    pub fn half_widths(&self, job: &Predicted) -> [f64; 2] {
        let amounts = self.amounts(job);
        let sums =
            self.ends.each_ref().map(|end| end.iter().zip(&amounts).map(|(f, a)| f * a).sum());
        if self.in_logs { sums } else { sums.map(f64::ln_1p) }
    }

    /// The share of the way to the upper end that is due to `doubts`.
    pub fn share_of(&self, doubts: &[Doubt], job: &Predicted) -> f64 {
        let (amounts, [_, above]) = (self.amounts(job), &self.ends);
        let part = |doubt: &Doubt| above[*doubt as usize] * amounts[*doubt as usize];
        doubts.iter().map(part).sum::<f64>() / Doubt::VARIANTS.iter().map(part).sum::<f64>()
    }

    pub fn figures(&self) -> &[f64] {
        self.ends.as_flattened()
    }
}
