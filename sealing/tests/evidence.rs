//! The broker's judgement of public evidence from real machines.
//!
//! No sample answers a nonce of ours, so each is judged for the report data and the launch data that
//! it happens to carry, at a time when its certificates were good.
//! The samples are third-party files. `make test` runs these tests where it finds them.

use std::fs;
use std::path::{Path, PathBuf};

use teesched_bundle::broker::{Evidence, Policy};
use teesched_bundle::bytes::Bytes;
use teesched_seal::broker::judge::{Context, verdict};
use teesched_seal::broker::rules::{self, Rules};
use teesched_verify::Standard;
use teesched_verify::guest::Endorsements;
use teesched_verify::input::{self, Input};

const JUNE_2025: u64 = 1_750_414_563;
const DECEMBER_2026: u64 = 1_798_000_000;
/// What lets the public Milan reports pass.
const OLD_MILAN: &str = "milan snp=8 microcode=115 report=2 alias-check=0 mitigations=0 vmpl=1";

#[derive(Clone)]
struct Case {
    report: Vec<u8>,
    certificates: Vec<u8>,
    folder: PathBuf,
    policy: Policy,
    listed: Vec<String>,
    chips: Vec<&'static str>,
    floors: Vec<&'static str>,
    report_data: [u8; 64],
    now: u64,
}

impl Case {
    /// With a policy that allows this very guest. The offsets are the vendors'.
    fn new(name: &str, now: u64) -> Self {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples/evidence");
        let path = samples.join(name);
        assert!(path.is_file(), "the sample {} is absent", path.display());
        let Ok(Input::Evidence(report)) = input::read(&path) else { panic!("{name} is no report") };
        let (measurement, launch_data, report_data) = if name.starts_with("dcap/") {
            let body = &report[if report[0] == 5 { 54 } else { 48 }..];
            ([&body[136..184], &body[328..472]].concat(), &body[184..216], &body[520..584])
        } else {
            (report[0x90..0xc0].to_vec(), &report[0xc0..0xe0], &report[0x50..0x90])
        };
        let policy = Policy {
            manifest: Bytes(launch_data.try_into().unwrap()),
            measurements: vec![hex::encode(measurement)],
            expires: u64::MAX,
            releases: 1,
            min_tcb: None,
            allow_emulated: false,
        };
        let (report_data, folder) =
            (report_data.try_into().unwrap(), path.parent().unwrap().into());
        Self {
            report,
            certificates: vec![],
            folder,
            policy,
            listed: vec![],
            chips: vec!["any"],
            floors: vec![OLD_MILAN],
            report_data,
            now,
        }
    }

    fn faults(&self, change: impl FnOnce(&mut Self)) -> Vec<String> {
        let mut case = self.clone();
        change(&mut case);
        let context = Context {
            endorsements: &Endorsements::in_folder(&case.folder).unwrap(),
            rules: &Rules {
                measurements: case.listed,
                chips: case.chips.iter().map(|line| rules::chip(line).unwrap()).collect(),
                floors: case.floors.iter().map(|line| line.parse().unwrap()).collect(),
                ..Rules::default()
            },
            standard: Standard::at(case.now),
            launch_data: case.policy.manifest,
            report_data: case.report_data,
            owners_measurements: Vec::new(),
            is_earlier: false,
        };
        let evidence = Evidence::Hardware { report: case.report, certificates: case.certificates };
        verdict(&case.policy, &evidence, &context).faults
    }

    /// The names of the checks that fail after `change`.
    fn failed(&self, change: impl FnOnce(&mut Self)) -> Vec<String> {
        self.faults(change).iter().map(|fault| fault.split(':').next().unwrap().into()).collect()
    }
}

const ACCEPTED: [&str; 0] = [];

#[test]
#[ignore = "needs ../shared/samples"]
fn genuine_guests_are_accepted_only_as_their_policy_says() {
    for (name, now) in [
        ("snp/report_milan.hex", JUNE_2025),
        ("turin/attestation_report.bin", DECEMBER_2026),
        ("dcap/tdx_quote", JUNE_2025),
    ] {
        let case = Case::new(name, now);
        let (own, other) = (case.policy.measurements.clone(), vec!["ab".repeat(48)]);
        assert_eq!(case.failed(|_| {}), ACCEPTED, "{name}");
        assert_eq!(case.failed(|c| c.policy.measurements = other.clone()), ["measurement"]);
        assert_eq!(case.failed(|c| c.policy.measurements.clear()), ["measurement"]);
        assert_eq!(
            case.failed(|c| (c.policy.measurements, c.listed) = (vec![], own.clone())),
            ACCEPTED
        );
        assert_eq!(case.failed(|c| c.listed = other.clone()), ["measurement"]);
        assert_eq!(case.failed(|c| c.listed = [other.clone(), own.clone()].concat()), ACCEPTED);
        assert_eq!(case.failed(|c| c.chips.clear()), ["chip"]);
        assert_eq!(
            case.failed(|c| (c.policy.measurements, c.listed) = (other, own)),
            ["measurement"]
        );
        assert_eq!(case.failed(|c| c.policy.manifest.0[31] ^= 1), ["manifest"]);
        assert_eq!(case.failed(|c| c.report_data[63] ^= 1), ["freshness"]);
        assert_eq!(case.failed(|c| c.now = 4_000_000_000), ["chain"]);
        assert_eq!(case.failed(|c| c.folder.push("empty")), ["signature"]);
        // Allowing emulation excuses no report.
        assert_eq!(
            case.failed(|c| (c.policy.allow_emulated, c.report[20]) = (true, !c.report[20])),
            ["signature"]
        );
    }
}

#[test]
#[ignore = "needs ../shared/samples"]
fn a_report_cannot_be_edited_to_fit() {
    for (name, at) in [("snp/report_milan.hex", 0x50), ("dcap/tdx_quote", 48 + 520)] {
        let case = Case::new(name, JUNE_2025);
        assert_eq!(case.failed(|c| (c.report[at], c.report_data[0]) = (7, 7)), ["signature"]);
    }
}

#[test]
#[ignore = "needs ../shared/samples"]
fn debugging_is_seen() {
    for (name, at, bit) in [("snp/report_milan.hex", 10, 8), ("dcap/tdx_quote", 48 + 120, 1)] {
        let case = Case::new(name, JUNE_2025);
        assert_eq!(case.failed(|c| c.report[at] |= bit), ["signature", "debug"]);
    }
}

#[test]
#[ignore = "needs ../shared/samples"]
fn old_firmware_is_refused() {
    let milan = Case::new("snp/report_milan.hex", JUNE_2025);
    for min_tcb in [None, Some(vec![0, 0, 0, 86])] {
        let faults = milan.faults(|c| (c.floors, c.policy.min_tcb) = (vec![], min_tcb));
        assert!(faults[0].contains("snp 8 is below 27, microcode 115 is below 222"), "{faults:?}");
    }
    assert_eq!(milan.failed(|c| c.policy.min_tcb = Some(vec![3, 0, 8, 115])), ACCEPTED);
    assert_eq!(milan.failed(|c| c.policy.min_tcb = Some(vec![3, 0, 9, 115])), ["tcb"]);
    let turin = Case::new("turin/attestation_report.bin", DECEMBER_2026);
    assert_eq!(turin.failed(|c| c.policy.min_tcb = Some(vec![0, 0, 0, 0, 1])), ACCEPTED);
    assert_eq!(turin.failed(|c| c.policy.min_tcb = Some(vec![0, 0, 0, 0, 2])), ["tcb"]);
    let tdx = Case::new("dcap/tdx_quote", JUNE_2025);
    assert_eq!(tdx.failed(|c| c.floors = vec!["intel evaluation=18"]), ["tcb"]);
    let outdated = Case::new("dcap/tdx_quote_outdated", 1_771_498_731);
    assert_eq!(outdated.failed(|_| {}), ["tcb"]);
}

#[test]
#[ignore = "needs ../shared/samples"]
fn an_enclave_and_a_key_without_its_chain_are_refused() {
    let enclave = Case::new("dcap/sgx_quote", 1_750_416_971);
    assert_eq!(enclave.failed(|_| {}), ["tcb", "evidence"]);
    let vlek = Case::new("vlek/test-vlek-report.bin", 1_748_736_000);
    assert_eq!(vlek.failed(|_| {}), ["chain", "chip"]);
    assert_eq!(vlek.failed(|c| c.chips = vec!["vlek:CN=cc-us-east-2.amazonaws.com"]), ["chain"]);
}

#[test]
#[ignore = "needs ../shared/samples"]
fn the_host_may_bring_the_chips_certificate() {
    let case = Case::new("snp/report_milan.hex", JUNE_2025);
    let with = |name: &str| {
        let certificate = fs::read(case.folder.join(name)).unwrap();
        let place = [48, certificate.len() as u32].map(u32::to_le_bytes).concat();
        let table = [&[1; 16], &place[..], &[0; 24], &certificate].concat();
        case.failed(|c| (c.certificates, c.folder) = (table, "empty".into()))
    };
    assert_eq!(with("vcek_milan.der"), ACCEPTED);
    assert_eq!(with("../turin/vcek.pem"), ["signature"]);
}

#[test]
#[ignore = "needs ../shared/samples"]
fn real_chips_are_known_by_their_ids() {
    let turin = Case::new("turin/attestation_report.bin", DECEMBER_2026);
    assert_eq!(turin.failed(|c| c.chips = vec!["59790fb1c39f35c1"]), ACCEPTED);
    assert_eq!(turin.failed(|c| c.chips = vec!["59790fb1c39f35c2"]), ["chip"]);
    let tdx = Case::new("dcap/tdx_quote", JUNE_2025);
    assert_eq!(tdx.failed(|c| c.chips = vec!["811dca2a26b952e85bb6448b097ba4fd"]), ACCEPTED);
}

#[test]
#[ignore = "needs ../shared/samples"]
fn an_mrtd_alone_never_counts() {
    let case = Case::new("dcap/tdx_quote", JUNE_2025);
    let mrtd = &case.policy.measurements[0][..96];
    for part in [mrtd.to_owned(), mrtd.to_owned() + &"00".repeat(3 * 48)] {
        assert_eq!(case.failed(|c| c.policy.measurements = vec![part.clone()]), ["measurement"]);
        assert_eq!(case.failed(|c| c.listed = vec![part]), ["measurement"]);
    }
}
