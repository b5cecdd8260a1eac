//! What the link between guests adds to a job on several nodes.
//!
//! The busiest rank waits for each message, and the busiest node for each byte, less what both
//! wait natively. No published job was timed across guests, so the margins here are judgements.

use serde::Deserialize;

use super::prediction::Prediction;
use super::regression::{MAX_SLOWDOWN, within};
use super::signals::extent;
use super::warning::Warning;
use teesched_common::Result;
use teesched_common::profile::{Crossing, Profile};
use teesched_common::workload::Workload;

/// Expected of WireGuard between guests, from a guest's published ping times and the measured CPU
/// cost of carrying its frames: the best case, the usual one and the worst.
const EXPECTED: [Network; 3] = [
    Network { round_trip_s: 0.3e-3, gbit: 10.0 },
    Network { round_trip_s: 0.5e-3, gbit: 7.0 },
    Network { round_trip_s: 0.7e-3, gbit: 5.0 },
];
/// EDR InfiniBand.
const RDMA: Network = Network { round_trip_s: 3e-6, gbit: 100.0 };
/// How far a job's link may be from the calibrated one.
const CALIBRATED_MARGIN: f64 = 1.2;
/// The round trips that a message costs. It may travel beside others or during computation, it is
/// usually one way of an exchange, and at worst it awaits an answer.
const TRIPS: [f64; 3] = [0.05, 0.5, 1.0];
/// The same for a byte's time on the link. At worst, a node sends and receives by turns.
const TRANSFERS: [f64; 3] = [0.25, 1.0, 2.0];
/// With more ranks on a node its bytes grow by this power of them: not at all, as the surface of
/// a volume, or as when all talk to all.
const SURFACE: [f64; 3] = [0.0, 2.0 / 3.0, 1.0];
/// The messages and bytes a second of a job that was not counted: silent, modest, tightly coupled.
const ASSUMED: [[f64; 2]; 3] = [[0.0, 0.0], [500.0, 50e6], [5000.0, 500e6]];
/// A job loses badly from this much extra time.
const BAD: f64 = 0.5;
/// The most of a recorded run's time that is put down to the link.
const MOST_OF_A_RECORDING: f64 = 0.9;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Network {
    round_trip_s: f64,
    /// Gbit/s.
    gbit: f64,
}

/// What a site measured over TCP between two of a platform's nodes.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Link {
    inside: Network,
    native: Network,
    /// Whether the nodes have RDMA, which a native job would use instead of TCP.
    has_rdma: bool,
}

/// The extra time for each second of native time.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cost {
    low: f64,
    pub usual: f64,
    high: f64,
    pub is_counted: bool,
    is_calibrated: bool,
}

impl Network {
    fn seconds(self, case: usize, [messages, bytes]: [f64; 2]) -> f64 {
        messages * TRIPS[case] * self.round_trip_s + bytes * TRANSFERS[case] * 8e-9 / self.gbit
    }

    fn slowed(self, factor: f64) -> Self {
        Self { round_trip_s: self.round_trip_s * factor, gbit: self.gbit / factor }
    }
}

impl Link {
    pub fn check(&self) -> Result<()> {
        let both = [self.inside, self.native];
        within("round_trip_s", &both.map(|network| network.round_trip_s), 0.0, 1e3)?;
        within("gbit", &both.map(|network| network.gbit), 1e-9, 1e6)
    }
}

impl Cost {
    pub fn of(link: Option<&Link>, workload: &Workload) -> Self {
        let nodes = f64::from(workload.nodes);
        let inside = link.map_or(EXPECTED, |link| {
            [1.0 / CALIBRATED_MARGIN, 1.0, CALIBRATED_MARGIN].map(|by| link.inside.slowed(by))
        });
        let native = link.filter(|link| !link.has_rdma).map_or(RDMA, |link| link.native);
        let counted = workload.profile.and_then(|profile| rates(profile, nodes, workload.cpus));
        // A run on one machine has not waited for any network yet.
        let was_local = counted.is_some() && workload.profile.is_some_and(|p| p.nodes.is_none());
        let rates = counted.unwrap_or(ASSUMED);
        let [low, usual, high] = [0, 1, 2].map(|case| {
            let natively = native.seconds(case, rates[case]);
            let extra = (inside[case].seconds(case, rates[case]) - natively).max(0.0);
            if was_local { extra / (1.0 + natively) } else { extra }
        });
        let (low, high) = (low.min(usual), high.max(usual));
        Self { low, usual, high, is_counted: counted.is_some(), is_calibrated: link.is_some() }
    }

    pub fn add_to(&self, prediction: &mut Prediction) {
        let add = |figures: [&mut f64; 3]| {
            for (figure, extra) in figures.into_iter().zip([self.low, self.usual, self.high]) {
                *figure = (*figure + extra).min(MAX_SLOWDOWN);
            }
        };
        add([&mut prediction.low, &mut prediction.slowdown, &mut prediction.high]);
        prediction.low = prediction.low.min(prediction.slowdown).max(1.0);
        if let Some(other) = &mut prediction.at_sample_size {
            add([&mut other.low, &mut other.slowdown, &mut other.high]);
        }
        let warnings = [
            (self.is_counted && self.usual >= BAD, Warning::NeedsRdma { extra: self.usual }),
            (!self.is_counted, Warning::TrafficUncounted),
            (!self.is_calibrated, Warning::LinkRough),
        ];
        let given = warnings.into_iter().filter_map(|(holds, warning)| holds.then_some(warning));
        prediction.warnings.extend(given);
    }

    /// Thins the traffic of a run between guests that cannot have waited so long for it. Its
    /// messages must have overlapped, and will again.
    pub fn fit_into(&self, recording: &mut Profile) {
        let share = (MOST_OF_A_RECORDING / self.usual).min(1.0);
        for crossing in recording.traffic.iter_mut().flat_map(|traffic| &mut traffic.across) {
            crossing.messages = (crossing.messages as f64 * share) as u64;
            crossing.bytes = (crossing.bytes as f64 * share) as u64;
        }
    }
}

/// The job's messages and bytes a second: the least, the likely and the most.
fn rates(profile: &Profile, nodes: f64, cpus: Option<u32>) -> Option<[[f64; 2]; 3]> {
    let (traffic, seconds) = (profile.traffic.as_ref()?, extent(profile.quiet_s())?);
    let (seen_nodes, [messages, bytes]) = nearest(&traffic.across, nodes)?;
    let (cpus, seen_cpus) = (cpus.map(f64::from), profile.machine.cpus.map(f64::from));
    let (cpus_of_a_node, pace) = match traffic.ranks.map(f64::from) {
        Some(ranks) => {
            let threads = profile.working_threads().map_or(ranks, f64::from).max(ranks);
            // Ranks that took turns on the sample's CPUs will talk faster on their own.
            let running = cpus.map_or(ranks, |cpus| ranks.min(nodes * cpus));
            (Some(threads / seen_nodes), seen_cpus.map_or(1.0, |seen| running / seen.max(1.0)))
        }
        None => (seen_cpus, 1.0),
    };
    let fuller = cpus.zip(cpus_of_a_node).map_or(1.0, |(job, seen)| (job / seen.max(1.0)).max(1.0));
    // Nothing shows how the traffic changes with other nodes than were seen.
    let doubt = (nodes / seen_nodes).max(seen_nodes / nodes).sqrt();
    let mut rates = [0, 1, 2].map(|case| {
        let rate = pace.max(1.0) * [1.0 / doubt, 1.0, doubt][case] / seconds;
        [messages * rate, bytes * rate * fuller.powf(SURFACE[case])]
    });
    // A recording misses short connections and UDP. Only in guests does its time include them.
    if traffic.ranks.is_none() && profile.guest.is_none() {
        rates[2] = [0, 1].map(|at| rates[2][at].max(ASSUMED[1][at]));
    }
    Some(rates)
}

/// The nodes nearest to the job's for which there are counts, and those counts.
fn nearest(across: &[Crossing], nodes: f64) -> Option<(f64, [f64; 2])> {
    let point = |at: &Crossing| (f64::from(at.nodes), [at.messages as f64, at.bytes as f64]);
    let above = across.iter().map(point).find(|(seen, _)| *seen >= nodes);
    let below = across.iter().map(point).rfind(|(seen, _)| *seen < nodes);
    let (Some((fewer, from)), Some((more, to))) = (below, above) else { return above.or(below) };
    let way = (nodes - fewer) / (more - fewer);
    Some((nodes, [0, 1].map(|at| from[at] + way * (to[at] - from[at]))))
}
