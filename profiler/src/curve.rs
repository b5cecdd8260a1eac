//! From samples of memory touched against CPU time to turnover at every size, in constant space.

use teesched_common::profile::{BySize, Footprint};

/// Sizes run from 1 MiB to 16 TiB in steps of 4.4%.
const STEPS_PER_DOUBLING: usize = 16;
const SIZES: usize = 24 * STEPS_PER_DOUBLING + 1;
const MAX_POINTS: usize = 32;

fn size_mib(index: usize) -> f64 {
    (index as f64 / STEPS_PER_DOUBLING as f64).exp2()
}

/// Whether a footprint has stopped growing between two readings.
pub fn is_level(earlier_mib: f64, later_mib: f64) -> bool {
    later_mib <= earlier_mib * 1.02
}

/// One clearing of the referenced bits, and the readings that followed it.
#[derive(Debug, Clone, Default)]
pub struct Sample {
    /// `(CPU seconds, MiB touched)`, neither ever falling.
    pub points: Vec<(f64, f64)>,
    pub resident_mib: f64,
}

impl Sample {
    /// Short windows are timed worst. Where one's time agrees, within its margin, with the pace of a
    /// longer window that was still growing, it takes that pace.
    pub fn smoothed(points: &[(f64, f64)], margins_s: &[f64], resident_mib: f64) -> Self {
        let mut points = points.to_vec();
        for i in (0..points.len().saturating_sub(2)).rev() {
            let [(cpu_s, mib), (longer_s, longer_mib), (_, further_mib)] =
                [points[i], points[i + 1], points[i + 2]];
            let paced_s = longer_s * mib / longer_mib;
            if paced_s > 0.0
                && !is_level(longer_mib, further_mib)
                && (paced_s - cpu_s).abs() < margins_s[i]
            {
                points[i].0 = paced_s;
            }
        }
        Self { points, resident_mib }
    }

    /// The size over the CPU time taken to touch it.
    fn turnover_at(&self, size: f64) -> f64 {
        let point = |i: usize| if i == 0 { (0.0, 0.0) } else { self.points[i - 1] };
        let slope =
            |i: usize| (point(i).1 - point(i - 1).1) / (point(i).0 - point(i - 1).0).max(1e-6);
        let last = self.points.len();
        let (from, rate) = match (1..=last).find(|i| point(*i).1 >= size) {
            // Growth that ends between two readings kept its earlier pace until it ended.
            Some(i) if 1 < i && i < last && is_level(point(i).1, point(i + 1).1) => {
                (point(i - 1), slope(i).max(slope(i - 1)))
            }
            Some(i) => (point(i - 1), slope(i)),
            // Growth that outlasts the sample goes on at its last pace, while memory remains.
            None if last > 1 && size < self.resident_mib => (point(last), slope(last)),
            None => return 0.0,
        };
        size / (from.0 + (size - from.1) / rate)
    }
}

/// A mean of turnover curves, weighted by the CPU time that each stands for.
#[derive(Debug, Clone)]
pub struct Curve {
    turned_mib: Vec<f64>,
    cpu_s: f64,
    samples: u32,
}

impl Default for Curve {
    fn default() -> Self {
        Self { turned_mib: vec![0.0; SIZES], cpu_s: 0.0, samples: 0 }
    }
}

impl Curve {
    pub fn add_sample(&mut self, sample: &Sample, cpu_s: f64) {
        self.add(1, cpu_s, |size| sample.turnover_at(size));
    }

    pub fn add(&mut self, samples: u32, cpu_s: f64, turnover_at: impl Fn(f64) -> f64) {
        let cpu_s = cpu_s.max(1e-6);
        for (index, turned) in self.turned_mib.iter_mut().enumerate() {
            *turned += cpu_s * turnover_at(size_mib(index));
        }
        self.cpu_s += cpu_s;
        self.samples = self.samples.saturating_add(samples);
    }

    pub fn footprint(&self) -> Option<Footprint> {
        if self.samples == 0 {
            return None;
        }
        let rounded = |value: f64| (value * 100.0).round() / 100.0;
        let point = |(i, turned): (usize, &f64)| [size_mib(i), turned / self.cpu_s].map(rounded);
        let mut turnover: Vec<[f64; 2]> = self.turned_mib.iter().enumerate().map(point).collect();
        turnover.truncate(turnover.iter().rposition(|p| p[1] > 0.0).map_or(1, |last| last + 2));
        Some(Footprint {
            samples: self.samples,
            turnover: BySize::simplified(&turnover, &[], MAX_POINTS, 1.0).0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Readings at doubling times of a loop over `span` MiB at `rate` MiB a second.
    fn sweep(span: f64, rate: f64, resident_mib: f64) -> Sample {
        let times = (0..9).map(|i| 0.005 * f64::from(1 << i));
        Sample { points: times.map(|t| (t, span.min(rate * t))).collect(), resident_mib }
    }

    fn turnover(samples: &[(Sample, f64)], size: f64) -> f64 {
        let mut curve = Curve::default();
        for (sample, cpu_s) in samples {
            curve.add_sample(sample, *cpu_s);
        }
        let footprint = curve.footprint().unwrap();
        assert!(footprint.turnover.len() <= MAX_POINTS);
        footprint.turnover_at(size).unwrap()
    }

    #[test]
    fn a_sweep_turns_over_at_its_rate_below_its_span_and_not_above() {
        let samples = [(sweep(512.0, 5000.0, 512.0), 1.0)];
        for size in [1.0, 93.0, 480.0] {
            assert!((turnover(&samples, size) / 5000.0 - 1.0).abs() < 0.03, "at {size}");
        }
        assert!(turnover(&samples, 550.0) < 1e-9);
    }

    #[test]
    fn memory_that_is_only_held_does_not_turn_over() {
        assert!(turnover(&[(sweep(10.0, 9000.0, 1024.0), 1.0)], 93.0) < 1e-9);
    }

    #[test]
    fn a_sweep_longer_than_the_sample_is_carried_to_the_resident_size() {
        let samples = [(sweep(1e5, 2000.0, 1e5), 1.0)];
        assert!((turnover(&samples, 65_536.0) / 2000.0 - 1.0).abs() < 0.03);
        assert!(turnover(&samples, 1.1e5) < 1e-9);
    }

    #[test]
    fn phases_count_by_their_cpu_time() {
        let samples = [(sweep(512.0, 4000.0, 512.0), 1.0), (sweep(10.0, 4000.0, 512.0), 3.0)];
        assert!((turnover(&samples, 93.0) / 1000.0 - 1.0).abs() < 0.03);
    }

    #[test]
    fn a_short_window_is_smoothed_only_within_its_margin() {
        let first_time = |margin_s| {
            let points = [(0.007, 100.0), (0.02, 200.0), (0.04, 400.0)];
            Sample::smoothed(&points, &[margin_s; 3], 512.0).points[0].0
        };
        assert!(
            (first_time(0.004) - 0.01).abs() < 1e-9 && (first_time(0.001) - 0.007).abs() < 1e-9
        );
    }

    #[test]
    fn no_samples_give_no_curve() {
        assert_eq!(Curve::default().footprint(), None);
    }
}
