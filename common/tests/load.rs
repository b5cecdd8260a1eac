//! The snapshot of the queue.

use teesched_common::load::{self, Load};

const SAMPLE: &str = include_str!("../../tests/slurm/data/load-1.json");

fn read(text: &str) -> Load {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Load::read(file.path()).unwrap()
}

#[test]
fn a_new_snapshot_is_fresh_and_keeps_its_figures() {
    let unstamped = SAMPLE.replace(r#""format":1,"#, "").replace("1798353816.5848064", "0");
    let load = read(&Load::stamp(&unstamped).unwrap());
    assert!(load.is_fresh(load::now()));
    assert_eq!(load.platforms["sev"].memory.default_per_cpu_mib, Some(100));
}

#[test]
fn a_misspelt_key_is_not_written() {
    for (right, wrong, says) in [
        ("reservations", "reservation", "unknown reservation"),
        ("allow_groups", "allowed_groups", "allowed_groups"),
        ("default_per_cpu_mib", "per_cpu_mib", "memory.per_cpu_mib"),
        ("work", "works", "missing field `work`"),
    ] {
        let message = Load::stamp(&SAMPLE.replace(right, wrong)).unwrap_err().0;
        assert!(message.contains(says), "{message}");
    }
}

#[test]
fn format_1_opens_even_with_a_later_releases_keys() {
    for text in [SAMPLE.into(), SAMPLE.replace(r#""down""#, r#""gpus":2,"down""#)] {
        assert_eq!(read(&text).nodes[3].name, "snp-node");
    }
}
