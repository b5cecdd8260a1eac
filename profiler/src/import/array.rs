//! The lines of `sacct` for a job array: `7_1` is a task, `7_1.batch` a step of it, and `7_[2-9]`
//! the tasks that have not started.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use teesched_common::profile::Profile;
use teesched_sacct::Column::{JobId, JobIdRaw, State};

use super::Line;
use crate::array::{account, indices, largest};

/// The lines from a job's last own line on. `sacct -D` lists each run of a requeued job, in order.
pub fn last_run(lines: &[Line]) -> &[Line] {
    let is_own = |(_, cells): &Line| {
        let id = cells.get(&JobId).or(cells.get(&JobIdRaw));
        // An id that is cut short may be a step's.
        id.is_some_and(|id| !id.contains('.') && !id.ends_with('+'))
    };
    &lines[lines.iter().rposition(is_own).unwrap_or(0)..]
}

/// `one_job` reads the lines of each task, or all of them if they are not an array's.
pub fn read(lines: &[Line], one_job: impl Fn(&[Line]) -> Result<Profile>) -> Result<Profile> {
    let mut jobs = BTreeMap::<_, Vec<Line>>::new();
    for line in lines {
        let id = line.1.get(&JobId).and_then(|id| id.split('.').next()?.split_once('_'));
        let Some(id) = id else { return one_job(lines) };
        jobs.entry(id).or_default().push(line.clone());
    }
    let arrays: BTreeSet<_> = jobs.keys().map(|(id, _)| id).collect();
    // Ids that are cut short end in `+`, and may be those of several tasks.
    let is_one_task = jobs.len() == 1 && jobs.keys().all(|(_, index)| !index.ends_with('+'));
    if arrays.len() != 1 || is_one_task {
        return one_job(lines);
    }
    let (mut profiles, mut succeeded, mut tasks) = (Vec::new(), Vec::new(), BTreeSet::new());
    for ((id, index), lines) in &jobs {
        let listed = indices(index.trim_matches(['[', ']'])).with_context(|| {
            format!("{id}_{index:.40} does not say which tasks it is; add JobID%200 to --format")
        })?;
        // A task that has just started may still be among the waiting ones.
        tasks.extend(listed);
        let Ok(index) = index.parse() else { continue };
        let (profile, (line, cells)) = (one_job(lines)?, &last_run(lines)[0]);
        ensure!(
            cells.contains_key(&State),
            "line {line} does not say whether its task has finished; add State to --format"
        );
        if cells[&State].starts_with("completed") {
            succeeded.push(index);
        }
        profiles.push(profile);
    }
    let mut whole = largest(&profiles.iter().collect::<Vec<_>>());
    account(&mut whole, tasks.len().try_into()?, succeeded);
    Ok(whole)
}
