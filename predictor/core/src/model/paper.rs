//! The recipe of Akram et al. (IPDPS 2021): a second-degree polynomial of five features, fitted to
//! the slowdown itself by plain least squares. It is kept for comparison.

use serde::Deserialize;

use super::Signals;
use super::regression::{MAX_SLOWDOWN, within};
use teesched_common::Result;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paper {
    mean: [f64; 5],
    scale: [f64; 5],
    /// In the order of scikit-learn's `PolynomialFeatures`, the constant first.
    coefficients: [f64; 21],
    /// The interval, as logs of factors below and above.
    pub half_widths: [f64; 2],
}

impl Paper {
    /// A feature that was not measured takes its mean. The polynomial can go negative, so the
    /// result is held at 1.
    pub fn log_slowdown(&self, run: &Signals) -> f64 {
        let mut x = [1.0; 6];
        for (i, value) in run.paper_features().into_iter().enumerate() {
            x[i + 1] = value.map_or(0.0, |value| (value - self.mean[i]) / self.scale[i]);
        }
        let terms = (0..6).flat_map(|i| (i..6).map(move |j| x[i] * x[j]));
        let slowdown: f64 = terms.zip(self.coefficients).map(|(term, c)| term * c).sum();
        slowdown.clamp(1.0, MAX_SLOWDOWN).ln()
    }

    pub fn check(&self) -> Result<()> {
        within("mean", &self.mean, 0.0, 1e40)?;
        within("scale", &self.scale, 1e-20, 1e40)?;
        within("coefficients", &self.coefficients, -1e30, 1e30)?;
        within("half_widths", &self.half_widths, 0.0, 1e3)
    }
}
