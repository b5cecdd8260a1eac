//! Decisions, verdicts and records of directories outlive an upgrade: queued and running jobs hold them.

use teesched_common::decision::Decision;
use teesched_common::order::{Order, Origin};
use teesched_plugin::node::{FolderRecord, Plan, Start, Step, Verdict, VerdictFile};

#[test]
fn a_format_1_decision_opens_whole() {
    let stored = include_str!("data/decision-1.json");
    let again = serde_json::to_value(Decision::from_json(stored).unwrap()).unwrap();
    let stored: serde_json::Value = serde_json::from_str(stored).unwrap();
    for (key, value) in stored.as_object().unwrap() {
        assert_eq!(&again[key], value, "{key}");
    }
}

/// Python's types are checked against this sample.
#[test]
fn the_audit_logs_sample_has_only_keys_that_a_decision_still_has() {
    let line = include_str!("../../../tests/slurm/data/audit-1-every-key.jsonl");
    let stored = &serde_json::from_str::<serde_json::Value>(line).unwrap()["decision"];
    let again = serde_json::to_value(Decision::from_json(&stored.to_string()).unwrap()).unwrap();
    for (key, value) in stored.as_object().unwrap() {
        assert_eq!(again.get(key), Some(value), "{key}");
    }
}

#[test]
fn a_format_1_verdict_still_launches() {
    let record = VerdictFile::from_json(include_str!("data/verdict-1.json")).unwrap();
    assert!(matches!(&record.verdict, Verdict::Launch { platform, .. } if platform.name == "sgx2"));
    assert!(matches!(Plan::new(Step::default(), record.verdict, None).start(0), Start::Launch(_)));
}

#[test]
fn an_order_without_an_origin_opens() {
    let record = VerdictFile::from_json(include_str!("data/verdict-1.json")).unwrap();
    let Verdict::Launch { decision, platform, .. } = record.verdict else { panic!() };
    let order = Order { decision: *decision, platform: *platform, ..Order::default() };
    let mut json = serde_json::to_value(order).unwrap();
    json.as_object_mut().unwrap().remove("origin").unwrap();
    assert_eq!(serde_json::from_value::<Order>(json).unwrap().origin, Origin::default());
}

#[test]
fn a_format_1_record_still_names_a_jobs_directory() {
    let record = FolderRecord::from_json(include_bytes!("data/folder-1.json")).unwrap();
    assert_eq!((record.user.uid, record.path), (1000, "/tmp/teesched-job-7-Xy12ab".into()));
}
