//! Slurm's syntax: options, arrays and GRES.

use teesched_common::slurm::array::{Array, listed, ranges};
use teesched_common::slurm::gres;
use teesched_common::slurm::options::for_sbatch;

#[test]
fn an_option_is_found_however_it_is_spelt() {
    let cpus = |line: &str| {
        let words: Vec<&str> = line.split(' ').collect();
        for_sbatch(&words, "--cpus-per-t[ask]", Some('c')).map(String::from)
    };
    for line in ["-c8", "-c 8", "-QHc8", "--cpus-per-t=8", "--cpus-per-tas 8", "-c2 --hold -c8"] {
        assert_eq!(cpus(line).as_deref(), Some("8"), "{line}");
    }
    for line in ["--cpus-per-gpu=8", "--cpus=8", "--cpus-per-tasks=8", "-Jc8", "--c8", "c8"] {
        assert_eq!(cpus(line), None, "{line}");
    }
}

#[test]
fn an_array_is_counted_with_its_steps_and_throttle() {
    assert_eq!(Array::parse("1-99:2,200%10"), Some(Array { tasks: 51, at_once: 10 }));
    assert_eq!(Array::parse("7"), Some(Array { tasks: 1, at_once: 1 }));
    for malformed in ["9-1", "1-5:0", "x", "0-4294967295", "1%x"] {
        assert_eq!(Array::parse(malformed), None, "{malformed}");
    }
}

#[test]
fn an_arrays_tasks_are_listed_as_squeue_shows_them() {
    for shown in ["[1-6:2,9]", "[1-6:2,9%2]"] {
        let tasks: Vec<usize> = ranges(shown).unwrap().into_iter().flatten().collect();
        assert_eq!(tasks, [1, 3, 5, 9]);
    }
}

#[test]
fn indices_are_written_as_they_are_read() {
    for text in ["7", "0-1", "1-99999", "0-99998:2", "1,5-9,20-40:10,43"] {
        let indices: Vec<usize> = ranges(text).unwrap().into_iter().flatten().collect();
        assert_eq!(listed(&indices), text);
    }
}

#[test]
fn a_gres_is_counted_in_every_form() {
    for (list, total) in [
        ("gres:epc:93,gres:sev:1", 93),
        ("gres/epc=2", 2),
        ("gres:epc", 1),
        ("epc:big", 1),
        ("epc:0", 0),
        ("epc:no_consume:64K", 65_536),
        ("gpu:2(S:0,1),epc:a:2(S:0-1),epc:b:3", 5),
        ("epcs:4", 0),
        ("N/A", 0),
        ("(null)", 0),
    ] {
        assert_eq!(gres::total(list, "epc"), total, "{list}");
    }
}
