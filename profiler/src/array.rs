//! One profile for the tasks of a job array. Each is a job of its own, so nothing adds up: a figure
//! is the largest that any task had. Tasks may come in any order, and more than once.

use teesched_common::profile::{ArrayProgress, Footprint, Profile, Traffic, rounded};
use teesched_common::slurm::array::{self, Array, MAX_TASKS};

use crate::curve::Curve;

/// A longer list has tens of thousands of gaps, and would soon make the profile too large to open.
const MAX_LIST_BYTES: usize = 512 << 10;
/// Drawing a curve again may raise it by 2%, so one that is about high enough is kept.
const CURVE_TOLERANCE: f64 = 1.05;

/// The largest of each figure. A part is one task, or the result of an earlier call.
pub fn largest(parts: &[&Profile]) -> Profile {
    let most =
        |value: fn(&Profile) -> Option<f64>| parts.iter().filter_map(|p| value(p)).reduce(f64::max);
    let elapsed_s = |part: &Profile| part.elapsed_s.unwrap_or(0.0);
    let longest = parts.iter().max_by(|a, b| elapsed_s(a).total_cmp(&elapsed_s(b)));
    let cpu_s = most(|part| part.cpu_s);
    let mut whole = Profile {
        program: longest.into_iter().chain(parts).find_map(|part| part.program.clone()),
        exit_code: parts.iter().filter_map(|part| part.exit_code).max(),
        cpu_s,
        system_s: most(|part| part.system_s),
        peak_resident_mib: most(|part| part.peak_resident_mib),
        peak_virtual_mib: most(|part| part.peak_virtual_mib),
        peak_process_virtual_mib: most(|part| part.peak_process_virtual_mib),
        peak_threads: parts.iter().filter_map(|part| part.peak_threads).max(),
        peak_processes: parts.iter().filter_map(|part| part.peak_processes).max(),
        nodes: parts.iter().filter_map(|part| part.nodes).max(),
        traffic: parts.iter().filter_map(|part| part.traffic.clone()).reduce(Traffic::or_busier),
        footprint: parts.iter().filter_map(|part| spread(part, cpu_s?)).reduce(higher),
        sources: parts.iter().flat_map(|part| part.sources.clone()).collect(),
        ..longest.copied().cloned().unwrap_or_default()
    };
    let nodes = parts.iter().filter(|part| part.nodes.is_some());
    if let Some(widest) = nodes.max_by_key(|part| part.machine.cpus) {
        whole.machine.clone_from(&widest.machine);
    }
    // Some counters are read only at the end, so a task that is still running lacks them.
    let ended: Vec<_> = parts.iter().copied().filter(|part| part.exit_code.is_some()).collect();
    whole.combine_totals(if ended.is_empty() { parts } else { &ended }, u64::max);
    whole
}

/// The tasks that a profile lists as having succeeded.
pub fn succeeded(profile: &Profile) -> Vec<usize> {
    profile.array.as_ref().and_then(|array| indices(&array.succeeded)).unwrap_or_default()
}

/// `None` if the list is malformed, or longer than any array.
pub fn indices(list: &str) -> Option<Vec<usize>> {
    Array::parse(list).filter(|listed| listed.tasks <= MAX_TASKS)?;
    Some(array::ranges(list)?.into_iter().flatten().collect())
}

/// Says which of the array's `tasks` have succeeded. Until all have, the profile is partial.
pub fn account(profile: &mut Profile, tasks: u32, mut succeeded: Vec<usize>) {
    succeeded.sort_unstable();
    succeeded.dedup();
    profile.partial = succeeded.len() != tasks as usize;
    if !profile.partial {
        // A task may have failed before it was requeued.
        profile.exit_code = profile.exit_code.and(Some(0));
    }
    let mut list = array::listed(&succeeded);
    if list.len() > MAX_LIST_BYTES {
        list.truncate(list[..MAX_LIST_BYTES].rfind(',').unwrap_or(0));
    }
    profile.array = Some(ArrayProgress { tasks, succeeded: list });
}

/// A part's turnover, had it turned over as much memory in `cpu_s`.
fn spread(part: &Profile, cpu_s: f64) -> Option<Footprint> {
    let (mut footprint, own_s) = (part.footprint.clone()?, part.cpu_s?);
    for [_, rate] in footprint.turnover.iter_mut().filter(|_| own_s < cpu_s) {
        *rate = rounded(*rate * own_s / cpu_s);
    }
    Some(footprint)
}

fn higher(a: Footprint, b: Footprint) -> Footprint {
    let at = |footprint: &Footprint, size| footprint.turnover_at(size).unwrap_or(0.0);
    let covers = |high: &Footprint, low: &Footprint| {
        let mut points = high.turnover.iter().chain(&low.turnover);
        points.all(|[size, _]| at(high, *size) * CURVE_TOLERANCE + 1.0 >= at(low, *size))
    };
    if covers(&a, &b) {
        return a;
    } else if covers(&b, &a) {
        return b;
    }
    let mut curve = Curve::default();
    curve.add(a.samples.max(b.samples), 1.0, |size| at(&a, size).max(at(&b, size)));
    curve.footprint().unwrap_or(a)
}

#[cfg(test)]
mod tests {
    use teesched_common::profile::{FORMAT, Source};

    use super::*;

    /// Sweeps `mib` of memory at 1000 MiB a second.
    fn task(seconds: f64, mib: f64, syscalls: u64) -> Profile {
        let turnover = vec![[1.0, 1000.0], [mib, 1000.0], [mib * 1.05, 0.0]];
        let mut profile = Profile {
            format: FORMAT,
            exit_code: Some(0),
            elapsed_s: Some(seconds),
            cpu_s: Some(seconds),
            peak_resident_mib: Some(mib),
            syscalls: Some(syscalls),
            footprint: Some(Footprint { samples: 1, turnover }),
            ..Profile::default()
        };
        profile.credit(&["syscalls"], &Source::exact("tracepoint"));
        profile
    }

    fn turnover(profile: &Profile, size: f64) -> u64 {
        profile.footprint.as_ref().unwrap().turnover_at(size).unwrap().round() as u64
    }

    #[test]
    fn each_figure_comes_from_the_task_that_had_most_of_it() {
        let tasks = [task(100.0, 10.0, 5), task(10.0, 400.0, 6), task(1.0, 2.0, 700)];
        for [a, b, c] in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let whole = largest(&[&largest(&[&tasks[a], &tasks[b]]), &tasks[c]]);
            assert_eq!(
                (whole.elapsed_s, whole.peak_resident_mib, whole.syscalls),
                (Some(100.0), Some(400.0), Some(700))
            );
            assert_eq!([5.0, 200.0, 500.0].map(|mib| turnover(&whole, mib)), [1000, 100, 0]);
        }
    }

    #[test]
    fn a_count_is_a_bound_only_if_a_task_ended_without_it() {
        let running = Profile { elapsed_s: Some(9.0), ..Profile::default() };
        let ended = Profile { exit_code: Some(0), ..running.clone() };
        for (other, is_bound) in [(running, false), (ended, true)] {
            let whole = largest(&[&other, &task(1.0, 2.0, 7)]);
            assert_eq!((whole.syscalls, whole.is_lower_bound("syscalls")), (Some(7), is_bound));
        }
    }

    #[test]
    fn thousands_of_tasks_neither_grow_the_profile_nor_raise_its_curve() {
        let mut whole = Profile::default();
        for turn in 0..3000_u32 {
            assert!(turn == 0 || whole.partial);
            let index = turn * 7 % 3000;
            let own = task(f64::from(100 - index % 91), f64::from(10 + index % 91 * 5), 1);
            let mut done = succeeded(&whole);
            done.push(2 * index as usize);
            whole = largest(&[&whole, &own]);
            account(&mut whole, 3000, done);
        }
        assert!(!whole.partial && whole.check().is_ok());
        assert_eq!(whole.array.as_ref().unwrap().succeeded, "0-5998:2");
        assert!(serde_json::to_vec(&whole).unwrap().len() < 3072);
        // The longest task that sweeps 260 MiB takes half as long as the longest of all.
        assert!((450..550).contains(&turnover(&whole, 260.0)));
    }

    #[test]
    fn a_list_that_is_all_gaps_still_opens() {
        let mut whole = task(1.0, 2.0, 3);
        let scattered = (0..1_000_000).filter(|index| index % 3 != 0).collect();
        account(&mut whole, 1_000_000, scattered);
        let again = Profile::from_json(&serde_json::to_string(&whole).unwrap()).unwrap();
        assert!(again.partial && succeeded(&again).starts_with(&[1, 2, 4, 5]));
    }
}
