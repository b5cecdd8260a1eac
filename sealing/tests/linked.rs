//! Receipts of linked guests, for a `verify` that trusts a root of our own.

#[expect(dead_code, reason = "the broker's tests use the rest")]
mod factory;

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use factory::Factory;
use serde_json::{Value, json};
use teesched_common::receipt::Receipt;
use teesched_verify::verification::Status;
use teesched_verify::{Expected, Standard, Verifier, input};
use tempfile::TempDir;

const FILES: [&str; 3] = ["sandbox-4021.json", "sandbox-4021.0.1.json", "sandbox-4021.0.2.json"];

fn receipt(factory: &Factory, own: usize, changes: &[(usize, &[u8])]) -> String {
    let sample = include_str!("../../tests/receipts/data/receipt-2.json");
    let mut receipt: Value = serde_json::from_str(sample).unwrap();
    (receipt["task"], receipt["roster"]["own"]) = (own.into(), own.into());
    receipt["step_id"] = json!((own > 0).then_some(0));
    receipt["decision"]["emulated"] = false.into();
    let data = Receipt::from_json(&receipt.to_string()).unwrap().1;
    let report = factory.report("vcek", &[&[(0x50, &data[..])], changes].concat());
    receipt["evidence"] = json!({"report": hex::encode(report)});
    receipt.to_string()
}

#[test]
fn a_receipt_verifies_only_with_those_of_all_its_guests() {
    let (factory, folder) = (Factory::new(), TempDir::new().unwrap());
    let files = FILES.map(|name| folder.path().join(name));
    let faults = || {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let mut verifier = Verifier {
            certificates: input::certificates_in(folder.path()).unwrap(),
            collateral: None,
            expected: Expected::default(),
            standard: Standard { roots: factory.roots(), ..Standard::at(now) },
            strict: false,
        };
        let result = verifier.verify(&files[..1]).unwrap().remove(0);
        let failed = result.checks.iter().filter(|check| check.status == Status::Failed);
        let faults: Vec<_> = failed.map(|check| check.detail.clone()).collect();
        assert_eq!(result.verified, faults.is_empty());
        assert_eq!(result.proved.is_empty(), !result.verified);
        faults
    };
    fs::copy(factory.path("vcek.pem"), folder.path().join("vcek.pem")).unwrap();
    for (own, file) in files.iter().enumerate() {
        fs::write(file, receipt(&factory, own, &[])).unwrap();
    }
    assert_eq!(faults(), [""; 0]);

    let third = &files[2];
    fs::write(third, receipt(&factory, 2, &[(0x0a, &[0x0b])])).unwrap();
    assert_eq!(faults(), [format!("node3's receipt {} fails debug", third.display())]);
    fs::remove_file(third).unwrap();
    assert_eq!(faults(), ["node3 has no receipt"]);
}
