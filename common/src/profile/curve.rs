//! A figure that depends on the size of a memory.

use serde::{Deserialize, Serialize};

/// `[size in MiB, figure]` by growing size: linear between the points, and zero after the last.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BySize(pub Vec<[f64; 2]>);

impl BySize {
    /// `None` if there are no points.
    pub fn at(&self, size_mib: f64) -> Option<f64> {
        interpolate(&self.0, size_mib)
    }

    /// Keeps the ends and the points of `wanted` sizes. Then, again and again, it keeps the point
    /// that interpolation misses by most, until every miss is within 2% of the figure plus `slack`.
    pub fn simplified(points: &[[f64; 2]], wanted: &[f64], most: usize, slack: f64) -> Self {
        let ends = [0, points.len().saturating_sub(1)];
        let fixed = |(i, point): &(usize, [f64; 2])| ends.contains(i) || wanted.contains(&point[0]);
        let all = points.iter().copied();
        let mut kept: Vec<_> = all.clone().enumerate().filter(fixed).map(|(_, p)| p).collect();
        while kept.len() < most {
            let miss = |[size, figure]: [f64; 2]| {
                (interpolate(&kept, size).unwrap_or(0.0) - figure).abs() / (figure + slack)
            };
            match all.clone().max_by(|a, b| miss(*a).total_cmp(&miss(*b))) {
                Some(worst) if miss(worst) > 0.02 => {
                    kept.insert(kept.partition_point(|point| point[0] < worst[0]), worst);
                }
                _ => break,
            }
        }
        Self(kept)
    }
}

pub(super) fn interpolate(points: &[[f64; 2]], size_mib: f64) -> Option<f64> {
    match points.iter().position(|[size, _]| *size >= size_mib) {
        None => points.last().map(|_| 0.0),
        Some(0) => Some(points[0][1]),
        Some(i) => {
            let ([s0, t0], [s1, t1]) = (points[i - 1], points[i]);
            Some(t0 + (t1 - t0) * (size_mib - s0) / (s1 - s0))
        }
    }
}
