//! What a run held over time, in bounded space, so that concurrent runs can be added up.

use serde::{Deserialize, Serialize};

const MAX_STEPS: usize = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub resident_mib: f64,
    pub virtual_mib: f64,
    pub threads: u64,
    pub processes: u64,
}

impl Level {
    fn max(self, other: Self) -> Self {
        Self {
            resident_mib: self.resident_mib.max(other.resident_mib),
            virtual_mib: self.virtual_mib.max(other.virtual_mib),
            threads: self.threads.max(other.threads),
            processes: self.processes.max(other.processes),
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            resident_mib: self.resident_mib + other.resident_mib,
            virtual_mib: self.virtual_mib + other.virtual_mib,
            threads: self.threads + other.threads,
            processes: self.processes + other.processes,
        }
    }

    /// The sum of the quantities, each as a share of its value in `peak`.
    fn share_of(self, peak: Self) -> f64 {
        self.resident_mib / peak.resident_mib.max(1.0)
            + self.virtual_mib / peak.virtual_mib.max(1.0)
            + self.threads as f64 / peak.threads.max(1) as f64
            + self.processes as f64 / peak.processes.max(1) as f64
    }
}

/// A step function of seconds since the epoch: each level lasts until the next, the last until `end`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    steps: Vec<(f64, Level)>,
    pub end: f64,
}

impl Timeline {
    pub fn push(&mut self, at: f64, level: Level) {
        self.end = self.end.max(at);
        if self.steps.last().is_none_or(|last| last.1 != level) {
            self.steps.push((self.end, level));
        }
        if self.steps.len() > MAX_STEPS {
            self.join_closest_steps();
        }
    }

    /// Raises one step to its neighbour, where that adds the least area. Peaks are never lost.
    fn join_closest_steps(&mut self) {
        let peak = self.peak();
        let added_area = |three: &[(f64, Level)]| {
            let joined = three[0].1.max(three[1].1).share_of(peak);
            (0..2)
                .map(|i| (joined - three[i].1.share_of(peak)) * (three[i + 1].0 - three[i].0))
                .sum()
        };
        let areas = self.steps.windows(3).map(added_area).enumerate();
        if let Some((i, _)) = areas.min_by(|a: &(usize, f64), b| a.1.total_cmp(&b.1)) {
            let (_, next) = self.steps.remove(i + 1);
            self.steps[i].1 = self.steps[i].1.max(next);
        }
    }

    pub fn start(&self) -> f64 {
        self.steps.first().map_or(self.end, |step| step.0)
    }

    pub fn peak(&self) -> Level {
        self.steps.iter().fold(Level::default(), |peak, step| peak.max(step.1))
    }

    fn at(&self, time: f64) -> Level {
        match self.steps.partition_point(|step| step.0 <= time) {
            after if after > 0 && time < self.end => self.steps[after - 1].1,
            _ => Level::default(),
        }
    }

    pub fn sum(parts: &[&Self]) -> Self {
        let edges =
            |part: &&Self| part.steps.iter().map(|s| s.0).chain([part.end]).collect::<Vec<_>>();
        let mut times: Vec<f64> = parts.iter().flat_map(edges).collect();
        times.sort_by(f64::total_cmp);
        let mut sum = Self::default();
        for time in times {
            sum.push(
                time,
                parts.iter().fold(Level::default(), |all, part| all.plus(part.at(time))),
            );
        }
        sum
    }

    /// This run's share of the memory in `whole`, over the time in which it held memory itself.
    pub fn share_of(&self, whole: &Self) -> f64 {
        let ends = self.steps.iter().skip(1).map(|step| step.0).chain([self.end]);
        let (mut own, mut all) = (0.0, 0.0);
        for ((start, level), end) in self.steps.iter().zip(ends) {
            let weight = level.resident_mib * (end - start);
            own += weight * level.resident_mib;
            all += weight * whole.at(start.midpoint(end)).resident_mib;
        }
        if all > 0.0 { (own / all).min(1.0) } else { 1.0 }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn holding(resident_mib: f64, from: f64, to: f64) -> Timeline {
        let level = Level { resident_mib, virtual_mib: resident_mib, threads: 1, processes: 1 };
        Timeline { steps: vec![(from, level)], end: to }
    }

    #[test]
    fn only_overlapping_runs_add_up() {
        let (a, b, c) =
            (holding(100.0, 0.0, 2.0), holding(50.0, 1.0, 3.0), holding(120.0, 3.0, 4.0));
        let peak = Timeline::sum(&[&a, &b, &c]).peak();
        assert_eq!((peak.resident_mib as u64, peak.processes), (150, 2));
    }

    #[test]
    fn a_long_run_keeps_its_peak_and_its_quiet_phase_in_bounded_space() {
        let mut line = Timeline::default();
        for second in 0..100_000 {
            let base = if second < 50_000 { 1000.0 } else { 10.0 };
            let spike = if second == 777 { 4000.0 } else { 0.0 };
            let resident_mib = base + spike + f64::from(second % 7);
            line.push(second.into(), Level { resident_mib, ..Level::default() });
        }
        assert!(line.steps.len() <= MAX_STEPS);
        assert_eq!(line.peak().resident_mib as u64, 5000);
        assert!(line.at(50_100.0).resident_mib < 20.0);
    }
}
