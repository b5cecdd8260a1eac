//! What the broker says when it cannot trust a report.

use teesched_bundle::broker::{Evidence, Policy};
use teesched_bundle::bytes::Bytes;
use teesched_seal::broker::judge::{Context, verdict};
use teesched_seal::broker::rules::Rules;
use teesched_verify::Standard;
use teesched_verify::guest::Endorsements;

fn refusal(report: Vec<u8>) -> String {
    let policy = Policy {
        manifest: Bytes([0; 32]),
        measurements: vec![],
        expires: u64::MAX,
        releases: 1,
        min_tcb: None,
        allow_emulated: false,
    };
    let context = Context {
        endorsements: &Endorsements::default(),
        rules: &Rules::default(),
        standard: Standard::at(0),
        launch_data: policy.manifest,
        owners_measurements: Vec::new(),
        report_data: [0; 64],
        is_earlier: false,
    };
    verdict(&policy, &Evidence::Hardware { report, certificates: vec![] }, &context)
        .faults
        .join(". ")
}

#[test]
fn certificates_are_advised_only_where_they_could_help() {
    // An SEV-SNP report of version 2, which says that it is signed with ECDSA.
    let mut unsigned = vec![0; 1184];
    (unsigned[0], unsigned[0x0a], unsigned[0x34]) = (2, 2, 1);
    let said = refusal(unsigned);
    assert!(said.contains("can add certificates"), "{said}");
    let said = refusal(b"signature".into());
    assert!(said.starts_with("evidence: ") && !said.contains("certs/"), "{said}");
}
