//! The decision: which platforms can take a job, what each would cost, and which is cheapest.

mod constraint;
mod limits;
mod reason;
mod wording;

pub use constraint::guarantees;
pub use limits::Limits;
pub use reason::Reason;

use crate::model::{Model, Prediction};
use crate::workload::Workload;
use teesched_common::profile::Profile;
use teesched_common::site::{Launcher, Owner, Platform, Requirement, Site};
use teesched_common::{Result, fail};

/// The memory of a node whose platform sets no limit.
const USUAL_NODE_MIB: u64 = 64 << 10;

/// A job as its user described it. Times and memory are the native job's.
#[derive(Debug, Clone, Default)]
pub struct Request<'a> {
    /// Every level that applies, the site's minimums included.
    pub levels: Vec<String>,
    pub owner: Owner,
    /// 0 is the whole node.
    pub mem_mib: Option<u64>,
    pub cpus: Option<u32>,
    /// The tasks of an srun or salloc. `None` for a batch job.
    pub tasks: Option<u32>,
    /// An salloc, each of whose tasks may be a step of its own.
    pub has_steps: bool,
    pub ports: Vec<u16>,
    /// Submitted by a job in a guest, whose files and variables must not reach code on a node.
    pub from_guest: bool,
    /// Infinite for no limit.
    pub time_s: Option<f64>,
    /// `--time-min`.
    pub least_time_s: Option<f64>,
    pub keep_time: bool,
    pub profile: Option<&'a Profile>,
    pub max_slowdown: Option<f64>,
    pub platform: Option<&'a str>,
    pub partitions: Vec<&'a str>,
    pub constraint: Option<&'a str>,
    pub prefer: Option<&'a str>,
}

impl<'a> Request<'a> {
    /// What the model may take as known.
    pub fn workload(&self) -> Workload<'a> {
        Workload {
            mem_mib: self.mem_mib.filter(|&mib| mib > 0).map(|mib| mib as f64),
            cpus: self.cpus,
            time_s: self.time_s.filter(|time| time.is_finite()),
            profile: self.profile,
        }
    }

    /// As [`Self::workload`], but `--mem=0` is a large job unless a profile shows otherwise.
    pub fn workload_on(&self, platform: &Platform) -> Workload<'a> {
        let sampled_mib = self.profile.and_then(|profile| profile.peak_resident_mib);
        let mut workload = self.workload();
        if self.mem_mib == Some(0) && sampled_mib.is_none() {
            workload.mem_mib = Some(platform.max_mem_mib.unwrap_or(USUAL_NODE_MIB) as f64);
        }
        workload
    }

    /// The native time: the request's, else the profile's.
    pub fn native_s(&self) -> Option<f64> {
        self.workload().time_s.or_else(|| self.profile?.elapsed_s)
    }

    /// How many guests or enclave trees may run at once. The tasks of one step share a guest.
    pub fn launchers(&self, platform: &Platform) -> u32 {
        let share_one = platform.launcher() == Launcher::Qemu && !self.has_steps;
        self.tasks.filter(|_| !share_one).unwrap_or(1).max(1)
    }
}

/// One platform's answer to a request.
#[derive(Debug, Clone)]
pub struct Candidate<'a> {
    pub platform: &'a Platform,
    /// `None` where the platform has no model.
    pub offer: Option<Offer>,
    /// Why it cannot take the job; empty if it can.
    pub reasons: Vec<Reason>,
}

#[derive(Debug, Clone)]
pub struct Offer {
    pub prediction: Prediction,
    /// Time × slowdown + start-up, by which platforms are ranked.
    pub cost_s: f64,
    /// How long the job should take here. `None` if nothing gives its native time.
    pub predicted_s: Option<f64>,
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
}

impl<'a> Choice<'a> {
    /// `None` on a refusal, and for level `none`.
    pub fn chosen(&self) -> Option<(&'a Platform, &Offer)> {
        let candidate = &self.candidates[self.chosen?];
        Some((candidate.platform, candidate.offer.as_ref()?))
    }
}

/// Chooses the cheapest platform that can take the job. Errors are faults in the request itself;
/// a refusal is a choice with nothing chosen.
pub fn decide<'a>(site: &'a Site, model: &Model, request: &Request) -> Result<Choice<'a>> {
    let requirement = site.requirement(&request.levels)?;
    if let Some(name) = request.platform {
        site.platform(name)?;
    }
    if let Some(ceiling) = request.max_slowdown.filter(|c| c.is_nan() || *c < 1.0) {
        fail!("a slowdown of at most {ceiling} cannot be met; give 1 or more, such as 1.5");
    }
    let candidates: Vec<_> =
        site.platforms.values().map(|p| consider(site, model, request, &requirement, p)).collect();
    let chosen = candidates
        .iter()
        .enumerate()
        .filter(|(_, candidate)| candidate.reasons.is_empty() && !requirement.is_none())
        .filter_map(|(index, candidate)| {
            // More unmodified scripts work in a VM, and only a profile shows that an enclave will do.
            let unproven = request.profile.is_none() && candidate.platform.tee.is_enclave();
            Some((unproven, candidate.offer.as_ref()?.cost_s, index))
        })
        .min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))
        .map(|(_, _, index)| index);
    Ok(Choice { requirement, candidates, chosen })
}

fn consider<'a>(
    site: &Site,
    model: &Model,
    request: &Request,
    requirement: &Requirement,
    platform: &'a Platform,
) -> Candidate<'a> {
    let mut reasons = Vec::new();
    let missing: Vec<_> = requirement.missing_from(platform).cloned().collect();
    if !missing.is_empty() {
        reasons.push(Reason::Level { missing });
    }
    if request.platform.is_some_and(|name| name != platform.name) {
        reasons.push(Reason::OtherPlatform);
    }
    if !request.partitions.is_empty() && !request.partitions.contains(&platform.partition()) {
        reasons.push(Reason::Partition { own: platform.partition().into() });
    }
    if !platform.admits(&request.owner) {
        reasons.push(Reason::Access);
    }
    if request.from_guest && platform.launcher() != Launcher::Qemu {
        reasons.push(Reason::Guest);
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
    let constraint = constraint::combine(site, platform, request).unwrap_or_else(|reason| {
        reasons.push(reason);
        None
    });
    let Some(prediction) = model.predict(platform, &request.workload_on(platform)) else {
        reasons.push(Reason::NoModel);
        return Candidate { platform, offer: None, reasons };
    };
    for (ceiling, of_site) in [(request.max_slowdown, false), (requirement.max_slowdown, true)] {
        if let Some(ceiling) = ceiling.filter(|&ceiling| prediction.slowdown > ceiling) {
            reasons.push(Reason::Ceiling { slowdown: prediction.slowdown, ceiling, of_site });
        }
    }
    let limits = limits::raise(platform, request, &prediction, &mut reasons);
    let native_s = prediction.native_s.unwrap_or(f64::from(limits::DEFAULT_TIME_MIN) * 60.0);
    let cost_s = native_s * prediction.slowdown + prediction.startup_s;
    // With --tee-keep-time, the user's time has the slowdown in it already.
    let slowed_s = request.workload().time_s.filter(|_| request.keep_time);
    let predicted_s = slowed_s.or(request.native_s().map(|_| cost_s));
    let offer = Offer { prediction, cost_s, predicted_s, limits, constraint };
    Candidate { platform, offer: Some(offer), reasons }
}
