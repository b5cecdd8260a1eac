//! Checking and decrypting a job's results.

mod results;
mod trust;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;
use teesched_bundle::archive::{self, Item};
use teesched_bundle::job::{INPUT, Status};
use teesched_bundle::results::{Slot, bundle_and_task};
use teesched_bundle::tasks::{self, Task, Tasks};
use teesched_common::process::warn;
use teesched_common::{EXIT_REFUSED, files};

use crate::keyring::Keyring;
use crate::staging::Staging;
use crate::{EMULATED, printable};
use results::{Opened, Results};
use trust::Trusted;

/// The result is missing, altered or another job's.
#[derive(Debug, thiserror::Error)]
#[error("{0} has no result to trust")]
pub struct Rejected(String);

#[derive(Default)]
pub struct Wishes {
    pub allow_emulated: bool,
    pub allow_signal: bool,
    /// Of an array, only these.
    pub tasks: Option<Tasks>,
}

/// Returns the job's exit code. Nothing is left in `output` of a result that is not wholly genuine.
/// `given` is a bundle, or one of the results in it.
pub fn run(given: &Path, output: &Path, wishes: &Wishes) -> Result<u8> {
    let keyring = Keyring::open().with_context(|| Rejected(given.display().to_string()))?;
    open(&keyring, given, output, wishes)
}

pub(crate) fn open(keyring: &Keyring, given: &Path, output: &Path, wishes: &Wishes) -> Result<u8> {
    let named = Slot::of(given).filter(|_| !given.is_dir());
    let (bundle, task) = match named.map(|_| files::folder_of(given)) {
        Some(folder) if !folder.join(teesched_bundle::manifest::file::MANIFEST).exists() => {
            bundle_and_task(folder)
        }
        folder => (folder.unwrap_or(given), None),
    };
    let rejected = || Rejected(bundle.display().to_string());
    let job = Trusted::check(bundle, keyring, wishes.allow_emulated).with_context(rejected)?;
    let all = tasks::each(wishes.tasks.as_ref().or(job.manifest.tasks.as_ref()));
    let staging = Staging::new(output)?;
    let (mut opened, mut missing, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for task in if named.is_some() { vec![task] } else { all } {
        let (results, target) = (Results::of(&job, task), tasks::folder(staging.path(), task));
        if task.is_some() && !results.exist() {
            missing.extend(task);
            continue;
        }
        fs::create_dir_all(&target)?;
        match (results.unpack(named, &target)?, task) {
            (Ok(mut result), _) => {
                result.warnings.extend(outward_links(&target, &job)?);
                opened.push((task, result));
            }
            (Err(fault), None) => return Err(fault.context(rejected())),
            (Err(fault), Some(index)) => {
                fs::remove_dir(&target)?;
                faults.push(format!("task {index}: {fault:#}"));
                missing.push(index);
            }
        }
    }
    faults.iter().for_each(warn);
    let lack = (!missing.is_empty()).then(|| {
        let list = tasks::listed(missing);
        format!(
            "missing tasks: {list}; copy them from the cluster, or submit them with --array={list}"
        )
    });
    if opened.is_empty() {
        return Err(anyhow!(lack.unwrap_or_default()).context(rejected()));
    }
    staging.finish(0o700)?;
    if job.is_trial {
        warn(format_args!("warning: the job was sealed with --allow-emulated: {EMULATED}"));
    }
    let codes = opened
        .iter()
        .map(|(task, result)| report(&job, *task, result, &tasks::folder(output, *task), wishes));
    let failures: Vec<u8> = codes.filter(|code| *code != 0).collect();
    if opened[0].0.is_some() {
        let (count, good) = (opened.len(), opened.len() - failures.len());
        let (id, output) = (job.id, output.display());
        warn(format_args!(
            "job {id:.16}: {count} tasks have a result in {output}, and {good} succeeded"
        ));
    }
    if job.manifest.keep {
        warn("the job has --keep, so its output is not among its results");
    }
    let code = lack.inspect(|lack| warn(lack)).map(|_| EXIT_REFUSED);
    Ok(code.or(failures.first().copied()).unwrap_or(0))
}

/// Returns the exit code that stands for this result.
fn report(job: &Trusted, task: Task, result: &Opened, output: &Path, wishes: &Wishes) -> u8 {
    let Opened { status, warnings } = result;
    let start = task.map(|index| format!("task {index}: ")).unwrap_or_default();
    let say = |text: &str| warn(format_args!("{start}{}", printable(text)));
    for warning in warnings.iter().chain(&status.warnings) {
        say(&format!("warning: {warning}"));
    }
    if status.skipped {
        say("the output was kept, but the stdout and stderr of the run that kept it are missing");
        // An analyst could give it to the data's owner in place of the result that they saw.
        return if job.is_own { 0 } else { EXIT_REFUSED };
    }
    if output.join(INPUT).exists() {
        say(&format!("what the script wrote in /input is in {}", output.join(INPUT).display()));
    }
    if let Some(number) = status.signal {
        let name = Signal::try_from(number).map_or(format!("signal {number}"), |s| s.to_string());
        say(&format!("the cluster sent the script {name}, so the job may have been cut short"));
    }
    for loss in &status.losses {
        say(loss);
    }
    // The host chooses when the signal comes, and so how much of the work a trap leaves undone.
    let is_doubtful = status.final_code() == 0 && status.signal.is_some() && !wishes.allow_signal;
    if task.is_none() || status.final_code() != 0 {
        let (id, name) = (job.id, &status.name);
        say(&format!("job {id:.16}, {name:.200}, {} is in {}", ending(status), output.display()));
    }
    if is_doubtful {
        say("if the script's work is whole in spite of that signal, add --allow-signal");
    }
    status.final_code().max(is_doubtful.into())
}

fn ending(status: &Status) -> String {
    let code = status.exit_code;
    if status.cut_short {
        "was cut short, by its time limit or by a cancellation; its result so far".into()
    } else if status.final_code() != code || !status.losses.is_empty() {
        format!("exited with {code}, but its output is not whole; what there is of it")
    } else {
        format!("exited with {code}; its result")
    }
}

/// Returns a warning of links that lead out of the result. Those of a trial, or of another person's
/// job, are removed: through one, whoever copies the result would give away other files.
fn outward_links(folder: &Path, job: &Trusted) -> Result<Option<String>> {
    let (mut count, mut first, removes) = (0, None, job.is_trial || !job.is_own);
    for item in archive::list(Path::new(""), folder, false) {
        let Item { name, source, metadata } = item?;
        let depth = name.components().count().saturating_sub(2);
        if metadata.is_symlink() && !archive::stays_within(depth, &source.read_link()?) {
            if removes {
                fs::remove_file(source)?;
            }
            (count, first) = (count + 1, first.or(Some(name)));
        }
    }
    let whose = if job.is_trial { "under --allow-emulated" } else { "in another person's job" };
    Ok(first.map(|name| {
        let name = name.display();
        if removes {
            format!("{count} links were left out, such as {name}; {whose}, a link must be relative and stay inside /output")
        } else {
            format!("{count} links lead to files that are not in the result, such as {name}")
        }
    }))
}
