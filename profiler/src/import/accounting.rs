//! What Slurm's accounting says of a job: the output of `sacct` and `seff`.
//!
//! A cluster that gathers no usage prints zeros, so a zero is taken as not measured.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use teesched_common::process::warn;
use teesched_common::profile::{Profile, rounded};
use teesched_sacct::Column::{
    self, Elapsed, ElapsedRaw, ExitCode, JobId, JobIdRaw, MaxRss, State, SystemCpu, TotalCpu,
    UserCpu,
};
use teesched_sacct::value::{elapsed, mib, seconds};
use teesched_sacct::{Table, number};

use super::{Line, array, credit_all};

/// The columns of `sacct` that hold a measurement. `CPUTime` is only the time that was reserved.
const MEASURED: [Column; 6] = [Elapsed, ElapsedRaw, TotalCpu, UserCpu, SystemCpu, MaxRss];

/// What `sacct` and what `seff` say in lower-case text. A tool that wrote none of it says nothing.
pub fn read(text: &str) -> Result<[Profile; 2]> {
    let of_sacct = array::read(&sacct(text)?, |lines| profile("sacct", lines))?;
    Ok([of_sacct, profile("seff", &seff(text))?])
}

fn profile(from: &str, lines: &[Line]) -> Result<Profile> {
    let cells = |heading: Column| {
        let filled = lines
            .iter()
            .filter_map(move |(line, cells)| Some((line, cells.get(&heading)?.as_str())));
        filled.filter(|(_, cell)| !cell.is_empty())
    };
    let ids = cells(JobId).chain(cells(JobIdRaw).filter(|_| cells(JobId).next().is_none()));
    let jobs: BTreeSet<_> = ids.filter_map(|(_, id)| id.split('.').next()).collect();
    ensure!(
        jobs.len() < 2,
        "it covers {} jobs, but a profile is of one job, or of one array as sacct's JobID shows it",
        jobs.len()
    );
    if from == "sacct" && lines.len() > 1 && jobs.iter().all(|id| id.ends_with('+')) {
        warn("sacct's lines are taken to be of one job; add JobID%30 to its --format to be sure");
    }
    // A job's own line has its whole time, and each step's has that step's largest task.
    let largest = |heading: Column, parse: fn(&str) -> Result<f64>| {
        let values =
            cells(heading).map(|(line, cell)| parse(cell).with_context(|| heading.on_line(*line)));
        let values = values.collect::<Result<Vec<_>>>()?;
        Ok::<_, anyhow::Error>(values.into_iter().filter(|value| *value > 0.0).reduce(f64::max))
    };
    let system_s = largest(SystemCpu, seconds)?;
    let parts = largest(UserCpu, seconds)?.zip(system_s).map(|(user, system)| user + system);
    let first = |heading| {
        let mut cells = array::last_run(lines).iter().filter_map(|(_, cells)| cells.get(&heading));
        cells.find(|cell| !cell.is_empty()).map(String::as_str)
    };
    let status = first(ExitCode).and_then(|status| {
        let (code, signal) = status.split_once(':').unwrap_or((status, "0"));
        Some(if signal == "0" {
            code.parse().ok()?
        } else {
            128 + i32::from(signal.parse::<u8>().ok()?)
        })
    });
    let partial = first(State)
        .is_some_and(|state| !["completed", "failed"].iter().any(|s| state.starts_with(s)));
    let mut profile = Profile {
        partial,
        exit_code: status.filter(|code| !partial || *code != 0),
        elapsed_s: largest(Elapsed, elapsed)?.or(largest(ElapsedRaw, number::count)?),
        cpu_s: largest(TotalCpu, seconds)?.or(parts).map(rounded),
        system_s,
        peak_resident_mib: largest(MaxRss, mib)?,
        ..Profile::default()
    };
    credit_all(&mut profile, from);
    Ok(profile)
}

/// `seff`'s lines, under the headings that `sacct` has for them.
fn seff(text: &str) -> Vec<Line> {
    let labels = [
        ("job id:", JobId),
        ("state:", State),
        ("cpu utilized:", TotalCpu),
        ("job wall-clock time:", Elapsed),
        ("memory utilized:", MaxRss),
    ];
    let mut lines = Vec::new();
    let is_seff = text.contains("job wall-clock time:");
    for (number, line) in (1..).zip(text.lines()).filter(|_| is_seff) {
        let labelled = |(label, heading)| Some((heading, line.trim().strip_prefix(label)?));
        if let Some((heading, rest)) = labels.into_iter().find_map(labelled) {
            let (value, remark) = rest.split_once('(').unwrap_or((rest, ""));
            let code = remark.strip_prefix("exit code ").unwrap_or_default().trim_end_matches(')');
            // For several tasks, seff multiplies the largest by their number and calls it an estimate.
            let value = if remark.starts_with("estimated") { "" } else { value.trim() };
            lines.push((number, [(heading, value.into()), (ExitCode, code.into())].into()));
        }
    }
    lines
}

fn sacct(text: &str) -> Result<Vec<Line>> {
    let (mut table, mut lines) = (Table::new(&MEASURED), Vec::new());
    for line in text.lines() {
        if line.trim_start().starts_with("job id:") {
            table.close();
        }
        if let teesched_sacct::Line::Row(row) = table.read(line)? {
            let columns = MEASURED.into_iter().chain([JobId, JobIdRaw, State, ExitCode]);
            let cells = columns.filter_map(|column| Some((column, row.get(column)?.into())));
            lines.push((row.number, cells.collect()));
        }
    }
    table.finish().map(|()| lines)
}
