//! When a recording of the real job counts only as a sample.

use std::borrow::Cow;

use teesched_common::profile::Profile;

use super::Request;

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub(super) enum Shortfall {
    #[error("not all of its array's tasks have succeeded")]
    UnfinishedTasks,
    #[error("its job was interrupted or is still running")]
    Unfinished,
    #[error("its job failed with exit code {0}")]
    Failed(i32),
    #[error("it describes {recorded} task{} and this array has {asked}", if *recorded == 1 { "" } else { "s" })]
    FewerTasks { recorded: u32, asked: u32 },
    #[error("it ran on {recorded} node{} and this job may get {asked}", if *recorded == 1 { "" } else { "s" })]
    OtherNodes { recorded: u32, asked: u32 },
}

impl<'a> Request<'a> {
    /// `None` if the profile is no recording from a guest, or describes all of this job.
    pub(super) fn shortfall(&self) -> Option<Shortfall> {
        let run = self.profile.filter(|profile| profile.guest.is_some())?;
        let recorded = run.array.as_ref().map_or(1, |array| array.tasks);
        let asked = self.placement.array.map_or(1, |array| array.tasks);
        let (had, fewest) = (run.nodes.unwrap_or(1), self.fewest_nodes());
        let nodes = if had == fewest { self.workload().nodes } else { fewest };
        match run.exit_code {
            _ if run.partial && run.array.is_some() => Some(Shortfall::UnfinishedTasks),
            _ if run.partial => Some(Shortfall::Unfinished),
            Some(code) if code != 0 => Some(Shortfall::Failed(code)),
            _ if had != nodes => Some(Shortfall::OtherNodes { recorded: had, asked: nodes }),
            _ => (recorded < asked).then_some(Shortfall::FewerTasks { recorded, asked }),
        }
    }

    /// The profile as it counts for this job. A recording of fewer tasks or other nodes does not
    /// show that the job ends well, and without that it is a sample.
    pub fn counted_profile(&self) -> Option<Cow<'a, Profile>> {
        let mut profile = Cow::Borrowed(self.profile?);
        if let Some(Shortfall::FewerTasks { .. } | Shortfall::OtherNodes { .. }) = self.shortfall()
        {
            profile.to_mut().exit_code = None;
        }
        // Fewer nodes may have to hold the same data.
        let nodes = self.fewest_nodes();
        if let Some(had) = profile.nodes.filter(|had| *had > nodes) {
            let each = |mib| mib * f64::from(had) / f64::from(nodes);
            profile.to_mut().peak_resident_mib = profile.peak_resident_mib.map(each);
        }
        Some(profile)
    }

    /// Slurm may start a job with a range of nodes on the lower end of it.
    fn fewest_nodes(&self) -> u32 {
        let (most, range) = (self.workload().nodes, self.layout);
        let range = range.filter(|layout| layout.min_nodes < layout.max_nodes);
        range.map_or(most, |layout| layout.min_nodes.clamp(1, most))
    }
}
