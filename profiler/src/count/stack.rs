//! The misses of an LRU memory of every size at once (Mattson et al., 1970).
//!
//! A use misses in each memory that is too small for the units used since its last one. Every unit
//! has a mark at the time of its latest use, and a Fenwick tree counts the marks after that time.

use rustc_hash::FxHashMap;
use teesched_common::profile::BySize;

const MAX_POINTS: usize = 48;
const STEPS_PER_DOUBLING: f64 = 32.0;
/// Sizes that are never interpolated: the reach of usual TLBs, usual caches and SGX v1's EPC.
const USUAL_MIB: [f64; 6] = [6.0, 8.0, 24.0, 32.0, 48.0, 93.0];

pub struct Stack {
    /// How many pages or lines, and how much memory, one sampled unit stands for.
    group: u64,
    unit_mib: f64,
    latest_use: FxHashMap<u64, usize>,
    marks: Vec<u32>,
    now: usize,
    /// By the number of other units used in between.
    reuses: Vec<u64>,
}

impl Stack {
    pub fn new(unit_bytes: u64, group: u64) -> Self {
        Self {
            group,
            unit_mib: (unit_bytes * group) as f64 / 1_048_576.0,
            latest_use: FxHashMap::default(),
            marks: Vec::new(),
            now: 0,
            reuses: Vec::new(),
        }
    }

    pub fn touch(&mut self, unit: u64) {
        if self.now + 1 >= self.marks.len() {
            self.renumber();
        }
        self.now += 1;
        match self.latest_use.insert(unit, self.now) {
            Some(then) => {
                let between = self.latest_use.len() - self.marks_until(then);
                self.reuses[between] += 1;
                self.mark(then, -1);
            }
            None => self.reuses.push(0),
        }
        self.mark(self.now, 1);
    }

    fn mark(&mut self, mut time: usize, change: i32) {
        while let Some(count) = self.marks.get_mut(time) {
            *count = count.wrapping_add_signed(change);
            time += 1 << time.trailing_zeros();
        }
    }

    fn marks_until(&self, mut time: usize) -> usize {
        let mut count = 0;
        while time > 0 {
            count += self.marks[time] as usize;
            time &= time - 1;
        }
        count
    }

    /// Closes the gaps between the marks, so that memory grows with the units and not the uses.
    fn renumber(&mut self) {
        let mut latest_use = std::mem::take(&mut self.latest_use);
        for time in latest_use.values_mut() {
            *time = self.marks_until(*time);
        }
        self.now = latest_use.len();
        self.latest_use = latest_use;
        let covered =
            |time: usize| time.min(self.now) - (time & time.wrapping_sub(1)).min(self.now);
        self.marks = (0..4 * self.now + 256).map(|time| covered(time) as u32).collect();
    }

    /// The distinct pages or lines, each of which missed once.
    pub fn first_touches(&self) -> u64 {
        self.latest_use.len() as u64 * self.group
    }

    /// The other misses, in a memory of this size.
    pub fn misses_at(&self, size_mib: f64) -> u64 {
        let held = (size_mib / self.unit_mib) as usize;
        self.reuses.iter().skip(held).sum::<u64>() * self.group
    }

    /// From 1 MiB to the first size that has no misses.
    pub fn curve(&self) -> BySize {
        let end_mib = (self.reuses.len() + 1) as f64 * self.unit_mib;
        let step = |n: u32| ((f64::from(n) / STEPS_PER_DOUBLING).exp2() * 100.0).round() / 100.0;
        let steps = (end_mib.max(1.0).log2() * STEPS_PER_DOUBLING).ceil() as u32;
        let mut sizes: Vec<f64> = (0..=steps).map(step).chain(USUAL_MIB).collect();
        sizes.sort_by(f64::total_cmp);
        sizes.dedup();
        let mut points: Vec<_> = sizes.iter().map(|s| [*s, self.misses_at(*s) as f64]).collect();
        points.truncate(points.partition_point(|point| point[1] > 0.0) + 1);
        // Beside the first touches, a few misses more or less do not matter.
        BySize::simplified(
            &points,
            &USUAL_MIB,
            MAX_POINTS,
            1.0 + self.first_touches() as f64 / 20.0,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_misses_are_those_of_a_plain_list_at_every_size() {
        let (mut stack, mut list, mut distances) = (Stack::new(1 << 20, 1), Vec::new(), Vec::new());
        let mut state = 1_u64;
        for _ in 0..20_000 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let unit = (state >> 33) % (1 + (state >> 55));
            stack.touch(unit);
            if let Some(distance) = list.iter().position(|other| *other == unit) {
                list.remove(distance);
                distances.push(distance);
            }
            list.insert(0, unit);
        }
        assert_eq!(stack.first_touches(), list.len() as u64);
        for size in 1..600 {
            let misses = distances.iter().filter(|distance| **distance >= size).count();
            assert_eq!(stack.misses_at(size as f64), misses as u64);
        }
    }

    #[test]
    fn the_curve_of_a_sweep_keeps_its_cliff() {
        let mut stack = Stack::new(4096, 32);
        (0..3).flat_map(|_| 0..800).for_each(|unit| stack.touch(unit));
        let curve = stack.curve();
        assert_eq!((curve.at(97.0), curve.at(103.0)), (Some(51_200.0), Some(0.0)));
        assert_eq!(Stack::new(4096, 32).curve().0, [[1.0, 0.0]]);
    }
}
