//! What prediction and enclave sizing know of a job.

use crate::profile::Profile;

/// The native job, as far as it is known. `None` means that the request does not say.
#[derive(Debug, Clone, Copy)]
pub struct Workload<'a> {
    /// Both for each node.
    pub mem_mib: Option<f64>,
    pub cpus: Option<u32>,
    /// At least 1.
    pub nodes: u32,
    pub time_s: Option<f64>,
    pub profile: Option<&'a Profile>,
}

impl Default for Workload<'_> {
    fn default() -> Self {
        Self { mem_mib: None, cpus: None, nodes: 1, time_s: None, profile: None }
    }
}

impl<'a> Workload<'a> {
    /// The profiled run itself.
    pub fn of(profile: &'a Profile) -> Self {
        Self { nodes: profile.nodes.unwrap_or(1), profile: Some(profile), ..Self::default() }
    }

    /// The profile, if it is of the job itself at its full size.
    pub fn recording(&self) -> Option<&'a Profile> {
        self.profile.filter(|profile| profile.is_whole_job())
    }

    /// Beside a recording, the request's memory and time are only limits, and other CPUs than it
    /// had are the one difference. More of them are not counted on to shorten the job.
    #[must_use]
    pub fn or_as_recorded(&self) -> Self {
        let Some(run) = self.recording() else { return *self };
        let cpus = self.cpus.filter(|&cpus| cpus > 0 && Some(cpus) != run.machine.cpus);
        let shortest_s = cpus.zip(run.cpu_s).map_or(0.0, |(cpus, cpu_s)| cpu_s / f64::from(cpus));
        let time_s = run.quiet_s().map(|s| s.max(shortest_s));
        Self { mem_mib: None, cpus, time_s, ..*self }
    }
}
