//! One tier's second-degree regression in log space.
//!
//! Its first feature, the *load*, is ln(1 + the sum of cost × strength over the causes), so costs
//! that add up in time are linear in it. No cost or feature is negative and the polynomial rises
//! in each feature, so the slowdown is at least 1 and never falls as a cause grows.

use serde::Deserialize;

use super::causes::{ByCause, Cause, Features};
use super::spread::Spread;
use teesched_common::{Result, fail};

/// No prediction or interval goes beyond this.
pub const MAX_SLOWDOWN: f64 = 1e5;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Regression {
    pub costs: ByCause,
    /// The greatest strength of each cause in the training rows.
    pub seen: ByCause,
    /// For load, threads, memory and their products, in the order of scikit-learn's
    /// `PolynomialFeatures`.
    pub coefficients: [f64; 9],
    /// The greatest load, threads and memory in the training rows.
    pub edge: [f64; 3],
    pub spread: Spread,
}

impl Regression {
    /// Extra time per second of native time, by cause.
    pub fn overheads(&self, features: &Features) -> impl Iterator<Item = (Cause, f64)> {
        Cause::ALL.into_iter().map(|cause| (cause, self.costs[cause] * features.strengths[cause]))
    }

    /// The log of the slowdown. Past the edge of the data the polynomial is held, and only the
    /// load goes on growing.
    pub fn log_slowdown(&self, features: &Features) -> f64 {
        let whole = self.overheads(features).map(|(_, extra)| extra).sum::<f64>().ln_1p();
        let load = whole.min(self.edge[0]);
        let threads = features.threads.min(self.edge[1]);
        let memory = features.memory.min(self.edge[2]);
        let terms = [
            load,
            threads,
            memory,
            load * load,
            load * threads,
            load * memory,
            threads * threads,
            threads * memory,
            memory * memory,
        ];
        let inside: f64 = terms.iter().zip(self.coefficients).map(|(term, c)| term * c).sum();
        (inside + whole - load).min(MAX_SLOWDOWN.ln())
    }

    /// The cause that costs this job most.
    pub fn main_cause(&self, features: &Features) -> Cause {
        self.overheads(features).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Cause::Base, |c| c.0)
    }

    /// The share of the time that rests on strengths over twice any in the training rows, and the
    /// cause that most of it comes from.
    pub fn unsupported(&self, features: &Features) -> (f64, Cause) {
        let (mut time, mut beyond, mut worst) = (1.0, 0.0, (0.0, Cause::Base));
        for (cause, extra) in self.overheads(features) {
            let excess = (extra - 2.0 * self.costs[cause] * self.seen[cause]).max(0.0);
            time += extra;
            beyond += excess;
            if excess > worst.0 {
                worst = (excess, cause);
            }
        }
        (beyond / time, worst.1)
    }

    pub fn check(&self) -> Result<()> {
        within("costs", &self.costs.0, 0.0, 1e9)?;
        within("seen", &self.seen.0, 0.0, 1e30)?;
        within("edge", &self.edge, 0.0, 1e3)?;
        // Only the coefficient of load² may be negative. a·load + b·load² has the slope a + 2b·load,
        // so it rises as far as the edge if b ≥ -a / (2·edge). The extra 0.0001 allows for rounding.
        let (load, load_squared) = (0, 3);
        let mut rising = self.coefficients;
        rising[load_squared] += 0.5001 * rising[load] / self.edge[0].max(0.1);
        within("coefficients", &rising, 0.0, 1e7)?;
        self.spread.check()
    }
}

pub(super) fn within(key: &str, values: &[f64], least: f64, most: f64) -> Result<()> {
    match values.iter().find(|value| !(least..=most).contains(*value)) {
        Some(value) => fail!("`{key}` holds {value}, which is not between {least} and {most}"),
        None => Ok(()),
    }
}
