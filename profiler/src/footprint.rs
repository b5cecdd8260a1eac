//! Sampling the referenced bits: clear them, then read how many are set after growing windows.
//!
//! The command is never stopped. It pays for a sample when the CPU sets each bit again, and for the
//! profiler's walks over its page tables if it has no CPU to spare; samples are spaced by that cost.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use nix::unistd::Pid;
use teesched_common::profile::Footprint;

use crate::curve::{self, Curve, Sample};
use crate::marking::Marking;
use crate::procfs;
use crate::tree::Tree;

/// The share of the command's time that sampling may take.
const BUDGET: f64 = 0.015;
/// The share of a spare CPU that the walks may take.
const SPARE_BUDGET: f64 = 0.08;
const FIRST_SAMPLE_S: f64 = 0.02;
const FIRST_WINDOW_S: f64 = 0.002;
/// Samples thin out as a run goes on, which also gives the long windows that large sizes need.
const SAMPLES_PER_LIFETIME: f64 = 10.0;
const SPACING_S: (f64, f64) = (0.15, 300.0);
/// The tree is allocating while it grows by this factor in this much time, on both clocks.
const ALLOCATION: (f64, f64) = (1.01, 0.06);

struct Watched {
    cleared_cpu_s: f64,
    cleared_resident_mib: f64,
    cpu_s: f64,
    touched_mib: f64,
}

struct Reading {
    wall_s: f64,
    cpu_s: f64,
    touched_mib: f64,
    /// How long the walks took, which blurs the moment of the reading.
    blur_s: f64,
}

/// A sample in progress. Times are seconds into the run.
struct Window {
    opened_s: f64,
    /// The tree's CPU time when it opened.
    run_cpu_s: f64,
    watched: HashMap<Pid, Watched>,
    readings: Vec<Reading>,
    next_reading_s: f64,
    resident_mib: f64,
    walks_s: f64,
    during_allocation: bool,
}

/// When the tree last grew, and to what.
#[derive(Default)]
struct Growth {
    wall_s: f64,
    cpu_s: f64,
    resident_mib: f64,
}

impl Growth {
    fn is_going_on(&mut self, wall_s: f64, tree: &Tree) -> bool {
        let (cpu_s, resident_mib) = (tree.cpu_s(), tree.level().resident_mib);
        if resident_mib > self.resident_mib * ALLOCATION.0 + 1.0 {
            *self = Self { wall_s, cpu_s, resident_mib };
        }
        self.resident_mib = self.resident_mib.min(resident_mib);
        (wall_s - self.wall_s).min(cpu_s - self.cpu_s) < ALLOCATION.1
    }
}

pub struct Sampler {
    started: Instant,
    cpus: f64,
    marking: Marking,
    curve: Curve,
    /// The CPU time that the samples in `curve` stand for.
    covered_cpu_s: f64,
    window: Option<Window>,
    opened: u32,
    /// When the samples before `window` have been paid for.
    paid_until_s: f64,
    growth: Growth,
}

impl Sampler {
    pub fn new(cpus: u32) -> Self {
        Self {
            marking: Marking::default(),
            started: Instant::now(),
            cpus: cpus.into(),
            curve: Curve::default(),
            covered_cpu_s: 0.0,
            window: None,
            opened: 0,
            paid_until_s: 0.0,
            growth: Growth::default(),
        }
    }

    fn now_s(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// Does whatever is due, and returns the time until its next reading.
    pub fn step(&mut self, tree: &mut Tree) -> Duration {
        let now = self.now_s();
        let allocating = self.growth.is_going_on(now, tree);
        if now > self.window.as_ref().map_or(FIRST_SAMPLE_S, |w| self.closing_s(w, allocating)) {
            self.reopen(tree, allocating);
        } else if let Some(window) = self.window.as_mut().filter(|w| now >= w.next_reading_s) {
            window.read(tree, self.started);
        }
        let next_s = self.window.as_ref().map_or(FIRST_SAMPLE_S, |w| w.next_reading_s);
        Duration::from_secs_f64((next_s - self.now_s()).clamp(0.0, SPACING_S.1))
    }

    /// When `window` will have lasted long enough to pay for itself and the samples before it.
    fn paid_s(&self, window: &Window) -> f64 {
        let Some(last) = window.readings.last() else { return f64::INFINITY };
        let busy_cpus = last.cpu_s / last.wall_s;
        let is_last = |r: &&Reading| curve::is_level(r.touched_mib, last.touched_mib);
        let whole = window.readings.iter().find(is_last).unwrap_or(last);
        let marking_s = self.marking.seconds(last.touched_mib, whole.cpu_s);
        let taken_s = if busy_cpus + 0.5 < self.cpus { 0.0 } else { window.walks_s };
        let price_s = (marking_s + taken_s) / busy_cpus.max(1.0) / BUDGET;
        window.opened_s.max(self.paid_until_s) + price_s.max(window.walks_s / SPARE_BUDGET)
    }

    fn closing_s(&self, window: &Window, allocating: bool) -> f64 {
        let mut spacing_s =
            (window.opened_s / SAMPLES_PER_LIFETIME).clamp(SPACING_S.0, SPACING_S.1);
        if allocating {
            // What a job does with its memory shows only once it has it.
            spacing_s = (spacing_s * 2.0).max(window.opened_s.min(2.0));
        } else if window.during_allocation
            && window.opened_s >= self.paid_until_s
            && !window.readings.is_empty()
        {
            return window.opened_s;
        }
        // Multiples of the golden ratio never fall into step with a periodic program.
        let jitter = 1.0 + 0.2 * (f64::from(self.opened) * 0.618_034).fract();
        window.opened_s + (self.paid_s(window) - window.opened_s).max(spacing_s) * jitter
    }

    fn reopen(&mut self, tree: &mut Tree, allocating: bool) {
        if let Some(window) = self.window.take() {
            self.paid_until_s = self.paid_s(&window);
            // A sample stands for the time that is nearer to it than to its neighbours.
            let until_cpu_s = window.run_cpu_s.midpoint(tree.cpu_s()).max(self.covered_cpu_s);
            if let Some(sample) = window.sample(&self.marking) {
                self.curve.add_sample(&sample, until_cpu_s - self.covered_cpu_s);
                self.covered_cpu_s = until_cpu_s;
            }
        }
        self.opened += 1;
        self.marking.refine();
        self.window = Some(Window::open(tree, self.started, allocating));
    }

    /// Why there is no curve.
    pub fn obstacle(&self) -> &'static str {
        match &self.window {
            Some(window) if window.watched.is_empty() && self.opened > 1 => {
                "/proc/PID/clear_refs is not writable"
            }
            _ => "the run was too short or too idle",
        }
    }

    /// The curve so far, for a run that has used `cpu_s`.
    pub fn footprint(&self, cpu_s: f64) -> Option<Footprint> {
        let mut curve = self.curve.clone();
        // A window cut short cannot tell a small loop from the start of a long sweep.
        let telling = |w: &&Window| w.readings.len() >= 3 || w.is_whole() || self.opened == 1;
        if let Some(sample) =
            self.window.as_ref().filter(telling).and_then(|w| w.sample(&self.marking))
        {
            curve.add_sample(&sample, cpu_s - self.covered_cpu_s);
        }
        curve.footprint()
    }
}

/// Runs a walk over a process's page tables, and returns its CPU time halfway through.
fn halfway<T>(pid: Pid, walk: impl FnOnce() -> Option<T>) -> Option<(T, f64)> {
    let before = procfs::cpu_s(pid)?;
    let result = walk()?;
    Some((result, before.midpoint(procfs::cpu_s(pid)?)))
}

pub fn own_cpu_s() -> f64 {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(0.0, |now| Duration::from(now).as_secs_f64())
}

impl Window {
    fn open(tree: &Tree, started: Instant, during_allocation: bool) -> Self {
        let (before_s, own_before_s) = (started.elapsed().as_secs_f64(), own_cpu_s());
        let clear = |(pid, cleared_resident_mib)| {
            let ((), cleared_cpu_s) = halfway(pid, || procfs::clear_referenced(pid).then_some(()))?;
            Some((
                pid,
                Watched { cleared_cpu_s, cleared_resident_mib, cpu_s: 0.0, touched_mib: 0.0 },
            ))
        };
        let watched = tree.members().into_iter().filter_map(clear).collect();
        let opened_s = before_s.midpoint(started.elapsed().as_secs_f64());
        Self {
            opened_s,
            run_cpu_s: tree.cpu_s(),
            watched,
            readings: Vec::new(),
            next_reading_s: opened_s + FIRST_WINDOW_S,
            resident_mib: 0.0,
            walks_s: own_cpu_s() - own_before_s,
            during_allocation,
        }
    }

    fn read(&mut self, tree: &mut Tree, started: Instant) {
        let (before_s, own_before_s) = (started.elapsed().as_secs_f64(), own_cpu_s());
        let mut resident_mib = 0.0;
        for (pid, _) in tree.members() {
            let Some((rollup, cpu_s)) = halfway(pid, || tree.rollup(pid)) else { continue };
            let Some(watched) = self.watched.get_mut(&pid) else { continue };
            // A first touch is an allocation, which the page faults count, not a page turned over.
            let new_mib = (rollup.resident - watched.cleared_resident_mib).max(0.0);
            watched.touched_mib = watched.touched_mib.max(rollup.referenced - new_mib);
            watched.cpu_s = watched.cpu_s.max(cpu_s - watched.cleared_cpu_s);
            resident_mib += rollup.resident;
        }
        if resident_mib <= 0.0 && !self.readings.is_empty() {
            // Every watched process has ended.
            self.next_reading_s = f64::MAX;
            return;
        }
        let reading = Reading {
            blur_s: started.elapsed().as_secs_f64() - before_s,
            wall_s: before_s.midpoint(started.elapsed().as_secs_f64()) - self.opened_s,
            cpu_s: self.watched.values().map(|w| w.cpu_s).sum(),
            touched_mib: self.watched.values().map(|w| w.touched_mib).sum(),
        };
        let level = self.readings.last().is_some_and(|last| {
            reading.cpu_s > last.cpu_s && curve::is_level(last.touched_mib, reading.touched_mib)
        });
        self.next_reading_s = self.opened_s + reading.wall_s * if level { 6.0 } else { 2.0 };
        self.resident_mib = self.resident_mib.max(resident_mib);
        self.walks_s += own_cpu_s() - own_before_s;
        self.readings.push(reading);
        if self.is_whole() {
            self.next_reading_s = f64::MAX;
        }
    }

    /// Whether all of a steady job's memory has been touched, so that no walk could find more.
    fn is_whole(&self) -> bool {
        let [.., _, last] = self.readings.as_slice() else { return false };
        !self.during_allocation && curve::is_level(last.touched_mib, self.resident_mib)
    }

    fn sample(&self, marking: &Marking) -> Option<Sample> {
        let tick_s =
            ClockId::CLOCK_MONOTONIC_COARSE.res().map_or(0.01, |t| Duration::from(t).as_secs_f64());
        let steady =
            self.readings.iter().find(|r| r.wall_s > 8.0 * tick_s).or(self.readings.last())?;
        if self.readings.last()?.cpu_s <= 0.0 {
            return None;
        }
        let busy_cpus = steady.cpu_s / steady.wall_s;
        let mut points: Vec<(f64, f64)> = Vec::new();
        let mut margins_s = Vec::new();
        for reading in &self.readings {
            // The kernel updates a running thread's CPU time once a tick. Within that slack, the
            // wall clock and the use of the CPUs over a longer window know better.
            let slack_s = tick_s * busy_cpus.ceil();
            let cpu_s = (busy_cpus * reading.wall_s)
                .clamp(reading.cpu_s - slack_s, reading.cpu_s + slack_s);
            let undisturbed_s = cpu_s - marking.seconds(reading.touched_mib, cpu_s);
            if undisturbed_s > points.last().map_or(0.0, |last| last.0) {
                points.push((undisturbed_s, reading.touched_mib));
                margins_s.push(slack_s + reading.blur_s * busy_cpus / 2.0);
            }
        }
        if self.is_whole() {
            let (cpu_s, touched_mib) = *points.last()?;
            points.push((2.0 * cpu_s, touched_mib));
        }
        Some(Sample::smoothed(&points, &margins_s, self.resident_mib))
    }
}
