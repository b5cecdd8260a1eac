//! Slurm's part in a sealed job: where its bundle is, and requeueing it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use teesched_common::files::folder_of;
use teesched_common::order::Order;
use teesched_common::process::warn;
use teesched_common::sealed::Header;
use teesched_common::slurm::array::ArrayTask;

use super::commands::Commands;
use crate::backend::Outcome;
use crate::bundle::{BrokerUnavailable, Bundle};
use crate::job::Job;

/// The bundle is beside the script that was submitted, whose path only the controller still knows.
/// For a script that sbatch read from a pipe, it is the working directory.
pub fn find_bundle(job: &Job, order: &Order) -> Result<Bundle> {
    let header = Header::of(job.script.as_deref())?;
    let commands = Commands::of(job, order);
    let shown = commands.scontrol(&["show", "job", &name_of(order)]).unwrap_or_default();
    let lines = shown.split(|byte| *byte == b'\n');
    let scripts = lines.filter_map(|line| line.trim_ascii_start().strip_prefix(b"Command="));
    let beside = scripts.map(|script| folder_of(Path::new(OsStr::from_bytes(script))));
    let folders = beside.map(|folder| job.cwd.join(folder));
    let folders: Vec<PathBuf> = folders.chain([job.cwd.clone()]).collect();
    let bundle = Bundle::find(header, order.origin.array.map(|array| array.index), &folders)?;
    Ok(Bundle { kill_wait: kill_wait(&commands).unwrap_or(bundle.kill_wait), ..bundle })
}

/// One task of an array has the id of the whole array too.
fn name_of(order: &Order) -> String {
    let of_task = |task: ArrayTask| format!("{}_{}", task.job_id, task.index);
    order.origin.array.map_or(order.job_id.to_string(), of_task)
}

fn kill_wait(commands: &Commands) -> Option<Duration> {
    let value = commands.setting("KillWait").ok()??;
    value.split_whitespace().next()?.parse().ok().map(Duration::from_secs)
}

/// Slurm holds a requeued job back for about two minutes, and ignores how this run ends.
pub fn requeue_if_due(job: &Job, order: &Order, outcome: &Result<Outcome>) {
    let (Some(bundle), Err(error)) = (&job.bundle, outcome) else { return };
    let restarts = job.variable("SLURM_RESTART_COUNT").and_then(|text| text.to_str()?.parse().ok());
    let (restarts, allowed) = (restarts.unwrap_or(0), bundle.header.requeues);
    if !error.is::<BrokerUnavailable>() {
        return;
    }
    if restarts < allowed
        && Commands::of(job, order).scontrol(&["requeue", &name_of(order)]).is_ok()
    {
        warn(format_args!("the job is requeued ({} of {allowed} times)", restarts + 1));
    } else {
        warn(format_args!(
            "giving up after {restarts} requeues; start the broker where the nodes can reach it, \
             and submit the same bundle again"
        ));
    }
}
