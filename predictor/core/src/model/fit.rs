//! The model of one kind of platform: a regression for each tier of evidence, and start-up time.

use serde::Deserialize;

use super::causes::{Cause, Features};
use super::paper::Paper;
use super::regression::{Regression, within};
use super::signals::Signals;
use super::spread::{Doubt, Predicted};
use super::target::Target;
use super::warning::Warning;
use teesched_common::Result;
use teesched_common::decision::Tier;
use teesched_common::site::Tee;

/// Published unit costs differ by about a factor of two, whose log this is.
const UNIT_COST_UNCERTAINTY: f64 = 0.7;
/// Size alone does not say how much a job pages. Under Akram et al., LightGBM lost a tenth of what
/// the other large programs did, and our counts of hash joins give ten times what their size does.
/// An interval reaches both.
const UNSEEN_PAGING: [f64; 2] = [0.1, 10.0];
/// Sampled turnover stands in for counted page misses within about a factor of two.
const SAMPLED_UNCERTAINTY: f64 = 0.7;
/// Added to an interval for each e-fold by which a job is larger than any measured.
const SIZE_UNCERTAINTY: f64 = 0.1;
/// A doubt is named from this share of an interval.
const NOTABLE_DOUBT: f64 = 0.25;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fit {
    /// The TEE whose measurements stand in, if this one has none.
    pub borrowed_from: Option<Tee>,
    /// The most evidence to use. A site's rows may not show how their cost divides among causes.
    pub evidence: Option<Tier>,
    /// Whether any of its rows had the probe's counts. If none had, its costs are for the signals
    /// that stand in for them.
    #[serde(default)]
    pub counted: bool,
    pub request: Regression,
    pub profile: Regression,
    pub probe: Regression,
    /// Where present, it predicts in place of the regressions.
    pub paper: Option<Paper>,
    /// The interval of a timed run starts no lower than this.
    pub floor: f64,
    pub max_threads: f64,
    pub max_resident_mib: f64,
    pub startup: Startup,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Startup {
    pub fixed_s: f64,
    pub s_per_gib: f64,
    /// Whether this is the time to build each enclave, not to start the whole job.
    pub per_enclave: bool,
}

/// A slowdown and its interval, in logs.
#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    pub low: f64,
    pub point: f64,
    pub high: f64,
}

impl Estimate {
    /// The share of the time in the platform that is overhead.
    pub fn overhead_share(&self) -> f64 {
        -(-self.point).exp_m1()
    }

    /// The upper end over the lower, which is taken no lower than 1.
    pub fn width(&self) -> f64 {
        (self.high - self.low.max(0.0)).exp()
    }

    /// Adds an independent uncertainty to both ends.
    pub fn widen(&mut self, uncertainty: f64) {
        self.low =
            self.point - ((self.point - self.low).powi(2) + uncertainty * uncertainty).sqrt();
        self.high =
            self.point + ((self.high - self.point).powi(2) + uncertainty * uncertainty).sqrt();
    }

    #[must_use]
    pub fn blend(self, other: Self, own_weight: f64) -> Self {
        let mix = |own: f64, other: f64| other + own_weight * (own - other);
        Self {
            low: mix(self.low, other.low),
            point: mix(self.point, other.point),
            high: mix(self.high, other.high),
        }
    }
}

impl Fit {
    pub fn regression(&self, tier: Tier) -> &Regression {
        match tier {
            Tier::Request => &self.request,
            Tier::Profile => &self.profile,
            Tier::Probe => &self.probe,
        }
    }

    pub fn usable(&self, run: &Signals) -> Signals {
        let run = run.limited_to(self.evidence.unwrap_or(Tier::Probe));
        if self.counted { run } else { run.uncounted() }
    }

    pub fn log_slowdown(&self, target: &Target, run: &Signals) -> f64 {
        let run = &self.usable(run);
        match &self.paper {
            Some(paper) => paper.log_slowdown(run),
            None => self.regression(run.tier()).log_slowdown(&Features::new(target, run)),
        }
    }

    pub fn estimate(&self, target: &Target, run: &Signals) -> (Estimate, Vec<Warning>) {
        let run = &self.usable(run);
        let mut warnings =
            Vec::from_iter(self.borrowed_from.map(|from| Warning::Borrowed { from }));
        if let Some(paper) = &self.paper {
            let (point, [below, above]) = (paper.log_slowdown(run), paper.half_widths);
            return (Estimate { low: point - below, point, high: point + above }, warnings);
        }
        let (features, regression) = (Features::new(target, run), self.regression(run.tier()));
        let job = regression.predicted(&features);
        let point = job.log_slowdown;
        let [below, above] = self.half_widths(run, &job);
        let mut estimate = Estimate { low: point - below, point, high: point + above };

        if features.strengths[Cause::PagingAssumed] > 0.0 {
            let [gentle, heavy] = UNSEEN_PAGING.map(|factor| {
                let mut other = features;
                other.strengths[Cause::PagingAssumed] *= factor;
                regression.log_slowdown(&other)
            });
            (estimate.low, estimate.high) = (estimate.low.min(gentle), estimate.high.max(heavy));
        }

        let sampled = self.counted && run.native_epc_misses.is_none();
        if sampled && regression.main_cause(&features) == Cause::Paging {
            warnings.push(Warning::Uncounted);
            estimate.widen(SAMPLED_UNCERTAINTY * estimate.overhead_share());
        }

        if run.hides_waits() && regression.spread.share_of(&[Doubt::Crowding], &job) > NOTABLE_DOUBT
        {
            warnings.push(Warning::OneThread);
        }

        let (unsupported, cause) = regression.unsupported(&features);
        if unsupported > 0.1 {
            warnings.push(Warning::Extrapolating { cause });
        }
        let larger = (run.threads() / self.max_threads)
            .max(run.resident_mib().unwrap_or(0.0) / self.max_resident_mib);
        if larger > 2.0 {
            warnings.push(Warning::Larger { factor: larger });
        }
        estimate
            .widen(UNIT_COST_UNCERTAINTY * unsupported + SIZE_UNCERTAINTY * larger.max(1.0).ln());
        (estimate, warnings)
    }

    /// The share of the main signals that this run has, each weighted by the most that its causes
    /// cost a training row. So a signal that this platform hardly charges for is hardly missed.
    fn completeness(&self, run: &Signals) -> f64 {
        let most = |causes: &[Cause]| {
            let cost = |cause: &Cause| self.profile.costs[*cause] * self.profile.seen[*cause];
            causes.iter().map(cost).sum::<f64>().ln_1p()
        };
        let weights = [
            most(&[Cause::Calls, Cause::ContendedCalls]),
            most(&[Cause::Switches, Cause::ContendedSwitches, Cause::IdleThreads]),
            most(&[Cause::Paging, Cause::Numa]),
            most(&[Cause::RandomAccess, Cause::TlbMisses, Cause::SerialLoads]),
        ];
        let lacking = weights.iter().zip(run.measured()).filter(|(_, has)| !has).map(|(w, _)| w);
        1.0 - lacking.sum::<f64>() / weights.iter().sum::<f64>().max(f64::MIN_POSITIVE)
    }

    /// A profile narrows the request's interval as far as it is complete.
    fn half_widths(&self, run: &Signals, job: &Predicted) -> [f64; 2] {
        let spread = &self.regression(run.tier()).spread;
        let own = spread.half_widths(job);
        if *spread == self.request.spread {
            return own;
        }
        let (request, lacking) =
            (self.request.spread.half_widths(job), 1.0 - self.completeness(run));
        [0, 1].map(|end| own[end] + lacking * (request[end] - own[end]).max(0.0))
    }

    /// Why this run's interval is wider than that of its request alone.
    pub fn why_wider(&self, target: &Target, run: &Signals) -> Warning {
        let run = &self.usable(run);
        let (features, regression) = (Features::new(target, run), self.regression(run.tier()));
        let waits = [Doubt::Waiting, Doubt::Crowding];
        if regression.spread.share_of(&waits, &regression.predicted(&features)) > NOTABLE_DOUBT {
            Warning::Waits
        } else {
            Warning::Varies { cause: regression.main_cause(&features) }
        }
    }

    pub fn check(&self) -> Result<()> {
        [&self.request, &self.profile, &self.probe].into_iter().try_for_each(Regression::check)?;
        self.paper.iter().try_for_each(Paper::check)?;
        within("floor", &[self.floor], 0.1, 1.0)?;
        within("max_threads", &[self.max_threads], 1.0, 1e18)?;
        within("max_resident_mib", &[self.max_resident_mib], 1.0, 1e18)?;
        within("startup", &[self.startup.fixed_s, self.startup.s_per_gib], 0.0, 1e6)
    }
}
