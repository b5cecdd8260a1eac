//! Making a profile from the saved output of `perf stat`, GNU `time`, `sacct` and `seff`.

mod accounting;
mod array;
mod gnu_time;
mod perf_stat;
mod rows;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use teesched_common::files;
use teesched_common::profile::{FORMAT, Profile, Source, label};

use teesched_common::process::warn;

const READS: &str = "teesched reads the output of `perf stat`, GNU `time` (/usr/bin/time, best with \
    -v), `sacct` and `seff` for one job, unedited and best in the C locale";
const MAX_BYTES: u64 = 32 << 20;
/// Values further apart than this factor probably come from different workloads.
const DISAGREEMENT: f64 = 1.5;

/// One line of `sacct`: its number, and its cells by heading.
type Line = (usize, BTreeMap<teesched_sacct::Column, String>);

#[derive(Debug, Default)]
pub struct Report {
    profile: Profile,
    /// From `perf stat -a`.
    whole_machine: bool,
}

/// The base name of a command line's program.
fn program_in(command: &str) -> Option<String> {
    Some(label(command.split_whitespace().next()?.rsplit('/').next()?))
}

/// Credits every value to a tool that sees only the largest process, and only I/O to a disk.
fn credit_all(profile: &mut Profile, tool: &str) {
    let amounts = [
        ("elapsed_s", profile.elapsed_s),
        ("cpu_s", profile.cpu_s),
        ("system_s", profile.system_s),
        ("peak_resident_mib", profile.peak_resident_mib),
    ];
    let totals = profile.totals().into_iter().map(|(key, count)| (key, count.map(|n| n as f64)));
    for (key, _) in amounts.into_iter().chain(totals).filter(|(_, value)| value.is_some()) {
        let lower_bound = key.ends_with("_bytes") || key == "peak_resident_mib";
        profile.credit(&[key], &Source { lower_bound, ..Source::exact(tool) });
    }
}

/// Reads what the profiler's own `perf stat` printed.
pub fn counters(text: &str) -> Result<Profile> {
    let mut profile = perf_stat::read(text, 1)?.profile;
    derive_accesses(&mut profile);
    Ok(profile)
}

pub fn read(paths: &[PathBuf]) -> Result<Profile> {
    let mut merged = Profile { format: FORMAT, ..Profile::default() };
    let mut warnings = BTreeSet::new();
    let mut is_one_workload = true;
    for path in paths {
        for report in reports_in(path)? {
            if report.whole_machine {
                warnings.insert(format!(
                    "{} counts the whole machine (perf stat -a), not one command",
                    path.display()
                ));
            }
            let disputed = merge(&mut merged, &report.profile)?;
            if !disputed.is_empty() {
                is_one_workload = false;
                let (path, keys) = (path.display(), disputed.join(", "));
                warnings.insert(format!("{path} disagrees with an earlier run on {keys}; check that both are of one workload"));
            }
        }
    }
    for warning in warnings {
        warn(warning);
    }
    // That one workload works in an enclave says nothing of another.
    if merged.enclave_lacks.take_if(|lacks| lacks.is_empty() && !is_one_workload).is_some() {
        merged.sources.remove("enclave_lacks");
    }
    derive_accesses(&mut merged);
    Ok(merged)
}

fn reports_in(path: &Path) -> Result<Vec<Report>> {
    let shown = path.display();
    let text = files::read_text(path, MAX_BYTES)?.replace("\r\n", "\n").replace('\r', "\n");
    if text.trim_start().starts_with('{') && text.contains("\"format\"") {
        let profile = Profile::from_json(&text).with_context(|| shown.to_string())?;
        return Ok(vec![Report { profile, whole_machine: false }]);
    }
    let reports =
        labelled_reports(&text).map_err(|error| anyhow!("{shown}: {error:#}; {READS}"))?;
    ensure!(!reports.is_empty(), "{shown} holds no measurement that teesched can use; {READS}");
    for report in &reports {
        report.profile.check().with_context(|| shown.to_string())?;
    }
    Ok(reports)
}

/// Where `srun --label` marked the lines, the tasks make one report between them.
fn labelled_reports(text: &str) -> Result<Vec<Report>> {
    let (labelled, rest) = tasks::separate(text);
    let (mut profiles, mut whole_machine) = (Vec::new(), false);
    for (task, lines) in labelled {
        let mut profile = Profile::default();
        for report in reports(&lines).with_context(|| format!("among the lines of task {task}"))? {
            whole_machine |= report.whole_machine;
            let disputed = merge(&mut profile, &report.profile)?.join(", ");
            ensure!(
                disputed.is_empty(),
                "task {task} has runs that disagree on {disputed}; give one step's"
            );
        }
        profiles.extend(Some(profile).filter(|profile| !profile.sources.is_empty()));
    }
    // Tasks on one node that each counted all of it counted the same events.
    profiles.truncate(if whole_machine { 1 } else { profiles.len() });
    let step =
        (!profiles.is_empty()).then(|| Report { profile: tasks::add_up(&profiles), whole_machine });
    Ok(step.into_iter().chain(reports(&rest)?).collect())
}

/// A file may hold several runs, from several tools, between lines of the command's own output.
fn reports(text: &str) -> Result<Vec<Report>> {
    let lower = text.to_ascii_lowercase();
    // Its lines for instructions and cycles would pass for perf's.
    let is_bsd = |line: &str| line.trim_end().ends_with("  maximum resident set size");
    ensure!(!lower.lines().any(is_bsd), "this is the `time` of macOS or BSD");
    let mut reports = Vec::new();
    let has_header = lower.contains(perf_stat::HEADER);
    let opens_perf = |line: &str, _: &str| {
        line.contains(if has_header { perf_stat::HEADER } else { "# started on" })
    };
    // Before a header there is only the command's output, or intervals that the summary repeats.
    for (first_line, run) in runs(text, &lower, opens_perf).into_iter().skip(has_header.into()) {
        reports.push(perf_stat::read(run, first_line)?);
    }
    let is_status =
        |line: &str| line.contains("command exited with") || line.contains("command terminated by");
    let opens_time = |line: &str, previous: &str| {
        let is_first = line.contains(gnu_time::HEADER) || gnu_time::is_brief(line);
        is_status(line) || (is_first && !is_status(previous))
    };
    for (first_line, run) in runs(text, &lower, opens_time) {
        reports.push(Report { profile: gnu_time::read(run, first_line)?, whole_machine: false });
    }
    let accounted = accounting::read(&lower)?;
    reports.extend(accounted.map(|profile| Report { profile, whole_machine: false }));
    reports.retain(|report| !report.profile.sources.is_empty());
    Ok(reports)
}

/// Cuts `text` before each line that `opens` a run, given it and the one before in lower case.
fn runs<'a>(
    text: &'a str,
    lower: &str,
    opens: impl Fn(&str, &str) -> bool,
) -> Vec<(usize, &'a str)> {
    let (mut runs, mut start, mut offset, mut previous) = (Vec::new(), (1, 0), 0, "");
    for (number, line) in (1..).zip(lower.split_inclusive('\n')) {
        if opens(line, previous) {
            runs.push((start.0, &text[start.1..offset]));
            start = (number, offset);
        }
        offset += line.len();
        if !line.trim().is_empty() {
            previous = line;
        }
    }
    runs.push((start.0, &text[start.1..]));
    runs
}

/// Fills the gaps in `merged`, and replaces bounds and thinly covered counts by better values.
/// Returns the keys on which the two differ widely.
fn merge(merged: &mut Profile, other: &Profile) -> Result<Vec<String>> {
    let quality = |source: Option<&Source>| {
        source.map_or((true, 1.0), |s| (!s.lower_bound, s.coverage.unwrap_or(1.0)))
    };
    let mut values = serde_json::to_value(&*merged)?;
    let mut sources = merged.sources.clone();
    let mut disputed = Vec::new();
    let Value::Object(offered) = serde_json::to_value(other)? else { return Ok(disputed) };
    for (key, value) in offered.into_iter().filter(|(_, value)| !value.is_null()) {
        let (old, new) = (quality(sources.get(&key)), quality(other.sources.get(&key)));
        let both = values[&key].as_f64().zip(value.as_f64());
        if ["elapsed_s", "cpu_s", "instructions"].contains(&key.as_str())
            && old.0 == new.0
            && both.is_some_and(|(a, b)| a.max(b) > a.min(b) * DISAGREEMENT + 0.05)
        {
            disputed.push(key.clone());
        }
        if values[&key].is_null() || new > old {
            sources.remove(&key);
            sources.extend(other.sources.get(&key).map(|source| (key.clone(), source.clone())));
            values[&key] = value;
        }
    }
    let machine = if merged.machine.cpus.is_some() { &merged.machine } else { &other.machine };
    *merged = Profile {
        partial: merged.partial || other.partial,
        machine: machine.clone(),
        sources,
        enclave_lacks: merged.enclave_lacks.take().or(other.works_in_an_enclave().then(Vec::new)),
        ..serde_json::from_value(values)?
    };
    merged.add_lacks_of(other);
    Ok(disputed)
}

fn derive_accesses(profile: &mut Profile) {
    let (None, Some(loads), Some(stores)) = (profile.mem_accesses, profile.loads, profile.stores)
    else {
        return;
    };
    let parts = || ["loads", "stores"].into_iter().filter_map(|key| profile.sources.get(key));
    let source = Source {
        from: "loads + stores".into(),
        lower_bound: parts().any(|part| part.lower_bound),
        coverage: parts().filter_map(|part| part.coverage).reduce(f64::min),
    };
    profile.mem_accesses = Some(loads.saturating_add(stores));
    profile.credit(&["mem_accesses"], &source);
}
