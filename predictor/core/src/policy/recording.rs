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
}

impl<'a> Request<'a> {
    /// `None` if the profile is no recording from a guest, or describes all of this job.
    pub(super) fn shortfall(&self) -> Option<Shortfall> {
        let run = self.profile.filter(|profile| profile.guest.is_some())?;
        let recorded = run.array.as_ref().map_or(1, |array| array.tasks);
        let asked = self.placement.array.map_or(1, |array| array.tasks);
        match run.exit_code {
            _ if run.partial && run.array.is_some() => Some(Shortfall::UnfinishedTasks),
            _ if run.partial => Some(Shortfall::Unfinished),
            Some(code) if code != 0 => Some(Shortfall::Failed(code)),
            _ => (recorded < asked).then_some(Shortfall::FewerTasks { recorded, asked }),
        }
    }

    /// The profile as it counts for this job. A recording of fewer tasks does not show that the job
    /// ends well, and without that it is a sample.
    pub fn counted_profile(&self) -> Option<Cow<'a, Profile>> {
        let profile = self.profile?;
        Some(match self.shortfall() {
            Some(Shortfall::FewerTasks { .. }) => {
                Cow::Owned(Profile { exit_code: None, ..profile.clone() })
            }
            _ => Cow::Borrowed(profile),
        })
    }
}
