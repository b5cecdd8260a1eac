//! What a job's figures do to the saved profile: replace it, join it, or leave it alone.
//!
//! An array's figures and its list of tasks are written together. So a write that is lost leaves
//! the profile partial, and never whole but too small.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use teesched_common::profile::{Profile, RecordedJob};
use teesched_common::slurm::array::ArrayTask;

use super::lock::Turns;
use super::nodes;
use crate::array;
use crate::output::Output;
use crate::run::epoch_s;

const DAY_S: f64 = 86_400.0;
/// An array's running task, or a node without the script, writes only when it has outgrown the
/// profile by this much.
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
        let so_far = saved.filter(|saved| self.is_task_of(saved) || self.is_node_of(saved));
        if so_far.is_none() && saved.is_some_and(|saved| self.yields_to(saved)) {
            return None;
        }
        let own = Profile { job: Some(self.job.clone()), ..self.profile.clone() };
        let Some(task) = self.task else { return self.with_other_nodes(own, so_far) };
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

    /// The script's node says how the job ended. Without a script, the last node to report does,
    /// and the worst exit code stays.
    fn with_other_nodes(&self, own: Profile, so_far: Option<&Profile>) -> Option<Profile> {
        let Some(so_far) = so_far else {
            let (partial, exit_code) =
                if self.is_beside_script() { (true, None) } else { (own.partial, own.exit_code) };
            return Some(Profile { partial, exit_code, ..own });
        };
        if !self.has_batch && !self.is_final && !outgrows(&own, so_far) {
            return None;
        }
        let whole = nodes::joined(so_far, &own);
        let (partial, exit_code, job) = if self.has_batch {
            (own.partial, own.exit_code, own.job)
        } else if self.is_beside_script() {
            (so_far.partial, so_far.exit_code, so_far.job.clone())
        } else {
            let was_killed = so_far.partial && so_far.exit_code > Some(128);
            (own.partial || was_killed, whole.exit_code, so_far.job.clone())
        };
        Some(Profile { partial, exit_code, job, ..whole })
    }

    /// Whether sbatch asked for the recording, and the script ran elsewhere or has ended.
    fn is_beside_script(&self) -> bool {
        self.job.submitted_ms.is_some() && !self.has_batch
    }

    /// `None` if this report cannot tell. A task that succeeded may go on to another step or run.
    fn has_succeeded(&self) -> Option<bool> {
        // Where sbatch asked for the recording, only the script's node knows how the task ended.
        if self.is_beside_script() {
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

    /// Whether `saved` is this same job, of which this report has only a part.
    fn is_node_of(&self, saved: &Profile) -> bool {
        let Some(other) = saved.job.as_ref().filter(|_| self.task.is_none()) else { return false };
        // Little tells a job without a script from an old one with the same id.
        let ended = other.started + saved.elapsed_s.unwrap_or(0.0);
        let is_alike = saved.nodes == self.profile.nodes && ended > self.job.started - DAY_S;
        (self.profile.nodes.is_some() || self.is_beside_script())
            && (&other.id, other.submitted_ms) == (&self.job.id, self.job.submitted_ms)
            && (other.submitted_ms.is_some() || is_alike)
    }

    /// A profile belongs to the newest job.
    fn yields_to(&self, saved: &Profile) -> bool {
        let (own, Some(other)) = (&self.job, &saved.job) else { return false };
        // An older array's last tasks, or a step on another node, may start long after a newer job.
        let has_array = self.task.is_some() || saved.array.is_some();
        let is_late = self.is_beside_script() && own.submitted_ms != other.submitted_ms;
        match own.submitted_ms.zip(other.submitted_ms).filter(|_| has_array || is_late) {
            Some((own_ms, other_ms)) if own_ms == other_ms => !self.has_batch,
            Some((own_ms, other_ms)) => {
                own_ms < other_ms && (other_ms as f64) < (epoch_s() + DAY_S) * 1000.0
            }
            None if other.id == own.id => false,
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
    fn a_late_step_on_another_node_leaves_a_newer_jobs_profile() {
        let mut newer = on("a", true);
        (newer.job.id, newer.job.submitted_ms) = ("8.0".into(), Some(99_500));
        let mut late = on("b", false);
        late.job.started = 200.0;
        assert_eq!(late.onto(newer.onto(None).as_ref()), None);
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
