//! What one run would cost on each platform, by the controller's own decision.
//!
//! The constants are judgements. They bound what accounting did not record.

use std::ops::AddAssign;

use anyhow::Result;
use serde::Serialize;
use teesched_common::profile::{Machine, Profile};
use teesched_common::refusal::Code;
use teesched_common::site::Site;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{Candidate, Reason, Request, decide};

use crate::allocation::Allocation;
use crate::usage::Usage;

/// The least protection that a job can ask for.
const LEVEL: &str = "confidential";
/// Accounting counts whole seconds.
const SHORTEST_S: f32 = 0.5;
/// A job that kept no more CPUs busy is taken to have one thread.
const ONE_THREAD: f32 = 1.05;
/// The fewest CPUs that a job with several threads keeps busy.
const FEWEST_BUSY: f32 = 1.1;
/// A start-up has no interval of its own. It may be this many times shorter or longer.
const STARTUP_DOUBT: f64 = 2.0;
const LEAST_MIB: f32 = 16.0;
const MOST_MIB_PER_CPU: f32 = 8192.0;
/// A use of memory that is at most this many times larger gets no prediction of its own.
const SAME_MEMORY: f32 = 1.02;
const MOST_IO_MIB_PER_S: f32 = 50.0;
/// The share of its CPUs that a job keeps busy when its threads wake each other the most.
const WAITING_SHARE: f32 = 1.0 / 3.0;

/// A figure, and the ends of its range.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Range {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Range {
    fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { value: change(self.value), low: change(self.low), high: change(self.high) }
    }

    fn reach(&mut self, other: Self) {
        (self.low, self.high) = (self.low.min(other.low), self.high.max(other.high));
    }
}

/// The ends add up as the figures do. One model predicts every job, so its errors do not cancel.
impl AddAssign for Range {
    fn add_assign(&mut self, other: Self) {
        self.value += other.value;
        self.low += other.low;
        self.high += other.high;
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Cost {
    pub extra_cpu_hours: Range,
    pub gib_hours: f64,
    /// From a larger allocation that is held for longer.
    pub extra_gib_hours: Range,
    /// Routing would send the job there only with a profile, or if its user named the platform.
    pub is_unproven: bool,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.extra_cpu_hours += other.extra_cpu_hours;
        self.gib_hours += other.gib_hours;
        self.extra_gib_hours += other.extra_gib_hours;
        self.is_unproven |= other.is_unproven;
    }
}

/// Why a platform could not take a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Refused(Code),
    /// Routing counts this as too much memory.
    EnclaveSize,
}

pub type Answer = std::result::Result<Cost, Obstacle>;

/// Each platform's answer, in the order of their names.
pub fn of(site: &Site, model: &Model, whole: &Allocation, used: Usage) -> Result<Vec<Answer>> {
    if let Some(code) = whole.fault {
        return Ok(vec![Err(Obstacle::Refused(code)); site.platforms.len()]);
    }
    let (given, used) = (&whole.on_each_node(), used.on_each_of(whole.nodes));
    let ask = |guess: Guess, answer: &mut dyn FnMut(usize, &Candidate)| -> Result<()> {
        let profile = profile(given, guess.used, guess.threads);
        let request = Request {
            levels: vec![LEVEL.into()],
            nodes: given.nodes,
            cpus: Some(given.cpus),
            mem_mib: guess.mem_mib.map(|mib| mib.ceil() as u64),
            profile: Some(&profile),
            ..Request::default()
        };
        let choice = decide(site, model, &request)?;
        choice.candidates.iter().enumerate().for_each(|(at, candidate)| answer(at, candidate));
        Ok(())
    };
    let mut answers = Vec::with_capacity(site.platforms.len());
    // As in routing, a job whose use of memory is unknown is taken to use what it asks for.
    let likely = Usage { resident_mib: used.resident_mib.or(given.mem_mib), ..used };
    ask(
        Guess { used: likely, threads: Threads::Busy, mem_mib: given.mem_mib },
        &mut |_, candidate| {
            let cost = cost(whole, candidate).ok_or(Obstacle::Refused(Code::NoModel));
            answers.push(obstacle(candidate).map_or(cost, Err));
        },
    )?;
    for extreme in extremes(given, used).into_iter().flatten() {
        ask(extreme, &mut |at, candidate| {
            if let (Ok(likely), Some(extreme)) = (&mut answers[at], cost(whole, candidate)) {
                likely.extra_cpu_hours.reach(extreme.extra_cpu_hours);
                likely.extra_gib_hours.reach(extreme.extra_gib_hours);
            }
        })?;
    }
    Ok(answers)
}

/// A run, with one choice of what was not recorded.
#[derive(Clone, Copy)]
struct Guess {
    used: Usage,
    threads: Threads,
    mem_mib: Option<f32>,
}

/// Accounting has no count of a job's threads.
#[derive(Clone, Copy)]
enum Threads {
    /// As few as its CPU use allows.
    Busy,
    /// One for each CPU, which then waited for each other.
    Allocated,
}

impl Threads {
    fn count(self, given: &Allocation, used: Usage) -> u32 {
        match (used.cpu_s.map(|cpu_s| cpu_s / given.elapsed_s.max(SHORTEST_S)), self) {
            (Some(..=ONE_THREAD), _) => 1,
            (Some(busy), Self::Busy) => given.cpus.min(busy.ceil() as u32),
            _ => given.cpus,
        }
    }
}

/// The run with the cheapest and with the dearest figures in place of those that are missing.
fn extremes(given: &Allocation, used: Usage) -> [Option<Guess>; 3] {
    let (cpus, elapsed_s) = (given.cpus as f32, given.elapsed_s.max(SHORTEST_S));
    let filled = |busy: f32, resident_mib: f32, io_mib: f32| Usage {
        cpu_s: used.cpu_s.or(Some(busy * elapsed_s)),
        resident_mib: used.resident_mib.or(Some(resident_mib)),
        read_mib: used.read_mib.or(Some(io_mib / 2.0)),
        written_mib: used.written_mib.or(Some(io_mib / 2.0)),
        ..used
    };
    let usual_mib = (cpus * MOST_MIB_PER_CPU).max(used.most_resident_mib);
    let most_mib = given.mem_mib.unwrap_or(usual_mib);
    let most_resident_mib =
        used.resident_mib.map_or(most_mib, |_| used.most_resident_mib.min(most_mib));
    let cheapest = Guess {
        used: filled(1.0, LEAST_MIB.min(most_mib), 0.0),
        threads: Threads::Busy,
        mem_mib: given.mem_mib,
    };
    let dear = |busy: f32| Guess {
        used: Usage {
            resident_mib: Some(most_resident_mib),
            ..filled(busy.max(FEWEST_BUSY), most_mib, MOST_IO_MIB_PER_S * elapsed_s)
        },
        threads: Threads::Allocated,
        mem_mib: Some(most_mib),
    };
    // With no I/O and its fewest threads, the likely run is otherwise the cheapest already.
    let may_be_cheaper = used.cpu_s.and(used.resident_mib).is_none();
    let may_be_dearer = may_be_cheaper
        || used.resident_mib.is_some_and(|mib| most_resident_mib > mib * SAME_MEMORY)
        || used.read_mib.and(used.written_mib).and(given.mem_mib).is_none()
        || Threads::Busy.count(given, used) < Threads::Allocated.count(given, used);
    let may_be_idler = used.cpu_s.is_none() && cpus * WAITING_SHARE > FEWEST_BUSY;
    [
        may_be_cheaper.then_some(cheapest),
        may_be_dearer.then(|| dear(cpus * WAITING_SHARE)),
        may_be_idler.then(|| dear(FEWEST_BUSY)),
    ]
}

fn profile(given: &Allocation, used: Usage, threads: Threads) -> Profile {
    let elapsed_s = given.elapsed_s.max(SHORTEST_S);
    let cpu_s = used.cpu_s.map(|cpu_s| cpu_s.min(elapsed_s * given.cpus as f32));
    let bytes = |mib: Option<f32>| mib.map(|mib| (f64::from(mib) * 1_048_576.0) as u64);
    // Each task's largest size is counted, with the pages that the tasks share.
    let resident_mib = used.resident_mib.map(|mib| given.mem_mib.map_or(mib, |all| mib.min(all)));
    Profile {
        is_accounted: true,
        elapsed_s: Some(elapsed_s.into()),
        cpu_s: cpu_s.map(f64::from),
        system_s: used.system_s.map(f64::from),
        peak_resident_mib: resident_mib.map(f64::from),
        peak_threads: Some(threads.count(given, used).into()),
        read_bytes: bytes(used.read_mib),
        written_bytes: bytes(used.written_mib),
        machine: Machine { cpus: Some(given.cpus), ..Machine::default() },
        ..Profile::default()
    }
}

/// Naming the platform, or a profile, overcomes these.
fn is_doubt(reason: &Reason) -> bool {
    matches!(reason, Reason::Unproven | Reason::Forks { known: false })
}

fn obstacle(candidate: &Candidate) -> Option<Obstacle> {
    Some(match candidate.reasons.iter().find(|reason| !is_doubt(reason))? {
        Reason::Enclave { .. } => Obstacle::EnclaveSize,
        other => Obstacle::Refused(other.code()),
    })
}

fn cost(given: &Allocation, candidate: &Candidate) -> Option<Cost> {
    let offer = candidate.offer.as_ref()?;
    let (predicted, limits) = (&offer.prediction, &offer.limits);
    let (mib, native_mib) = (limits.mem_mib?, limits.native_mem_mib?);
    let (native_s, startup_s) = (f64::from(given.elapsed_s), predicted.startup_s);
    // The time to free a guest is known only as a bound.
    let teardown_s = candidate.platform.teardown_s(mib);
    let held_h = Range {
        value: native_s * predicted.slowdown + startup_s,
        low: native_s * predicted.low + startup_s / STARTUP_DOUBT,
        high: native_s * predicted.high + startup_s * STARTUP_DOUBT + teardown_s,
    }
    .map(|held_s| held_s / 3600.0);
    let gib = |mib: u64| mib as f64 / 1024.0 * f64::from(given.nodes);
    let cpus = f64::from(given.cpus) + f64::from(limits.added_cpus) * f64::from(given.nodes);
    let gib_hours = gib(native_mib) * native_s / 3600.0;
    Some(Cost {
        extra_cpu_hours: held_h.map(|hours| hours * cpus - given.cpu_hours()),
        gib_hours,
        extra_gib_hours: held_h.map(|hours| hours * gib(mib) - gib_hours),
        is_unproven: candidate.platform.tee.is_enclave() || candidate.reasons.iter().any(is_doubt),
    })
}
