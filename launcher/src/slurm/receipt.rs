//! Leaving the job's owner a receipt.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use teesched_common::EXIT_REFUSED;
use teesched_common::files::{self, Durability};
use teesched_common::order::Order;
use teesched_common::process::warn;
use teesched_common::receipt::{self, Receipt, Sealed};

use crate::backend::Outcome;
use crate::job::Job;

/// Of a script or a release. Both fit in a receipt, the script as hexadecimal.
const MAX_PART_BYTES: usize = receipt::MAX_BYTES as usize / 4;

/// Writes the receipt of a launch that took `spent`, or warns: the job's result stands either way.
pub fn write(job: &Job, order: &Order, launch: &Result<Outcome>, spent: Duration) {
    if let Err(error) = save(&fill(job, order, launch, spent)) {
        warn(format_args!("warning: this job has no receipt: {error:#}"));
    }
}

fn fill(job: &Job, order: &Order, launch: &Result<Outcome>, spent: Duration) -> Receipt {
    let outcome = launch.as_ref().ok();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let roster = outcome.and_then(|o| o.roster.clone());
    Receipt {
        format: if roster.is_some() { receipt::LINKED_FORMAT } else { receipt::FORMAT },
        job_id: order.job_id,
        step_id: order.step_id,
        task: order.task,
        array: order.origin.array,
        platform: order.platform.label(),
        node: node_name(job, order).to_string_lossy().into(),
        started_at: now.saturating_sub(spent).as_secs(),
        predicted_s: order.decision.predicted_s,
        elapsed_s: seconds(outcome.map_or(spent, |o| o.elapsed)),
        startup_s: outcome.and_then(|o| o.startup).map(seconds),
        usage: outcome.and_then(|o| o.usage),
        exit_code: outcome.map_or(Some(EXIT_REFUSED.into()), |o| {
            o.final_status().code().filter(|_| !order.decision.is_sealed())
        }),
        signal: outcome.and_then(|o| o.final_status().signal()),
        failure: launch.as_ref().map_or_else(|error| Some(format!("{error:#}")), Outcome::failure),
        launcher: order.platform.launcher(),
        settings: outcome.map(|o| o.settings.clone()).unwrap_or_default(),
        decision: order.decision.clone(),
        evidence: outcome.and_then(|o| o.evidence.clone()),
        sealed: sealed(job),
        roster,
    }
}

/// Rounded up to a millisecond: no run takes no time.
fn seconds(time: Duration) -> f64 {
    time.as_nanos().div_ceil(1_000_000) as f64 / 1000.0
}

/// Of several nodes, an audit knows each by Slurm's name for it.
fn node_name(job: &Job, order: &Order) -> OsString {
    let listed = order.decision.nodes.and_then(|_| job.variable("SLURMD_NODENAME"));
    listed.map_or_else(|| nix::unistd::gethostname().unwrap_or_default(), Into::into)
}

fn sealed(job: &Job) -> Option<Sealed> {
    let (bundle, fits) = (job.bundle.as_ref()?, |part: &&[u8]| part.len() <= MAX_PART_BYTES);
    let release = bundle.release.get().map(Vec::as_slice).filter(fits);
    Some(Sealed {
        id: bundle.digest.0,
        script: job.script.as_deref().filter(fits).unwrap_or_default().into(),
        manifest: String::from_utf8_lossy(&bundle.text).into(),
        release: release.and_then(|json| serde_json::from_slice(json).ok()),
    })
}

fn save(receipt: &Receipt) -> Result<()> {
    let folder = receipt::directory()?;
    files::make_private_dir(&folder, "set XDG_DATA_HOME to a writable directory")?;
    let path = folder.join(receipt.file_name());
    set_aside(&path)?;
    let text = serde_json::to_string_pretty(receipt)? + "\n";
    Ok(files::write_atomic(&path, text.as_bytes(), 0o600, Durability::Cached)?)
}

/// Keeps the receipt of an earlier run with this job id, as `NAME.earlier-N.json`.
fn set_aside(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let mut names = (1..=u32::MAX).map(|run| path.with_extension(format!("earlier-{run}.json")));
    let free = names.find(|name| !name.exists()).context("too many earlier receipts")?;
    fs::rename(path, free).with_context(|| format!("cannot set {} aside", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_shorter_than_a_millisecond_is_not_recorded_as_zero() {
        let recorded = [400, 1000, 1_234_001].map(|micros| seconds(Duration::from_micros(micros)));
        assert_eq!(serde_json::json!(recorded), serde_json::json!([0.001, 0.001, 1.235]));
    }
}
