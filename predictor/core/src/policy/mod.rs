//! The decision: which platforms can take a job, and which of them is best.

mod constraint;
mod evidence;
mod grant;
mod limits;
mod nodes;
mod queue;
pub mod rank;
mod reason;
mod recording;
mod request;
mod rules;
mod sealed;
mod share;
mod wording;

pub use constraint::needed_features;
pub use evidence::{Evidence, Need};
pub use limits::Limits;
pub use nodes::Footprint;
pub use queue::Booking;
pub use reason::Reason;
pub use request::{Cluster, Placement, Request};

use crate::model::{Model, Prediction};
use nodes::Node;
use queue::Queue;
use rank::Bid;
use recording::Shortfall;
use teesched_common::site::{Launcher, Platform, Requirement, Site};
use teesched_common::{Result, fail};

/// One platform's answer to a request.
#[derive(Debug, Clone)]
pub struct Candidate<'a> {
    pub platform: &'a Platform,
    /// `None` where the platform has no model, or cannot give the job its number of nodes.
    pub offer: Option<Offer>,
    /// Why it cannot take the job; empty if it can.
    pub reasons: Vec<Reason>,
    /// For an enclave that meets the level.
    pub evidence: Option<Evidence>,
}

#[derive(Debug, Clone)]
pub struct Offer {
    pub prediction: Prediction,
    pub bid: Bid,
    /// Until the job starts, or an array's last task does. `None` without a snapshot.
    pub wait_s: Option<f64>,
    /// What the job would add to the snapshot's queue.
    pub booking: Option<Booking>,
    /// How long the job should take here. `None` if nothing gives its native time.
    pub predicted_s: Option<f64>,
    /// The native time behind it, unless that is only the user's limit.
    pub native_s: Option<f64>,
    pub limits: Limits,
    /// The job's constraint on this platform: the user's and the platform's together.
    pub constraint: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Choice<'a> {
    pub requirement: Requirement,
    /// Every platform, by name.
    pub candidates: Vec<Candidate<'a>>,
    chosen: Option<usize>,
    /// Why the chosen platform cannot start the job yet.
    outage: Option<Reason>,
    /// Why the job's recording counts only as a sample.
    shortfall: Option<Shortfall>,
}

impl<'a> Choice<'a> {
    /// `None` on a refusal, and for level `none`.
    pub fn chosen(&self) -> Option<(&'a Platform, &Offer)> {
        let candidate = &self.candidates[self.chosen?];
        Some((candidate.platform, candidate.offer.as_ref()?))
    }
}

/// Chooses a platform, as [`rank`] describes. Errors are faults in the request itself; a refusal
/// is a choice with nothing chosen.
pub fn decide<'a>(site: &'a Site, model: &Model, request: &Request) -> Result<Choice<'a>> {
    let requirement = site.requirement(&request.levels)?;
    if let Some(name) = request.platform {
        site.platform(name)?;
    }
    if let Some(ceiling) = request.max_slowdown.filter(|c| c.is_nan() || *c < 1.0) {
        fail!("a slowdown of at most {ceiling} cannot be met; give 1 or more, such as 1.5");
    }
    let request = Request { nodes: nodes::likely(site, request, &requirement), ..request.clone() };
    let (shortfall, profile) = (request.shortfall(), request.counted_profile());
    let request = &Request { profile: profile.as_deref(), ..request };
    // One time for all, or the platform with the shortest default would look the fastest.
    let met = site.platforms.values().filter(|p| requirement.missing_from(p).next().is_none());
    let sized_s = met.map(|p| limits::native_s(p, request)).fold(0.0, f64::max);
    let sized_s = if sized_s > 0.0 && sized_s.is_finite() { sized_s } else { limits::ENDLESS_S };
    let native_s = request.recorded_s().unwrap_or(sized_s);
    let consider = |platform| consider(site, model, request, &requirement, platform, native_s);
    let mut candidates: Vec<_> = site.platforms.values().map(consider).collect();
    let (mut chosen, mut outage) = (None, None);
    if !requirement.is_none() {
        chosen = best(&candidates, |candidate| candidate.reasons.is_empty());
        // Whoever names a platform hears that it is down.
        if chosen.is_none() && request.platform.is_none() {
            (chosen, outage) = await_a_guest(&mut candidates).unzip();
        }
    }
    Ok(Choice { requirement, candidates, chosen, outage, shortfall })
}

fn best(candidates: &[Candidate], test: impl Fn(&Candidate) -> bool) -> Option<usize> {
    let qualified = candidates.iter().enumerate().filter(|(_, candidate)| test(candidate));
    let bids = qualified.filter_map(|(at, candidate)| Some((at, candidate.offer.as_ref()?.bid)));
    rank::best(&bids.collect::<Vec<_>>())
}

/// Opens the best of the guests that are only down, and returns it with its outage.
fn await_a_guest(candidates: &mut [Candidate]) -> Option<(usize, Reason)> {
    let index = best(candidates, |candidate| {
        candidate.platform.tee.is_vm() && candidate.reasons.iter().all(Reason::will_pass)
    })?;
    let guest = &mut candidates[index];
    // Nothing says when it will be back.
    guest.offer.as_mut()?.wait_s = None;
    Some((index, guest.reasons.drain(..).next()?))
}

/// What the site file has against a platform, whatever the job costs there.
fn objections(
    site: &Site,
    request: &Request,
    requirement: &Requirement,
    platform: &Platform,
) -> Vec<Reason> {
    let mut reasons = Vec::new();
    let missing: Vec<_> = requirement.missing_from(platform).cloned().collect();
    if !missing.is_empty() {
        reasons.push(Reason::Level { missing });
    }
    if request.platform.is_some_and(|name| name != platform.name) {
        reasons.push(Reason::OtherPlatform);
    }
    if request.prefers_partitions(site) && !request.partitions.contains(&platform.partition()) {
        reasons.push(Reason::Partition { own: platform.partition().into() });
    }
    if !platform.admits(&request.owner) {
        reasons.push(Reason::Access);
    }
    if request.from_guest && platform.launcher() != Launcher::Qemu {
        reasons.push(Reason::Guest);
    }
    if request.records && platform.launcher() != Launcher::Qemu {
        reasons.push(Reason::Record);
    }
    let allowed = platform.ports().map(|ports| ports.first..=ports.last);
    let is_allowed = |port| allowed.as_ref().is_some_and(|range| range.contains(port));
    if let Some(&port) = request.ports.iter().find(|port| !is_allowed(*port)) {
        reasons.push(Reason::Port { port, allowed });
    }
    if !platform.can_fork() {
        match request.profile.and_then(|profile| profile.forks) {
            Some(0) => {}
            None if request.platform.is_some() => {}
            forks => reasons.push(Reason::Forks { known: forks.is_some() }),
        }
    }
    reasons
}

fn consider<'a>(
    site: &Site,
    model: &Model,
    request: &Request,
    requirement: &Requirement,
    platform: &'a Platform,
    native_s: f64,
) -> Candidate<'a> {
    let mut reasons = objections(site, request, requirement, platform);
    let evidence = Evidence::of(site, request, requirement, platform);
    let rules = rules::apply(platform, request, &mut reasons);
    let queue = Queue::of(platform, request, &mut reasons);
    let node = Node::of(platform, &rules, queue.as_ref());
    let footprint =
        match Footprint::of(platform, request, requirement, &rules, queue.as_ref(), node) {
            Ok(footprint) => footprint,
            Err(reason) => {
                reasons.push(reason);
                return Candidate { platform, offer: None, reasons, evidence: None };
            }
        };
    let (whole, request) = (request, &*request.on(&footprint));
    let constraint = constraint::combine(site, platform, request).unwrap_or_else(|reason| {
        reasons.push(reason);
        None
    });
    let Some(mut prediction) = model.predict(platform, &request.workload_on(platform)) else {
        reasons.push(Reason::NoModel);
        return Candidate { platform, offer: None, reasons, evidence };
    };
    prediction.startup_s += sealed::startup_s(requirement, request);
    for (ceiling, of_site) in [(request.max_slowdown, false), (requirement.max_slowdown, true)] {
        if let Some(ceiling) = ceiling.filter(|&ceiling| prediction.slowdown > ceiling) {
            reasons.push(Reason::Ceiling { slowdown: prediction.slowdown, ceiling, of_site });
        }
    }
    let mut limits =
        limits::raise(platform, request, &prediction, &rules, node, footprint, &mut reasons);
    if let Some(layout) = whole.narrowed(&limits) {
        let request = Request { layout: Some(layout), ..whole.clone() };
        return consider(site, model, &request, requirement, platform, native_s);
    }
    let slowed = |native_s: f64| native_s * prediction.slowdown + prediction.startup_s;
    let run_s = slowed(native_s);
    let (wait_s, booking) =
        queue.and_then(|queue| queue.join(platform, request, &limits, run_s, &mut reasons)).unzip();
    limits.meet_deadline(&request.placement, wait_s.unwrap_or(0.0), &mut reasons);
    reasons.extend(evidence.as_ref().and_then(Evidence::objection));
    // With --tee-keep-time, the user's time has the slowdown in it already.
    let is_limit = request.recorded_s().is_none() && request.workload().time_s.is_some();
    let slowed_s = request.workload().time_s.filter(|_| is_limit && request.keep_time);
    let predicted_s = slowed_s.or(request.native_s().and(prediction.native_s).map(slowed));
    let factors = [prediction.slowdown, prediction.low, prediction.high];
    // An array's wait for its own tasks is a prediction too, and as unsure.
    let turns = booking.as_ref().map_or(1.0, |booking| booking.turns);
    let queued_s = (wait_s.unwrap_or(0.0) - (turns - 1.0) * run_s).max(0.0);
    let bid = Bid::new(
        platform,
        factors,
        turns * native_s,
        turns * prediction.startup_s,
        queued_s.round(),
    );
    let native_s = prediction.native_s.filter(|_| !is_limit && predicted_s.is_some());
    let offer =
        Offer { prediction, bid, wait_s, booking, predicted_s, native_s, limits, constraint };
    Candidate { platform, offer: Some(offer), reasons, evidence }
}
