//! A broker and `verify` that trust a root of our own, from a deposit to a verified receipt.

mod factory;

use std::net::Ipv4Addr;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

use factory::{CHIP, Factory, MEASUREMENT};
use serde_json::{Value, json};
use teesched_bundle::broker::{
    Deposit, Evidence, Nonce, Policy, Reply, Request, SlurmJob, Subject, report_data,
};
use teesched_bundle::bytes::{Bytes, Digest, digest};
use teesched_bundle::grant::{self, Grant};
use teesched_bundle::keys::{self, Identity, Purpose, SigningKey};
use teesched_bundle::tasks::{Run, Task, launch_data};
use teesched_common::decision::sha256_hex;
use teesched_common::receipt::Receipt;
use teesched_common::sealed::Header;
use teesched_seal::broker::erase;
use teesched_seal::broker::records::Record;
use teesched_seal::broker::requests::Broker;
use teesched_seal::broker::rules::{self, ANYONE, Emulated};
use teesched_seal::broker::setup;
use teesched_seal::broker::store::Store;
use teesched_verify::verification::{Status, Verification};
use teesched_verify::{Expected, Standard, Verifier, input};
use tempfile::TempDir;

const NONCE: Nonce = Bytes([1; 32]);
const ACCEPTED: &str = "";

type Changes<'a> = &'a [(usize, &'a [u8])];

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn as_audit() -> Expected {
    Expected { caller_checks_script: true, ..Expected::default() }
}

/// A broker with one job, and with the factory's chip enrolled.
struct Site<'a> {
    factory: &'a Factory,
    folder: TempDir,
    broker: Broker,
    manifest: String,
    id: Digest,
    task: Task,
}

impl<'a> Site<'a> {
    fn new(factory: &'a Factory) -> Self {
        Self::with_job(factory, false, None)
    }

    fn with_job(factory: &'a Factory, allow_emulated: bool, task: Task) -> Self {
        let folder = TempDir::new().unwrap();
        let store =
            Store::create(folder.path(), &rules::first_files(Emulated::Yes, 600, 99)).unwrap();
        store.allow(ANYONE, "").unwrap();
        store.enrol(&hex::encode(CHIP), "node01").unwrap();
        for name in ["vcek.pem", "vlek.pem"] {
            fs::copy(factory.path(name), folder.path().join("certs").join(name)).unwrap();
        }
        let sample = include_str!("../../tests/sealed/data/bundle-1/manifest.json");
        let mut manifest: Value = serde_json::from_str(sample).unwrap();
        manifest["broker"]["key"] = json!(store.key);
        (manifest["format"], manifest["tasks"]) = (3.into(), json!(task.map(|_| "1-9")));
        manifest["allow_emulated"] = allow_emulated.into();
        let (manifest, mut broker) = (manifest.to_string(), Broker::new(store));
        broker.standard.roots = factory.roots();
        let site =
            Self { factory, folder, broker, id: digest(manifest.as_bytes()), manifest, task };
        site.deposit(|_| {});
        site
    }

    fn deposit(&self, change: impl FnOnce(&mut Policy)) {
        let mut policy = Policy {
            manifest: self.id,
            measurements: vec![hex::encode(MEASUREMENT)],
            expires: u64::MAX,
            releases: 99,
            min_tcb: None,
            allow_emulated: true,
        };
        change(&mut policy);
        let key = keys::secret_text(&Identity::generate());
        let subject = Some(Subject::Job { name: "job".into(), manifest: self.manifest.clone() });
        let record = Record::new(Bytes([0; 32]), Deposit { key, policy, subject });
        self.broker.store.save(&record).unwrap();
        let _ = fs::remove_dir_all(self.folder.path().join("runs"));
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(name), content).unwrap();
    }

    fn hardware(&self, key: &str, data: &Bytes<64>, changes: Changes) -> Evidence {
        let launch_data = launch_data(&self.id, self.task);
        let changes = [&[(0x50, &data.0[..]), (0xc0, &launch_data.0[..])], changes].concat();
        Evidence::Hardware { report: self.factory.report(key, &changes), certificates: vec![] }
    }

    fn ask(
        &self,
        job: SlurmJob,
        evidence: impl FnOnce(&Bytes<64>) -> Evidence,
        is_sent: bool,
    ) -> Result<Grant, String> {
        let recipient = Identity::generate().to_public().to_string();
        let run = Some(Run { task: self.task, signer: Bytes::random().unwrap() });
        let evidence =
            evidence(&report_data(&NONCE, &self.id, Some(&job), run.as_ref(), &recipient));
        let request = Request::Release {
            manifest: self.id,
            recipient: recipient.clone(),
            evidence: evidence.clone(),
            job: Some(job),
            run,
        };
        let mut outcome = Err(String::new());
        let sent = self.broker.answer(Ipv4Addr::LOCALHOST.into(), &NONCE, Ok(request), |reply| {
            outcome = match reply {
                Reply::Started { signature, .. } => Ok(signature.unwrap()),
                Reply::Refused(why) | Reply::Unavailable(why) => Err(why.clone()),
                other => panic!("{other:?}"),
            };
            if is_sent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        });
        assert_eq!(sent.is_ok(), is_sent);
        outcome.map(|signature| Grant {
            format: grant::FORMAT,
            nonce: NONCE,
            recipient,
            evidence,
            run,
            signature,
        })
    }

    /// The refusal of a report with these changes must hold `words`.
    #[track_caller]
    fn expect(&self, key: &str, changes: Changes, words: &str) {
        match self.ask(Bytes([0; 64]), |data| self.hardware(key, data, changes), true) {
            Ok(_) => assert_eq!(words, ACCEPTED),
            Err(why) => assert!(words != ACCEPTED && why.contains(words), "{why}"),
        }
    }

    fn last_logged(&self) -> Value {
        let log = fs::read_to_string(self.folder.path().join("log.jsonl")).unwrap();
        serde_json::from_str(log.lines().last().unwrap()).unwrap()
    }

    /// A receipt of the job that has no release yet, and what binds one to it.
    fn receipt(&self, job_id: u32) -> (Value, SlurmJob) {
        let header = json!({"format": 1, "manifest": self.id, "root_mib": 1, "input_mib": 1,
            "on_disk": false, "requeues": 0});
        let header: Header = serde_json::from_value(header).unwrap();
        let script = format!("#!/bin/sh\n{}\n", header.line().unwrap());
        let sample = include_str!("../../tests/receipts/data/receipt-1.json");
        let mut receipt: Value = serde_json::from_str(sample).unwrap();
        receipt["job_id"] = job_id.into();
        receipt["sealed"] =
            json!({"id": self.id, "script": hex::encode(&script), "manifest": self.manifest});
        let decision = &mut receipt["decision"];
        (decision["tee"], decision["emulated"]) = ("sev-snp".into(), false.into());
        decision["needs"] = json!(["sealed-jobs"]);
        decision["script_sha256"] = sha256_hex(script.as_bytes()).into();
        let binding = Receipt::from_json(&receipt.to_string()).unwrap().1;
        (receipt, Bytes(binding))
    }

    fn finished(&self, job_id: u32, changes: Changes) -> Value {
        let (mut receipt, job) = self.receipt(job_id);
        let grant = self.ask(job, |data| self.hardware("vcek", data, changes), true);
        receipt["sealed"]["release"] = json!(grant.unwrap());
        receipt
    }

    fn verification(&self, receipt: &Value, expected: Expected) -> Verification {
        self.write("receipt.json", receipt.to_string());
        let mut verifier = Verifier {
            certificates: input::certificates_in(&self.folder.path().join("certs")).unwrap(),
            collateral: None,
            expected,
            standard: Standard { roots: self.factory.roots(), ..Standard::at(now()) },
            strict: false,
        };
        verifier.verify(&[self.folder.path().join("receipt.json")]).unwrap().remove(0)
    }

    /// The names of the checks that fail.
    fn verify(&self, receipt: &Value, expected: Expected) -> Vec<String> {
        let result = self.verification(receipt, expected);
        let failed = result.checks.iter().filter(|check| check.status == Status::Failed);
        let names: Vec<_> = failed.map(|check| check.name.to_string()).collect();
        assert_eq!(result.verified, names.is_empty());
        names
    }
}

#[test]
fn each_part_of_a_floor_holds_until_the_owner_lowers_it() {
    let factory = Factory::new();
    let site = Site::new(&factory);
    site.expect("vcek", &[], ACCEPTED);
    let shortfalls: [(Changes, &str, &str); 7] = [
        (&[(0x1f6, &[29])], "snp 29 is below 30", "genoa snp=29"),
        (&[(0x1f7, &[85])], "microcode 85 is below 91", "genoa microcode=85"),
        (&[(0x40, &[0])], "not checked for aliases", "genoa alias-check=0"),
        (&[(0x1f8, &[1])], "vector 0x0 lacks 0x2", "genoa mitigations=0"),
        (&[(0x200, &[0])], "vector 0x0 lacks 0x2", "genoa mitigations=0"),
        (&[(0x30, &[1])], "VMPL 1", "genoa vmpl=1"),
        (
            &[(0, &[2]), (0x188, &[0; 3]), (0x1f8, &[0; 16])],
            "report version 2 is below 5",
            "genoa report=2 mitigations=0",
        ),
    ];
    for (changes, words, floor) in shortfalls {
        site.write("floors", floor.replace("genoa", "genoa-x"));
        site.expect("vcek", changes, words);
        site.expect("vcek", changes, &format!("'{floor}'"));
        site.write("floors", floor);
        site.expect("vcek", changes, ACCEPTED);
        let warning = site.last_logged()["warnings"][0].to_string();
        assert!(warning.contains("lowered floor") && warning.contains(words), "{warning}");
    }
    site.write("floors", "genoa snp=31");
    site.expect("vcek", &[], "snp 30 is below 31");
    site.write("floors", "");
    site.expect("vcek", &[(0x188, &[25, 1, 2])], "of a milan-x, but its key is a Genoa's");
    site.expect("vcek", &[(0x188, &[25, 17, 9])], "no floor is known");

    site.deposit(|policy| policy.min_tcb = Some(vec![0; 4]));
    site.expect("vcek", &[(0x1f7, &[85])], "microcode 85 is below 91");
    site.deposit(|policy| policy.min_tcb = Some(vec![10, 0, 0, 0]));
    site.expect("vcek", &[], "is below TCB 10,0,0,0");
}

#[test]
fn a_key_goes_only_to_an_enrolled_chip_and_the_log_has_its_report() {
    let factory = Factory::new();
    let site = Site::new(&factory);
    let (id, masked): (_, Changes) = (hex::encode(CHIP), &[(0x1a0, &[0; 64])]);
    for (chips, open, hidden, cloud) in [
        (String::new(), false, false, false),
        ("c2".repeat(64), false, false, false),
        ("ANY".into(), true, false, false),
        (format!("0X{} node01", id.to_uppercase()), true, true, false),
        ("vlek:CN=cloud.example".into(), false, false, true),
    ] {
        site.write("chips", chips);
        let words = |passes| if passes { ACCEPTED } else { "is not enrolled" };
        site.expect("vcek", &[], words(open));
        site.expect("vcek", masked, words(hidden));
        site.expect("vlek", masked, words(cloud));
    }

    let enrol = |path: std::path::PathBuf| {
        setup::enrol(&site.broker.store, &[path.display().to_string()], "")
    };
    let refused = enrol(site.folder.path().join(format!("refused/{}.bin", site.id)));
    assert!(format!("{:#}", refused.unwrap_err()).contains("anyone can put a report in refused/"));
    site.write("watched", factory.report("vcek", &[]));
    enrol(site.folder.path().join("watched")).unwrap();
    let grant = site.ask(Bytes([0; 64]), |data| site.hardware("vcek", data, &[]), true).unwrap();
    let entry = site.last_logged();
    assert_eq!(entry["report"], json!(grant.evidence)["hardware"]["report"]);
    assert_eq!([&entry["chip"], &entry["measurement"]], [&id, &hex::encode(MEASUREMENT)]);
    assert_eq!([&entry["event"], &entry["firmware"]], ["released", "TCB 9,0,30,91"]);

    site.write("certs/genoa.crl", factory.revocation_list(3));
    site.expect("vcek", &[], ACCEPTED);
    site.write("certs/genoa.crl", factory.revocation_list(2));
    site.expect("vcek", &[], "AMD has revoked");
    site.write("certs/genoa.crl", Factory::new().revocation_list(3));
    site.expect("vcek", &[], "list was changed");
    site.write("certs/genoa.crl", "<html>");
    site.expect("vcek", &[], "cannot use its own files");
}

#[test]
fn a_sealed_receipt_names_its_chip_and_verifies_as_the_audits_sample_says() {
    let factory = Factory::new();
    let site = Site::new(&factory);
    let result = json!(site.verification(&site.finished(7, &[]), as_audit()));
    assert!(!result["not_proved"].to_string().contains("--image"));
    let sample = include_str!("../../tests/sealed/data/verified.json");
    let shape = |result: &Value| {
        let claims: Vec<_> = result["claims"].as_object().into_iter().flatten().collect();
        let names: Vec<_> = claims.iter().map(|(name, _)| name).collect();
        let checks = result["checks"].as_array().into_iter().flatten();
        let checks: Vec<_> = checks.map(|check| [&check["name"], &check["status"]]).collect();
        json!([result["verified"], checks, names])
    };
    assert_eq!(shape(&result), shape(&serde_json::from_str(sample).unwrap()), "\n{result}\n");

    site.write("chips", "");
    let receipt = site.folder.path().join("receipt.json").display().to_string();
    setup::enrol(&site.broker.store, &[receipt], "").unwrap();
    site.expect("vcek", &[], ACCEPTED);
}

#[test]
fn a_key_is_erased_at_the_owners_limit() {
    let factory = Factory::new();
    let site = Site::new(&factory);
    let store = &site.broker.store;
    let record = || store.record(&site.id).unwrap().unwrap();
    let mut aged = record();
    aged.deposited = Some(now() - 7200);
    store.save(&aged).unwrap();
    for (limits, is_kept) in [("expires = 1-0", true), ("soon", true), ("expires = 60", false)] {
        site.write("limits", limits);
        assert!(erase::all_ended_keys(store).is_empty());
        assert_eq!(record().key.is_some(), is_kept, "{limits}");
    }
    site.write("limits", "expires = 1-0");
    site.expect("vcek", &[], "its key has been erased");
}

#[test]
fn a_key_that_was_not_sent_is_not_spent() {
    let factory = Factory::new();
    let site = Site::new(&factory);
    site.deposit(|policy| policy.releases = 1);
    site.ask(Bytes([0; 64]), |data| site.hardware("vcek", data, &[]), false).unwrap();
    assert_eq!(site.last_logged()["event"], "unsent");
    site.expect("vcek", &[], ACCEPTED);
    site.expect("vcek", &[], "spent:");
}

#[test]
fn a_sealed_receipt_verifies_only_with_its_own_brokers_release() {
    let factory = Factory::new();
    let (site, hosts) = (Site::new(&factory), Site::new(&factory));
    let failed = |receipt: &Value| site.verify(receipt, as_audit());
    let pinned = || Expected { brokers: vec![site.broker.store.key], ..Expected::default() };
    let good = site.finished(7, &[]);
    assert!(failed(&good).is_empty() && site.verify(&good, pinned()).is_empty());

    // Each part of another job's receipt, and then all of them.
    let (later, other) = (site.finished(8, &[]), hosts.finished(7, &[]));
    let parts =
        ["id", "script", "manifest", "release"].map(|part| (&other, format!("/sealed/{part}")));
    for (from, part) in
        parts.into_iter().chain([(&other, "/sealed".into()), (&later, "/sealed".into())])
    {
        let mut mixed = good.clone();
        *mixed.pointer_mut(&part).unwrap() = from.pointer(&part).unwrap().clone();
        assert_eq!(failed(&mixed), ["release"], "{part}");
    }
    // A job of the host's own is a true one, but not the user's.
    assert_eq!(site.verify(&other, Expected::default()), ["owner"]);
    let script_sha256 = good["decision"]["script_sha256"].as_str().map(String::from);
    let named = Expected { script_sha256, ..Expected::default() };
    assert!(site.verify(&good, named.clone()).is_empty());
    assert_eq!(site.verify(&other, named), ["script"]);

    let mut of_a_task = good.clone();
    of_a_task["array"] = json!({"job_id": 7, "index": 1, "count": 2});
    assert_eq!(failed(&of_a_task), ["release"]);
    let mut of_a_task = Site::with_job(&factory, false, Some(2)).finished(7, &[]);
    for (index, faults) in [(2, &[][..]), (3, &["release"])] {
        of_a_task["array"] = json!({"job_id": 7, "index": index, "count": 9});
        assert_eq!(failed(&of_a_task), faults);
    }

    let trial = Site::with_job(&factory, true, None);
    assert_eq!(failed(&trial.finished(7, &[])), ["release"]);
    assert_eq!(site.verify(&other, pinned()), ["release"]);

    // The host launches its own software with the job's launch data, and signs for the broker.
    let (mut forged, job) = site.receipt(7);
    let data = report_data(&NONCE, &site.id, Some(&job), None, "");
    let mut sign = |store: &Store, changes: Changes| {
        let evidence = site.hardware("vcek", &data, changes);
        let key = SigningKey::from_pkcs8(&store.private_key).unwrap();
        let signature = key.sign(Purpose::Grant, &grant::statement(&data, &evidence));
        let grant = Grant {
            format: 1,
            nonce: NONCE,
            recipient: String::new(),
            evidence,
            run: None,
            signature,
        };
        forged["sealed"]["release"] = json!(grant);
        failed(&forged)
    };
    assert_eq!(sign(&hosts.broker.store, &[]), ["release"]);
    // Nor does the right broker's word stand in for the report.
    let store = &site.broker.store;
    assert!(sign(store, &[]).is_empty());
    assert_eq!(sign(store, &[(0x0a, &[0x0b])]), ["debug"]);
    assert_eq!(sign(store, &[(0x1f7, &[85])]), ["tcb"]);
    assert_eq!(sign(store, &[(0xc0, &[0; 32])]), ["binding"]);
    assert_eq!(sign(store, &[(0x50, &[0; 64])]), ["binding"]);

    let (mut emulated, job) = site.receipt(7);
    let claims = |data: &Bytes<64>| Evidence::Emulated {
        debug: false,
        measurement: Bytes([0; 48]),
        launch_data: site.id,
        report_data: *data,
    };
    emulated["sealed"]["release"] = json!(site.ask(job, claims, true).unwrap());
    assert_eq!(failed(&emulated), ["release"]);

    // An ordinary report, which any guest of the host's can make.
    let (mut plain, job) = site.receipt(7);
    plain["evidence"] = json!(site.hardware("vcek", &job, &[]))["hardware"].clone();
    assert_eq!(failed(&plain), ["release"]);
    plain["decision"]["needs"] = json!([]);
    let job = Bytes(Receipt::from_json(&plain.to_string()).unwrap().1);
    plain["evidence"] = json!(site.hardware("vcek", &job, &[]))["hardware"].clone();
    assert_eq!(failed(&plain), ["release"]);
    plain["sealed"].take();
    assert!(failed(&plain).is_empty());
    assert_eq!(site.verify(&plain, pinned()), ["release"]);
    assert_eq!(
        site.verify(&plain, Expected { is_sealed: true, ..Expected::default() }),
        ["release"]
    );
}
