//! Output that `srun --label` gathered from several tasks.

use std::collections::BTreeMap;

use teesched_common::profile::{Profile, rounded};

/// Each task's own lines. Those without a label are left in place, so they keep their numbers.
pub fn separate(text: &str) -> (BTreeMap<&str, String>, String) {
    let (mut tasks, mut rest) = (BTreeMap::<&str, String>::new(), String::new());
    for line in text.lines() {
        let (label, own) = line.split_once(':').unwrap_or_default();
        // In a heterogeneous step, the component comes first: `P1 0:`.
        let is_number = |text: &str| text.trim_start().parse::<u32>().is_ok();
        let task = label.strip_prefix('P').and_then(|both| both.split_once(' '));
        let is_label =
            task.map_or(is_number(label), |(part, task)| is_number(part) && is_number(task));
        if is_label && (own.is_empty() || own.starts_with(' ')) {
            tasks.entry(label.trim_start()).or_default().extend([own, "\n"]);
        } else {
            rest.push_str(line);
        }
        rest.push('\n');
    }
    (tasks, rest)
}

/// The tasks ran together, so counts and CPU times add up. Their peaks may not have coincided, so
/// the largest stands as a lower bound.
pub fn add_up(tasks: &[Profile]) -> Profile {
    let mut whole = tasks.first().cloned().unwrap_or_default();
    let sum = |value: fn(&Profile) -> Option<f64>| tasks.iter().map(value).sum::<Option<f64>>();
    let most = |value: fn(&Profile) -> Option<f64>| tasks.iter().filter_map(value).reduce(f64::max);
    whole.partial = tasks.iter().any(|task| task.partial);
    whole.exit_code = tasks.iter().filter_map(|task| task.exit_code).max();
    whole.elapsed_s = most(|task| task.elapsed_s);
    whole.peak_resident_mib = most(|task| task.peak_resident_mib);
    whole.cpu_s = sum(|task| task.cpu_s).map(rounded);
    whole.system_s = sum(|task| task.system_s).map(rounded);
    whole.add_totals(&tasks.iter().collect::<Vec<_>>());
    whole
}
