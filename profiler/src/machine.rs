//! The CPU, its caches and the affinity of a run.

use std::collections::BTreeSet;

use teesched_common::procfs::parse_list;
use teesched_common::profile::{MAX_TEXT, Machine, label};

use crate::procfs;

pub fn describe() -> Machine {
    let allowed = parse_list(&procfs::status("self", "Cpus_allowed_list").unwrap_or_default());
    // The mask may name CPUs that could be plugged in but are not.
    let online = parse_list(&procfs::read("/sys/devices/system/cpu/online").unwrap_or_default());
    let cpus = if online.is_empty() { allowed } else { &allowed & &online };
    let caches = caches(cpus.first().copied().unwrap_or(0));
    let mut machine = Machine {
        cpu: cpu_name(),
        kernel: procfs::read("/proc/sys/kernel/osrelease").map(|text| label(text.trim())),
        l2_mib: caches.iter().find(|(level, _)| *level == 2).map(|cache| cache.1),
        llc_mib: caches.iter().max_by_key(|(level, _)| *level).map(|cache| cache.1),
        ..Machine::default()
    };
    set_affinity(&mut machine, &cpus);
    machine
}

fn cpu_name() -> Option<String> {
    let text = procfs::read("/proc/cpuinfo")?;
    ["model name", "cpu", "CPU part"].iter().find_map(|key| procfs::field(&text, key)).map(label)
}

/// `(level, MiB)` for each cache of one CPU.
fn caches(cpu: u32) -> Vec<(u32, f64)> {
    let cache = |index| {
        let read = |name| {
            procfs::read(format!("/sys/devices/system/cpu/cpu{cpu}/cache/index{index}/{name}"))
        };
        let kib: f64 = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        Some((read("level")?.trim().parse().ok()?, kib / 1024.0))
    };
    (0..8).filter_map(cache).collect()
}

pub fn set_affinity(machine: &mut Machine, cpus: &BTreeSet<u32>) {
    let cpus: Vec<u32> = cpus.iter().copied().collect();
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let list = cpus.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",");
    machine.affinity = Some(list).filter(|list| (1..=MAX_TEXT).contains(&list.len()));
    machine.cpus = Some(cpus.len() as u32).filter(|count| *count > 0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_are_joined_into_ranges() {
        let mut machine = Machine::default();
        set_affinity(&mut machine, &parse_list("8,0-2,3,10-11\n"));
        assert_eq!((machine.affinity.as_deref(), machine.cpus), (Some("0-3,8,10-11"), Some(7)));
    }
}
