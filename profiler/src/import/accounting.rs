//! What Slurm's accounting says of a job: the output of `sacct` and `seff`.
//!
//! A cluster that gathers no usage prints zeros, so a zero is taken as not measured.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use teesched_common::process::warn;
use teesched_common::profile::{Profile, rounded};

use super::{Line, array, credit_all, number};

/// The columns of `sacct` that hold a measurement. `CPUTime` is only the time that was reserved.
const MEASURED: [&str; 6] = ["elapsed", "elapsedraw", "totalcpu", "usercpu", "systemcpu", "maxrss"];

/// `[D-]HH:MM:SS` or `MM:SS[.mmm]`.
fn seconds(text: &str) -> Result<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    Ok(number::count(days)? * 86_400.0 + number::clock(clock)?)
}

/// A size such as `5266672k` or `5.02 gb`, in Slurm's units of 1024. With no unit it is bytes.
fn mib(text: &str) -> Result<f64> {
    let figure = text.trim_end_matches(['k', 'm', 'g', 't', 'i', 'b', ' ']);
    let unit = text[figure.len()..].trim().chars().next();
    let power = unit.and_then(|unit| "bkmgt".find(unit)).unwrap_or(0);
    Ok(number::decimal(figure)? * 1024_f64.powi(power as i32 - 2))
}

/// What `sacct` and what `seff` say in lower-case text. A tool that wrote none of it says nothing.
pub fn read(text: &str) -> Result<[Profile; 2]> {
    let of_sacct = array::read(&sacct(text)?, |lines| profile("sacct", lines))?;
    Ok([of_sacct, profile("seff", &seff(text))?])
}

fn profile(from: &str, lines: &[Line]) -> Result<Profile> {
    let cells = |heading: &'static str| {
        let filled =
            lines.iter().filter_map(move |(line, cells)| Some((line, *cells.get(heading)?)));
        filled.filter(|(_, cell)| !cell.is_empty())
    };
    let ids = cells("jobid").chain(cells("jobidraw").filter(|_| cells("jobid").next().is_none()));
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
    let largest = |heading, parse: fn(&str) -> Result<f64>| {
        let place = |line| format!("line {line}, {heading}");
        let values = cells(heading).map(|(line, cell)| parse(cell).with_context(|| place(line)));
        let values = values.collect::<Result<Vec<_>>>()?;
        Ok::<_, anyhow::Error>(values.into_iter().filter(|value| *value > 0.0).reduce(f64::max))
    };
    let system_s = largest("systemcpu", seconds)?;
    let parts = largest("usercpu", seconds)?.zip(system_s).map(|(user, system)| user + system);
    let first = |heading| cells(heading).next().map(|(_, cell)| cell);
    let status = first("exitcode").and_then(|status| {
        let (code, signal) = status.split_once(':').unwrap_or((status, "0"));
        Some(if signal == "0" {
            code.parse().ok()?
        } else {
            128 + i32::from(signal.parse::<u8>().ok()?)
        })
    });
    let partial = first("state")
        .is_some_and(|state| !["completed", "failed"].iter().any(|s| state.starts_with(s)));
    let mut profile = Profile {
        partial,
        exit_code: status.filter(|code| !partial || *code != 0),
        elapsed_s: largest("elapsed", seconds)?.or(largest("elapsedraw", number::count)?),
        cpu_s: largest("totalcpu", seconds)?.or(parts).map(rounded),
        system_s,
        peak_resident_mib: largest("maxrss", mib)?,
        ..Profile::default()
    };
    credit_all(&mut profile, from);
    Ok(profile)
}

/// `seff`'s lines, under the headings that `sacct` has for them.
fn seff(text: &str) -> Vec<Line<'_>> {
    let labels = [
        ("job id:", "jobid"),
        ("state:", "state"),
        ("cpu utilized:", "totalcpu"),
        ("job wall-clock time:", "elapsed"),
        ("memory utilized:", "maxrss"),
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
            lines.push((number, BTreeMap::from([(heading, value), ("exitcode", code)])));
        }
    }
    lines
}

/// The table of `sacct`, whose cells are between `|` or lie under a line of dashes.
fn sacct(text: &str) -> Result<Vec<Line<'_>>> {
    let lines: Vec<&str> = text.lines().collect();
    let mut table = Vec::new();
    let (mut headings, mut spans) = (Vec::new(), Vec::new());
    for (index, line) in lines.iter().enumerate() {
        let names: Vec<&str> = match lines.get(index + 1).filter(|next| is_rule(next)) {
            Some(_) => line.split_whitespace().collect(),
            None if line.contains('|') => line.split('|').map(str::trim).collect(),
            None => Vec::new(),
        };
        if names.iter().any(|name| MEASURED.contains(name)) {
            (headings, spans) = (names, Vec::new());
        } else if line.trim_start().starts_with("job id:") {
            headings.clear();
        } else if is_rule(line) {
            let start = |dashes: &str| dashes.as_ptr().addr() - line.as_ptr().addr();
            spans = line.split_whitespace().map(|run| start(run)..start(run) + run.len()).collect();
        } else if !headings.is_empty() && !line.trim().is_empty() {
            let under = |span: &std::ops::Range<usize>| {
                line.get(span.start.min(line.len())..span.end.min(line.len())).unwrap_or("?")
            };
            let cells: Vec<&str> = if spans.is_empty() {
                line.split('|').collect()
            } else {
                spans.iter().map(under).collect()
            };
            let in_gap = |span: &std::ops::Range<usize>| {
                line.as_bytes().get(span.end).is_some_and(|b| *b != b' ')
            };
            ensure!(
                cells.len() == headings.len() && !spans.iter().any(in_gap),
                "line {} does not fit sacct's headings",
                index + 1
            );
            table.push((
                index + 1,
                headings.iter().copied().zip(cells.into_iter().map(str::trim)).collect(),
            ));
        }
    }
    Ok(table)
}

fn is_rule(line: &str) -> bool {
    line.contains("---") && line.chars().all(|c| c == '-' || c == ' ')
}
