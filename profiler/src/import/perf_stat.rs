//! One run's `perf stat` output, added up over its intervals, places and kinds of core.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use teesched_common::profile::{Profile, Source, rounded};
use teesched_sacct::number;

use super::rows::{self, EVENTS, Row, Scope};
use super::{Report, program_in};

pub const HEADER: &str = "performance counter stats for";

#[derive(Debug, Clone, Copy)]
struct Count {
    value: f64,
    coverage: f64,
}

impl Count {
    fn sum(counts: &[Self]) -> Option<Self> {
        let value: f64 = counts.iter().map(|count| count.value).sum();
        let covered: f64 = counts.iter().map(|count| count.value * count.coverage).sum();
        let coverage = if value > 0.0 { covered / value } else { counts.first()?.coverage };
        Some(Self { value, coverage })
    }

    /// On a hybrid CPU perf scales each kind of core's count to the whole run, so the rows are
    /// estimates of one number. They are its parts only where they ran at the same time, as they
    /// always do when the whole machine is counted.
    fn across_kinds_of_core(counts: &[Self], whole_machine: bool) -> Option<Self> {
        let coverage: f64 = counts.iter().map(|count| count.coverage).sum();
        if whole_machine || coverage > 1.02 || coverage <= 0.0 {
            return Self::sum(counts);
        }
        let counted: f64 = counts.iter().map(|count| count.value * count.coverage).sum();
        Some(Self { value: counted / coverage, coverage: coverage.min(1.0) })
    }
}

fn total(rows: &[Row], name: &str, scope: Scope, whole_machine: bool) -> Option<Count> {
    let own = || rows.iter().filter(|row| row.event.name == name && row.event.scope == scope);
    let has_intervals = own().any(|row| !row.interval.is_empty());
    let mut cells: BTreeMap<_, BTreeMap<&str, Count>> = BTreeMap::new();
    // A summary repeats the intervals, and an event that was asked for twice repeats itself.
    for row in own().filter(|row| row.interval.is_empty() != has_intervals) {
        let Some(value) = row.value else { continue };
        let place = if name == "duration_time" { "" } else { &row.place };
        let kinds = cells.entry((&row.interval, place)).or_default();
        kinds.entry(&row.event.pmu).or_insert(Count { value, coverage: row.coverage });
    }
    let cell = |kinds: &BTreeMap<&str, Count>| {
        Count::across_kinds_of_core(&kinds.values().copied().collect::<Vec<_>>(), whole_machine)
    };
    Count::sum(&cells.values().filter_map(cell).collect::<Vec<_>>())
}

fn quantity(rows: &[Row], key: &str, name: &str, whole_machine: bool) -> Option<(f64, Source)> {
    let [all, user, kernel] = [Scope::All, Scope::User, Scope::Kernel]
        .map(|scope| total(rows, name, scope, whole_machine));
    let whole = all.or_else(|| Count::sum(&[user?, kernel?]));
    // Switches happen in the kernel, so `:u` always counts none. Clocks ignore the modifier.
    let count = whole.or(user.filter(|_| key != "context_switches"))?;
    let user_only = whole.is_none() && !key.ends_with("_s");
    let source = Source {
        from: format!("perf {name}{}", if user_only { ":u" } else { "" }),
        lower_bound: user_only,
        coverage: Some((count.coverage * 1e4).round() / 1e4),
    };
    Some((count.value, source))
}

/// Reads the output of one run, whose first line is line `first_line` of its file.
pub fn read(text: &str, first_line: usize) -> Result<Report> {
    let mut report = Report::default();
    let lower = text.to_ascii_lowercase();
    let mut rows = Vec::new();
    let mut times = BTreeMap::new();
    for (index, line) in lower.lines().enumerate().filter(|(_, line)| line.len() < 1024) {
        let place = || format!("line {}", first_line + index);
        if let Some((amount, kind)) = line.split_once(" seconds ") {
            let amount = amount.split("+-").next().unwrap_or_default().trim();
            let kind = ["time elapsed", "user", "sys"].into_iter().find(|k| kind.starts_with(k));
            if let Some(kind) = kind.filter(|_| amount.starts_with(|c: char| c.is_ascii_digit())) {
                times.insert(kind, number::seconds(amount).with_context(place)?);
            }
        } else if !line.contains("\"event\"") {
            rows.extend(rows::from_line(line).with_context(place)?);
        }
    }
    for object in lower.split('}').filter(|object| object.contains("\"counter-value\"")) {
        rows.extend(rows::from_object(object)?);
    }
    // Only AMD has these events, and its cache-misses are those of the second level.
    if lower.contains("ls_dispatch.") || lower.contains("_fills_from_sys.") {
        rows.retain(|row| row.event.name != "cache-misses");
    }
    let subject = lower.find(HEADER).and_then(|at| text[at + HEADER.len()..].lines().next());
    let subject = subject.unwrap_or_default().trim();
    report.whole_machine = subject.starts_with("'system wide")
        || subject.starts_with("'CPU(s)")
        || rows.iter().any(Row::is_about_a_cpu);
    let profile = &mut report.profile;
    if !report.whole_machine {
        profile.program =
            subject.strip_prefix('\'').and_then(|rest| program_in(rest.split('\'').next()?));
    }
    // Where perf could not ask for a child's times, it prints both as zero.
    let counted = |name| quantity(&rows, "_s", name, report.whole_machine).map(|(value, _)| value);
    let has_run = counted("task-clock").or(counted("cpu-clock")).is_some_and(|clock| clock > 0.0);
    let is_unmeasured =
        |user_s: Option<f64>, system_s| has_run && (user_s, system_s) == (Some(0.0), Some(0.0));
    let has_no_system_time = is_unmeasured(counted("user_time"), counted("system_time"));
    if is_unmeasured(times.get("user").copied(), times.get("sys").copied()) {
        times.retain(|kind, _| *kind == "time elapsed");
    }
    for (key, names) in EVENTS {
        let Some((value, source)) =
            names.iter().find_map(|name| quantity(&rows, key, name, report.whole_machine))
        else {
            continue;
        };
        match *key {
            // A whole machine's clock runs when it is idle, too.
            "cpu_s" if report.whole_machine => continue,
            "cpu_s" => profile.cpu_s = Some(rounded(value)),
            "elapsed_s" => profile.elapsed_s = Some(value),
            "system_s" if has_no_system_time => continue,
            "user_s" => continue,
            "system_s" => profile.system_s = Some(value),
            _ => {
                *profile.total_mut(key).context("an event has no place in the profile")? =
                    Some(value.round() as u64);
            }
        }
        profile.credit(&[key], &source);
    }
    add_times(profile, &times);
    Ok(report)
}

fn add_times(profile: &mut Profile, times: &BTreeMap<&str, f64>) {
    let source = Source::exact("perf stat");
    if let Some(elapsed_s) = times.get("time elapsed") {
        profile.elapsed_s = Some(*elapsed_s);
        profile.credit(&["elapsed_s"], &source);
    }
    if let (Some(user_s), Some(system_s)) = (times.get("user"), times.get("sys")) {
        profile.system_s = Some(*system_s);
        profile.credit(&["system_s"], &source);
        if profile.cpu_s.is_none() {
            profile.cpu_s = Some(rounded(user_s + system_s));
            profile.credit(&["cpu_s"], &source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(lines: &[&str]) -> Profile {
        read(&lines.join("\n"), 1).unwrap().profile
    }

    #[test]
    fn kinds_of_core_are_weighted_and_not_added() {
        let read = profile(&[
            "1000,,cpu_atom/instructions/,1,20.00,,",
            "2000,,cpu_core/instructions/,3,60.00,,",
        ]);
        assert_eq!(
            (read.instructions, read.sources["instructions"].coverage),
            (Some(1750), Some(0.8))
        );
    }

    #[test]
    fn amds_cache_misses_are_not_those_of_the_last_level() {
        let rows = ["900,,cache-misses,1,100.00,,", "5000,,ls_dispatch.pure_ld,1,100.00,,"];
        let fills = "70,,ls_dmnd_fills_from_sys.dram_io_all,1,100.00,,";
        assert_eq!(profile(&rows[..1]).llc_misses, Some(900));
        assert_eq!((profile(&rows).llc_misses, profile(&rows).loads), (None, Some(5000)));
        assert_eq!(profile(&[rows[0], fills]).llc_misses, Some(70));
    }

    #[test]
    fn two_zero_times_beside_a_clock_that_ran_were_not_measured() {
        let times = |lines: &[&str]| (profile(lines).cpu_s, profile(lines).system_s);
        let (clock, user, system) =
            ("2.00 msec task-clock", "0.000000000 seconds user", "0.000000000 seconds sys");
        assert_eq!(times(&[clock, user, system]), (Some(0.002), None));
        assert_eq!(times(&[clock, "0 ns user_time", "0 ns system_time"]), (Some(0.002), None));
        assert_eq!(
            times(&["Performance counter stats for 'system wide':", clock, user, system]),
            (None, None)
        );
        assert_eq!(times(&[clock, "0.002000000 seconds user", system]), (Some(0.002), Some(0.0)));
        assert_eq!(times(&["0.00 msec task-clock", user, system]), (Some(0.0), Some(0.0)));
    }

    #[test]
    fn intervals_add_up_once() {
        let read = profile(&[
            "1.000000001,10,,cycles,1,100.00,,",
            "2.000000002,<not counted>,,cycles,0,0.00,,",
            "3.000000003,5,,cycles,1,100.00,,",
            "summary,15,,cycles,1,100.00,,",
        ]);
        assert_eq!(read.cycles, Some(15));
    }

    #[test]
    fn user_only_counts_are_bounds_until_the_kernel_is_added() {
        let user = profile(&["7,,cycles:u,1,100.00", "0,,context-switches:u,1,100.00"]);
        assert!(user.sources["cycles"].lower_bound);
        assert_eq!((user.cycles, user.context_switches), (Some(7), None));
        let both = profile(&["7,,cycles:u,1,100.00", "2,,cycles:k,1,100.00"]);
        assert_eq!((both.cycles, both.sources["cycles"].lower_bound), (Some(9), false));
    }
}
