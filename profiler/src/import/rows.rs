//! One counter's row of `perf stat`, in its text, `-x` and JSON forms (perf-stat(1)).

use anyhow::{Result, anyhow};
use teesched_sacct::number;

/// Each quantity, and the events that give it, best first.
pub const EVENTS: &[(&str, &[&str])] = &[
    ("instructions", &["instructions", "inst_retired.any", "inst_retired"]),
    ("cycles", &["cycles", "cpu-cycles", "cpu_cycles"]),
    (
        "loads",
        &[
            "mem_inst_retired.all_loads",
            "mem_uops_retired.all_loads",
            "ls_dispatch.ld_dispatch",
            "ls_dispatch.pure_ld",
            "l1-dcache-loads",
        ],
    ),
    (
        "stores",
        &[
            "mem_inst_retired.all_stores",
            "mem_uops_retired.all_stores",
            "ls_dispatch.store_dispatch",
            "ls_dispatch.pure_st",
            "l1-dcache-stores",
        ],
    ),
    ("mem_accesses", &["mem_access"]),
    ("llc_misses", &["llc-load-misses", "ls_dmnd_fills_from_sys.dram_io_all", "cache-misses"]),
    ("dtlb_misses", &["dtlb-load-misses"]),
    ("syscalls", &["raw_syscalls:sys_enter", "raw_syscalls:sys_exit"]),
    ("futex_calls", &["syscalls:sys_enter_futex"]),
    ("minor_faults", &["minor-faults", "page-faults", "faults"]),
    ("major_faults", &["major-faults"]),
    ("context_switches", &["context-switches", "cs"]),
    ("cpu_s", &["task-clock", "cpu-clock"]),
    ("elapsed_s", &["duration_time"]),
    ("system_s", &["system_time"]),
    ("user_s", &["user_time"]),
];

/// The privilege levels that were counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    All,
    User,
    Kernel,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub name: &'static str,
    /// The kind of core on a hybrid CPU, such as `cpu_atom`.
    pub pmu: String,
    pub scope: Scope,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub event: Event,
    /// The end of its interval, or empty.
    pub interval: String,
    /// The CPU, core, socket or thread that it is about, or empty.
    pub place: String,
    /// A count or seconds; `None` where perf did not count.
    pub value: Option<f64>,
    pub coverage: f64,
}

impl Row {
    pub fn is_about_a_cpu(&self) -> bool {
        let numbered = |prefix| {
            self.place
                .strip_prefix(prefix)
                .is_some_and(|rest: &str| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        ["cpu", "s", "n"].into_iter().any(numbered)
    }
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// Reads `NAME`, `NAME:u`, `PMU/NAME/`, `PMU/NAME/u` or `PMU/NAME:u/`, and returns what follows.
fn event(text: &str) -> Option<(Event, &str)> {
    let is_pmu = |name: &str| {
        (name.starts_with("cpu") || name.starts_with("arm") || name.ends_with("_pmu"))
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let (pmu, text) = text.split_once('/').filter(|(pmu, _)| is_pmu(pmu)).unwrap_or(("", text));
    let (name, mut rest) = EVENTS.iter().flat_map(|(_, names)| *names).find_map(|name| {
        Some((*name, text.strip_prefix(name).filter(|rest| !rest.starts_with(is_name_char))?))
    })?;
    let mut modifiers = String::new();
    for mark in [':', '/', ':'].into_iter().take(if pmu.is_empty() { 1 } else { 3 }) {
        if let Some(marked) = rest.strip_prefix(mark) {
            let after = marked.trim_start_matches(|c: char| c.is_ascii_alphabetic());
            // With `-x:` the mark is a separator, and no modifier follows it.
            if mark == '/' || after.len() < marked.len() {
                modifiers += &marked[..marked.len() - after.len()];
                rest = after;
            }
        }
    }
    let scope = match (modifiers.contains('u'), modifiers.contains('k')) {
        (true, false) => Scope::User,
        (false, true) => Scope::Kernel,
        _ => Scope::All,
    };
    Some((Event { name, pmu: pmu.into(), scope }, rest))
}

fn value(text: &str, unit: &str, event: &Event, has_decimals: bool) -> Result<Option<f64>> {
    if text.starts_with("<not") {
        return Ok(None);
    }
    let is_clock = event.name.ends_with("-clock");
    Ok(Some(match unit {
        "ns" if has_decimals => number::decimal(text)? / 1e9,
        "ns" => number::count(text)? / 1e9,
        "msec" | "ms" => number::decimal(text)? / 1e3,
        // Old versions print clocks as milliseconds with decimals, some new ones as nanoseconds.
        _ if is_clock && !has_decimals && number::is_whole(text) => number::count(text)? / 1e9,
        _ if is_clock => number::decimal(text)? / 1e3,
        _ if event.name.ends_with("_time") => number::count(text)? / 1e9,
        _ if has_decimals => number::decimal(text)?,
        _ => number::count(text)?,
    }))
}

fn share(percent: &str) -> Option<f64> {
    Some((number::decimal(percent.trim()).ok()? / 100.0).min(1.0))
}

fn is_unit(field: &str) -> bool {
    ["msec", "ms", "ns"].contains(&field)
}

fn starts_like_a_value(field: &str) -> bool {
    field.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit())
        || field.starts_with("<not")
}

/// Not the start of a separated row whose metric names an event, as "frontend cycles idle" does.
fn is_one_value(word: &str) -> bool {
    let has_text = word.contains(|c: char| c.is_ascii_alphabetic() && c != 'e');
    starts_like_a_value(word) && (word.starts_with("<not") || !has_text)
}

/// Interval ends have a point and nine decimals in every locale, until a spreadsheet trims them.
fn is_interval(field: &str) -> bool {
    field.split_once(['.', ',']).is_some_and(|(_, decimals)| decimals.len() > 4)
        && number::decimal(field).is_ok()
}

/// Reads what precedes a value: an interval, then a place and perhaps its number of CPUs.
fn interval_and_place(mut fields: &[&str]) -> Option<(String, String)> {
    let mut interval = "";
    match fields {
        ["summary", rest @ ..] => fields = rest,
        [first, rest @ ..] if number::decimal(first).is_ok() => (interval, fields) = (first, rest),
        _ => {}
    }
    let is_place =
        |place: &str| place.ends_with(|c: char| c.is_ascii_digit()) && !starts_like_a_value(place);
    match fields {
        [] => Some((interval.into(), String::new())),
        [place] if is_place(place) => Some((interval.into(), (*place).into())),
        [place, cpus] if is_place(place) && cpus.parse::<u32>().is_ok() => {
            Some((interval.into(), (*place).into()))
        }
        _ => None,
    }
}

/// A spreadsheet quotes a number that holds a comma. That comma becomes a mark of the same
/// meaning which cannot be taken for a separator.
fn unquoted(line: &str) -> String {
    let is_number = |text: &str| text.chars().all(|c| c.is_ascii_digit() || ",.%".contains(c));
    let piece = |(index, text): (usize, &str)| {
        if index % 2 == 1 && is_number(text) { text.replace(',', "٫") } else { text.into() }
    };
    line.split('"').enumerate().map(piece).collect()
}

/// Reads a lower-case line of text or `-x` output. Other lines and other events give `None`.
pub fn from_line(line: &str) -> Result<Option<Row>> {
    let line = unquoted(line);
    let counted = line.split(" #").next().unwrap_or_default();
    let starts = counted
        .char_indices()
        .filter(|(at, c)| c.is_ascii_alphabetic() && !counted[..*at].ends_with(is_name_char));
    for (at, _) in starts {
        if let Some((event, after)) = event(&line[at..]) {
            let before = &line[..at];
            return separated(before, &event, after)
                .or_else(|| text(before, &event, after))
                .transpose();
        }
    }
    Ok(None)
}

/// `[interval,][place,]value,unit,EVENT,[cgroup,][variance%,]run time,percent,...`
fn separated(before: &str, event: &Event, after: &str) -> Option<Result<Row>> {
    let tails = before.char_indices().rev().take(3).map(|(at, _)| &before[at..]);
    let (separator, mut fields, unit) =
        tails.filter(|tail| !tail.trim_matches(' ').is_empty()).find_map(|separator| {
            let mut fields: Vec<&str> =
                before.strip_suffix(separator)?.split(separator).map(str::trim).collect();
            let unit = fields.pop().filter(|unit| unit.is_empty() || is_unit(unit))?;
            starts_like_a_value(fields.last()?).then_some((separator, fields, unit))
        })?;
    // With `-x,` a decimal comma cuts a number in two.
    let is_decimals = |field: &str| {
        separator == "," && [2, 6].contains(&field.len()) && field.parse::<u32>().is_ok()
    };
    let mut amount = fields.pop()?.to_owned();
    if event.name.ends_with("-clock")
        && is_decimals(&amount)
        && fields.last().is_some_and(|f| f.parse::<u64>().is_ok())
    {
        amount = format!("{}.{amount}", fields.pop()?);
    }
    if separator == "," && !fields.is_empty() && fields.iter().all(|f| f.parse::<u64>().is_ok()) {
        let fields = fields.join(",");
        return Some(Err(anyhow!(
            "\"{fields},{amount}\" is ambiguous: it could be one field or more"
        )));
    }
    let (interval, place) = interval_and_place(&fields)?;
    let mut rest: Vec<&str> = after.split(separator).skip(1).map(str::trim).collect();
    rest.drain(
        ..rest.iter().take(3).rposition(|field| field.ends_with('%')).map_or(0, |at| at + 1),
    );
    let rest: Vec<&str> =
        rest.into_iter().skip_while(|field| !starts_like_a_value(field)).collect();
    let coverage = match rest[..] {
        [_, whole, decimals, ..] if !whole.contains('.') && is_decimals(decimals) => {
            share(&format!("{whole}.{decimals}"))
        }
        [_, percent, ..] => share(percent),
        _ => None,
    };
    let (event, coverage) = (event.clone(), coverage.unwrap_or(1.0));
    let value = value(&amount, unit, &event, false);
    Some(value.map(|value| Row { event, interval, place, value, coverage }))
}

/// `[interval] [place] value [unit] EVENT [# metric] [( +- variance% )] [(percent%)]`
fn text(before: &str, event: &Event, after: &str) -> Option<Result<Row>> {
    if !before.ends_with([' ', '\t', '\u{a0}']) {
        return None;
    }
    let before = before.replace("<not ", "<not");
    let mut words: Vec<&str> = before.split_whitespace().collect();
    let unit = words.last().is_some_and(|word| is_unit(word)).then(|| words.pop()).flatten();
    let unit = unit.unwrap_or(if after.trim_start().starts_with("(msec)") { "msec" } else { "" });
    // Where spaces group the digits, the value is several words; columns are further apart.
    let mut amount = words.pop().filter(|word| is_one_value(word))?.to_owned();
    let end = before.rfind(amount.as_str())?;
    let mut earlier = &before[..end];
    while let Some(word) = words.last().filter(|w| w.len() <= 3 && w.parse::<u32>().is_ok()) {
        let adjacent = earlier.strip_suffix(char::is_whitespace).and_then(|e| e.strip_suffix(word));
        let Some(adjacent) = adjacent else { break };
        (amount, earlier) = (format!("{word} {amount}"), adjacent);
        words.pop();
    }
    if words.first().is_some_and(|first| starts_like_a_value(first) && !is_interval(first)) {
        return None;
    }
    let (interval, place) = interval_and_place(&words)?;
    let percent = after
        .trim_end()
        .strip_suffix([')', ']'])
        .and_then(|rest| rest.strip_suffix('%')?.rsplit(['(', '[']).next());
    let coverage = percent.and_then(share).unwrap_or(1.0);
    let value = value(&amount, unit, event, false);
    Some(value.map(|value| Row { event: event.clone(), interval, place, value, coverage }))
}

/// Reads one lower-case JSON object. With decimal commas perf's JSON is not valid, so no parser is used.
pub fn from_object(object: &str) -> Result<Option<Row>> {
    let member = |key: &str| {
        let quoted = format!("\"{key}\"");
        let rest = object
            .split(&quoted)
            .skip(1)
            .find_map(|rest| rest.trim_start().strip_prefix(':'))?
            .trim_start();
        match rest.strip_prefix('"') {
            Some(string) => string.split('"').next(),
            None => rest.split('"').next().map(|number| number.trim().trim_end_matches(',')),
        }
    };
    let (Some((event, "")), Some(amount)) =
        (member("event").and_then(event), member("counter-value"))
    else {
        return Ok(None);
    };
    let place =
        ["core", "die", "socket", "node", "thread"].into_iter().find_map(member).map(String::from);
    Ok(Some(Row {
        value: value(amount, member("unit").unwrap_or_default(), &event, true)?,
        interval: member("interval").unwrap_or_default().into(),
        place: place.or_else(|| Some(format!("cpu{}", member("cpu")?))).unwrap_or_default(),
        coverage: member("pcnt-running").and_then(share).unwrap_or(1.0),
        event,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> (&'static str, Option<f64>, f64) {
        let row = if line.starts_with('{') { from_object(line) } else { from_line(line) };
        let row = row.unwrap().unwrap_or_else(|| panic!("no row in {line}"));
        (row.event.name, row.value, row.coverage)
    }

    #[test]
    fn every_form_of_a_count_reads_alike() {
        for line in [
            "   1,234,567      instructions    #  0.5  insn per cycle   (50.00%)",
            "   1 234 567      instructions:u    ( +-  1,20% )  (50,00%)",
            "  1.000500123     1\u{202f}234\u{202f}567   cpu_core/instructions/u   (50,00%)",
            "s0-d0-c1      2      1234567   instructions  [50.00%]",
            "1234567,,instructions,99,50.00,0.5,insn per cycle",
            "1234567,,instructions,1,20%,99,50,00,0,insn per cycle",
            r#""1,234,567",,instructions,99,"50,00",,"#,
            "1234567::instructions:u:99:50.00::",
            "1234567\t\tinstructions\t99\t50.00\t\t",
            "1234567||||instructions||99||50.00||||",
            "1234567//cpu_core/instructions//99/50,00/1/k/sec",
            "  2.000100200;cpu3;1234567;;cpu_core/instructions:u/;99;50,00;;",
            r#"{"counter-value" : "1234567,000000", "unit" : "", "event" : "instructions", "pcnt-running" : 50,00, "metric-value" : 0,5"#,
        ] {
            assert_eq!(read(line), ("instructions", Some(1_234_567.0), 0.5), "{line}");
        }
    }

    #[test]
    fn every_form_of_a_clock_reads_alike() {
        for line in [
            "  1.250,00 msec task-clock   #  0,999 cpus utilized",
            "  1250.000000   task-clock (msec)",
            "  1,250,000,001   task-clock",
            "1250,00,msec,task-clock,99,100,00,0,cpus utilized",
            "1.000100200,1250,00,msec,task-clock:u,99,100,00,0,cpus utilized",
            "1250.000000,,task-clock,99,100.00",
        ] {
            assert!((read(line).1.unwrap() - 1.25).abs() < 1e-6, "{line}");
        }
    }

    #[test]
    fn an_uncounted_event_has_no_value() {
        for line in ["  <not supported>   cycles", "<not counted>,,cycles,0,0.00,,"] {
            assert_eq!(read(line).1, None, "{line}");
        }
    }

    #[test]
    fn metrics_other_events_and_prose_are_not_rows() {
        for line in [
            "      #    0.01  stalled cycles per insn",
            "5,,stalled-cycles-frontend,99,100.00,3.08,frontend cycles idle",
            ",,,,,0.01,stalled cycles per insn",
            "  55   branch-instructions",
            "  55   ref-cycles",
            "converged after 5 cycles",
        ] {
            assert_eq!(from_line(line).unwrap(), None, "{line}");
        }
    }
}
