//! What a job's figures do to the saved profile: replace it, join it, or leave it alone.
//!
//! An array's figures and its list of tasks are written together. So a write that is lost leaves
//! the profile partial, and never whole but too small.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use teesched_common::profile::{Profile, RecordedJob};
use teesched_common::slurm::array::ArrayTask;

use super::lock::Turns;
use crate::array;
use crate::output::Output;
use crate::run::epoch_s;

const DAY_S: f64 = 86_400.0;
/// An array's running task writes only when it has outgrown the profile by this much.
const WORTH_A_CHECKPOINT: f64 = 1.1;

/// One job, as far as it has run on this node.
pub struct Report {
    pub profile: Profile,
    pub job: RecordedJob,
    pub task: Option<ArrayTask>,
    pub has_batch: bool,
    /// Nothing of it is running here.
    pub is_final: bool,
    /// It comes from a part that is still running, so a later report will follow it.
    pub is_checkpoint: bool,
}

impl Report {
    pub fn publish(&self, output: &Output, turns: &Turns, patience: Duration) -> Result<()> {
        let write = |profile: Option<Profile>| {
            match profile {
                Some(profile) if self.is_final => output.save(&profile)?,
                Some(profile) => output.checkpoint(&profile),
                None => {}
            }
            Ok(())
        };
        let next = || output.saved().map(|saved| self.onto(saved.as_ref()));
        if output.is_stream {
            return write(self.onto(None));
        } else if !self.is_final && next().is_ok_and(|profile| profile.is_none()) {
            return Ok(());
        }
        let deadline = Instant::now() + patience;
        loop {
            let lock = turns.take(deadline)?;
            let profile = next()?;
            if lock.is_held() {
                return write(profile);
            }
            ensure!(Instant::now() < deadline, "cannot keep {} locked", output.path.display());
        }
    }

    /// The profile to save in the place of `saved`, if there is any need.
    fn onto(&self, saved: Option<&Profile>) -> Option<Profile> {
        let so_far = saved.filter(|saved| self.is_task_of(saved));
        if so_far.is_none() && saved.is_some_and(|saved| self.yields_to(saved)) {
            return None;
        }
        let own = Profile { job: Some(self.job.clone()), ..self.profile.clone() };
        let Some(task) = self.task else { return Some(own) };
        let mut succeeded = so_far.map(array::succeeded).unwrap_or_default();
        let (index, before) = (task.index as usize, succeeded.len());
        match self.has_succeeded() {
            Some(true) => succeeded.push(index),
            Some(false) => succeeded.retain(|other| *other != index),
            None => {}
        }
        let is_news = self.is_final || succeeded.len() != before;
        if !is_news && so_far.is_some_and(|so_far| !outgrows(&own, so_far)) {
            return None;
        }
        let mut whole = array::largest(&so_far.into_iter().chain([&own]).collect::<Vec<_>>());
        whole.job.clone_from(&so_far.unwrap_or(&own).job);
        array::account(&mut whole, task.count, succeeded);
        Some(whole)
    }

    /// `None` if this report cannot tell. A task that succeeded may go on to another step or run.
    fn has_succeeded(&self) -> Option<bool> {
        // Where sbatch asked for the recording, only the script's node knows how the task ended.
        if !self.has_batch && self.job.submitted_ms.is_some() {
            return None;
        } else if self.is_checkpoint {
            return Some(false);
        }
        let exit_code = self.profile.exit_code.filter(|_| self.is_final)?;
        Some(exit_code == 0 && !self.profile.partial)
    }

    fn is_task_of(&self, saved: &Profile) -> bool {
        let is_same =
            |job: &RecordedJob| job.id == self.job.id && job.submitted_ms == self.job.submitted_ms;
        self.task.is_some() && saved.array.is_some() && saved.job.as_ref().is_some_and(is_same)
    }

    /// A profile belongs to the newest job and, of its nodes, to the one that runs the batch script.
    fn yields_to(&self, saved: &Profile) -> bool {
        let (own, Some(other)) = (&self.job, &saved.job) else { return false };
        // An older array's last tasks may start long after a newer job.
        let has_array = self.task.is_some() || saved.array.is_some();
        match own.submitted_ms.zip(other.submitted_ms).filter(|_| has_array) {
            Some((own_ms, other_ms)) if own_ms == other_ms => !self.has_batch,
            Some((own_ms, other_ms)) => {
                own_ms < other_ms && (other_ms as f64) < (epoch_s() + DAY_S) * 1000.0
            }
            None if other.id == own.id => {
                other.host != own.host && !self.has_batch && other.started > own.started - DAY_S
            }
            None => (own.started..epoch_s()).contains(&other.started),
        }
    }
}

fn outgrows(task: &Profile, so_far: &Profile) -> bool {
    [(task.elapsed_s, so_far.elapsed_s), (task.peak_resident_mib, so_far.peak_resident_mib)]
        .into_iter()
        .any(|(own, most)| own > most.map(|most| most * WORTH_A_CHECKPOINT))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(host: &str, has_batch: bool) -> Report {
        let (id, host) = ("7.0".into(), host.into());
        Report {
            profile: Profile { exit_code: Some(0), elapsed_s: Some(100.0), ..Profile::default() },
            job: RecordedJob { id, host, started: 100.0, submitted_ms: Some(99_000) },
            task: None,
            has_batch,
            is_final: true,
            is_checkpoint: false,
        }
    }

    fn of_array(report: Report) -> Report {
        Report { task: Some(ArrayTask { job_id: 7, index: 1, count: 1 }), ..report }
    }

    #[test]
    fn the_batch_node_keeps_the_profile_of_a_job_on_several_nodes() {
        let saved = |host| on(host, false).onto(None).unwrap();
        assert!(on("b", false).yields_to(&saved("a")));
        assert!(!on("a", true).yields_to(&saved("b")));
        assert!(!on("a", false).yields_to(&saved("a")));
    }

    #[test]
    fn a_step_on_another_node_does_not_finish_an_arrays_task() {
        let saved = of_array(on("b", false)).onto(None).unwrap();
        assert!(saved.partial);
        assert!(!of_array(on("a", true)).onto(Some(&saved)).unwrap().partial);
    }

    #[test]
    fn a_task_that_runs_again_has_not_succeeded_yet() {
        let saved = of_array(on("a", true)).onto(None).unwrap();
        let again = Report { is_final: false, is_checkpoint: true, ..of_array(on("a", true)) };
        assert!(!saved.partial && again.onto(Some(&saved)).unwrap().partial);
    }

    #[test]
    fn a_profile_that_cannot_be_read_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("p.json");
        let output = Output::prepare(&path).unwrap();
        // Not even root can read a link to itself.
        std::os::unix::fs::symlink(&path, &path).unwrap();
        let published = of_array(on("a", true)).publish(&output, &Turns::at(&path), Duration::ZERO);
        assert!(published.unwrap_err().to_string().starts_with("cannot read") && path.is_symlink());
    }

    #[test]
    fn a_running_task_writes_only_when_it_has_outgrown_the_profile() {
        let saved = of_array(on("a", true)).onto(None).unwrap();
        let mut running = Report { is_final: false, ..of_array(on("b", true)) };
        for (elapsed_s, writes) in [(50.0, false), (105.0, false), (120.0, true)] {
            running.profile.elapsed_s = Some(elapsed_s);
            assert_eq!(running.onto(Some(&saved)).is_some(), writes);
        }
    }
}
