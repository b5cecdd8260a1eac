//! A broker against an analyst who writes deposits by hand, and a host that calls as it likes.

#[expect(dead_code, reason = "the tests of hardware use the rest")]
mod factory;

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use factory::{CHIP, Factory, MEASUREMENT};
use serde_json::{Value, json};
use teesched_bundle::broker::{
    Deposit, EMULATED_MEASUREMENT, Evidence, Guest, Keys, Nonce, Policy, Reply, Request, Start,
    Subject, commit_statement, deposit_statement, report_data,
};
use teesched_bundle::bytes::{Bytes, Digest, digest};
use teesched_bundle::data::Part;
use teesched_bundle::disk::Disk;
use teesched_bundle::envelope::Fingerprint;
use teesched_bundle::job::{Certificate, Job, SignedResult};
use teesched_bundle::keys::{self, Identity, Purpose, SigningKey};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks::{Run, Task, launch_data};
use teesched_seal::broker::records::Approval;
use teesched_seal::broker::requests::Broker;
use teesched_seal::broker::rules::{self, ANYONE, Emulated};
use teesched_seal::broker::store::Store;
use teesched_seal::broker::{erase, revoke};
use tempfile::TempDir;

struct Study {
    folder: TempDir,
    broker: Broker,
    owner: SigningKey,
    analyst: SigningKey,
    /// The id of the owner's data set, and what a manifest says of it.
    set: Digest,
    origin: Value,
}

fn recipient() -> String {
    Identity::generate().to_public().to_string()
}

fn part() -> Part {
    let [hash, key] = [(); 2].map(|()| Bytes::random().unwrap());
    Part { disk: Disk { blocks: 2, hash }, key: Some(key) }
}

fn policy(text: &str) -> Policy {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    Policy {
        manifest: digest(text.as_bytes()),
        measurements: Vec::new(),
        expires: now + 3600,
        releases: 2,
        min_tcb: None,
        allow_emulated: true,
    }
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, String>, words: &str) {
    let why = outcome.err().expect("it was not refused");
    assert!(why.contains(words), "{why}");
}

/// One boot of a guest.
struct Boot {
    id: Digest,
    run: Run,
    key: SigningKey,
}

impl Boot {
    fn of(id: Digest, task: Task) -> Self {
        let key = SigningKey::fresh().unwrap();
        Self { id, run: Run { task, signer: key.public() }, key }
    }
}

impl Study {
    fn new(change: impl FnOnce(&mut Policy)) -> Self {
        let folder = TempDir::new().unwrap();
        let store =
            Store::create(folder.path(), &rules::first_files(Emulated::Yes, 86400, 9)).unwrap();
        store.allow(ANYONE, "").unwrap();
        let [owner, analyst] = [(); 2].map(|()| SigningKey::fresh().unwrap());
        let (Part { disk, key }, recipient) = (part(), recipient());
        let secret = json!({"name": "cohort", "broker": {"address": "", "key": store.key},
            "owner": owner.public(), "recipient": recipient, "allow_emulated": true});
        let description =
            json!({"format": 1, "disk": disk, "kind": {"secret": secret}}).to_string();
        let mut policy = policy(&description);
        change(&mut policy);
        let (set, subject) =
            (policy.manifest, Subject::Data { description, guest: Guest::default() });
        let origin = json!({"id": set, "name": "cohort", "recipient": recipient});
        let study = Self { folder, broker: Broker::new(store), owner, analyst, set, origin };
        let deposit = Deposit { key: key.unwrap().to_string(), policy, subject: Some(subject) };
        study.deposit(&study.owner, &deposit).unwrap();
        study
    }

    fn ask(&self, request: impl FnOnce(&Nonce) -> Request) -> Result<Reply, String> {
        let (nonce, mut said) = (Nonce::random().unwrap(), String::new());
        let send = |reply: &Reply| {
            serde_json::to_string(reply).map(|json| said = json).map_err(Into::into)
        };
        self.broker.answer(Ipv4Addr::LOCALHOST.into(), &nonce, Ok(request(&nonce)), send).unwrap();
        match serde_json::from_str(&said).unwrap() {
            Reply::Refused(why) => Err(why),
            reply => Ok(reply),
        }
    }

    fn deposit(&self, by: &SigningKey, deposit: &Deposit) -> Result<Digest, String> {
        let reply = self.ask(|nonce| {
            let deposit = serde_json::to_string(deposit).unwrap();
            let statement = deposit_statement(&self.broker.store.key, nonce, &deposit);
            let signature = by.sign(Purpose::Deposit, &statement);
            Request::Deposit { depositor: by.public(), deposit, signature }
        })?;
        assert!(matches!(reply, Reply::Deposited), "{reply:?}");
        Ok(deposit.policy.manifest)
    }

    /// The analyst's job on the owner's data, with these keys of its manifest replaced.
    fn job(&self, changes: &Value) -> Result<Digest, String> {
        let sample = include_str!("../../tests/sealed/data/bundle-1/manifest.json");
        let mut manifest: Value = serde_json::from_str(sample).unwrap();
        let usual = json!({"format": 3, "depositor": self.analyst.public(), "origins": [self.origin],
            "broker": {"address": Digest::random().unwrap(), "key": self.broker.store.key},
            "data": [{"name": "cohort", "path": "", "id": self.set, "source": "secret"}]});
        for (key, value) in [&usual, changes].into_iter().flat_map(|it| it.as_object().unwrap()) {
            manifest[key] = value.clone();
        }
        let manifest = manifest.to_string();
        let policy = Policy { measurements: vec![hex::encode(MEASUREMENT)], ..policy(&manifest) };
        let subject = Some(Subject::Job { name: "job".into(), manifest });
        self.deposit(&self.analyst, &Deposit { key: "the job's".into(), policy, subject })
    }

    fn approved(&self, changes: &Value, measurements: Option<Vec<String>>) -> Digest {
        let (id, store) = (self.job(changes).unwrap(), &self.broker.store);
        let mut record = store.record(&id).unwrap().unwrap();
        record.approval = Some(Approval { time: 0, name: "job".into(), measurements });
        store.save(&record).unwrap();
        id
    }

    /// A first step of two tasks, and one that reads it.
    fn chain(&self) -> [Digest; 2] {
        let first = self.approved(&json!({"tasks": "1-2", "keep": true}), None);
        [first, self.approved(&json!({"data": kept(first, "1-2")}), None)]
    }

    fn release_with(
        &self,
        Boot { id, run, .. }: &Boot,
        evidence: impl FnOnce(Digest, Bytes<64>) -> Evidence,
    ) -> Result<(Keys, Certificate), String> {
        let own = Identity::generate();
        let recipient = own.to_public().to_string();
        let reply = self.ask(|nonce| {
            let data = report_data(nonce, id, None, Some(run), &recipient);
            let evidence = evidence(launch_data(id, run.task), data);
            Request::Release { manifest: *id, recipient, evidence, job: None, run: Some(*run) }
        })?;
        let Reply::Started { start, certificate, .. } = reply else { panic!("{reply:?}") };
        let Start::Keys(keys) = serde_json::from_str(&keys::unwrap(&start, &own).unwrap()).unwrap()
        else {
            return Err("Kept".into());
        };
        Ok((keys, Certificate { run: *run, signature: certificate }))
    }

    fn release(&self, boot: &Boot) -> Result<Keys, String> {
        self.release_with(boot, emulated).map(|(keys, _)| keys)
    }

    fn start(&self, id: Digest, task: Task) -> Result<Boot, String> {
        let boot = Boot::of(id, task);
        self.release(&boot).map(|_| boot)
    }

    fn commit(&self, Boot { id, run, key }: &Boot, part: Part) -> Result<Disk, String> {
        let reply = self.ask(|nonce| {
            let signature = key.sign(Purpose::Commit, &commit_statement(nonce, id, run, &part));
            Request::Commit { manifest: *id, run: *run, part, signature }
        })?;
        let Reply::Kept(disk) = reply else { panic!("{reply:?}") };
        Ok(disk)
    }

    fn holds(&self, part: &Part) -> bool {
        let all = teesched_bundle::archive::list(Path::new(""), self.folder.path(), false);
        let mut texts = all.filter_map(|item| fs::read_to_string(item.unwrap().source).ok());
        texts.any(|text| text.contains(&part.key.unwrap().to_string()))
    }
}

fn emulated(launch_data: Digest, report_data: Bytes<64>) -> Evidence {
    Evidence::Emulated {
        debug: false,
        measurement: Bytes(EMULATED_MEASUREMENT),
        launch_data,
        report_data,
    }
}

fn kept(job: Digest, tasks: &str) -> Value {
    json!([{"name": "first", "path": "", "id": job, "source": {"kept": {"tasks": tasks}}}])
}

#[test]
fn an_approval_is_of_one_manifest_and_a_set_is_no_job() {
    let study = Study::new(|_| {});
    let approved = study.approved(&json!({}), None);
    assert_eq!(study.release(&Boot::of(approved, None)).unwrap().data[0].len(), 1);
    let other = study.job(&json!({"result_recipient": recipient()})).unwrap();
    assert_refused(study.start(other, None), "unapproved:");
    assert_refused(study.start(study.set, None), "unknown:");
    for id in [study.set, approved] {
        let as_of_old = study.ask(|nonce| {
            let recipient = recipient();
            let evidence = emulated(id, report_data(nonce, &id, None, None, &recipient));
            Request::Release { manifest: id, recipient, evidence, job: None, run: None }
        });
        assert_refused(as_of_old, "unknown:");
    }
}

#[test]
fn a_manifest_that_lies_is_not_taken() {
    let study = Study::new(|_| {});
    let ([first, _], mut stranger) = (study.chain(), study.origin.clone());
    stranger["recipient"] = recipient().into();
    let input = |id, name| json!([{"name": name, "path": "", "id": id, "source": "secret"}]);
    for (changes, words) in [
        (json!({"origins": []}), "recipient:"),
        (json!({"origins": [stranger]}), "recipient:"),
        (json!({"result_recipient": study.origin["recipient"]}), "recipient:"),
        (json!({"data": kept(first, "1-2"), "origins": []}), "recipient:"),
        (json!({"data": kept(first, "1")}), "not what the job takes it for"),
        (json!({"data": kept(study.set, "1")}), "not what the job takes it for"),
        (json!({"data": input(first, "a")}), "not what the job takes it for"),
        (json!({"data": input(Bytes([0; 32]), "a")}), "unknown:"),
        (json!({"data": input(study.set, "../bin")}), "malformed"),
        (json!({"depositor": study.owner.public()}), "malformed"),
        (json!({"allow_emulated": false}), "malformed"),
        (json!({"format": 2}), "malformed"),
        (json!({"tasks": "0-4000000000"}), "malformed"),
    ] {
        assert_refused(study.job(&changes), words);
    }
    // The owner may have deleted the set's record.
    let record = study.broker.store.record(&study.set).unwrap().unwrap();
    study.broker.store.forget(&study.set).unwrap();
    let deposit =
        Deposit { key: record.key.unwrap(), policy: record.policy, subject: record.subject };
    assert_refused(study.deposit(&study.analyst, &deposit), "malformed");
    study.deposit(&study.analyst, &Deposit { subject: None, ..deposit }).unwrap();
    assert_refused(study.start(first, Some(1)), "unknown:");
}

#[test]
fn each_task_has_its_own_launch_data_and_releases() {
    let study = Study::new(|set| set.releases = 1);
    let [job, _] = study.chain();
    for task in [None, Some(3)] {
        assert_refused(study.start(job, task), "no such task");
    }
    let (one, of_two) = (Boot::of(job, Some(1)), launch_data(&job, Some(2)));
    assert_refused(study.release_with(&one, |_, data| emulated(of_two, data)), "another task");
    // A guest whose reply was lost calls again.
    assert!(study.release(&one).is_ok() && study.release(&one).is_ok());
    assert_refused((0..99).try_for_each(|_| study.release(&one).map(drop)), "its keys 32 times");
    assert_refused(study.start(job, Some(1)), "spent: the data set cohort");
    study.start(job, Some(2)).unwrap();
}

#[test]
fn only_a_certified_guest_signs_a_result() {
    let study = Study::new(|_| {});
    let forger = SigningKey::fresh().unwrap();
    let id = study.approved(&json!({"tasks": "1-2", "result_signer": forger.public()}), None);
    let manifest: Manifest =
        study.broker.store.record(&id).unwrap().unwrap().manifest().unwrap().unwrap();
    let (boot, result) = (Boot::of(id, Some(1)), Fingerprint { bytes: 0, head: id, whole: id });
    let certificate = study.release_with(&boot, emulated).unwrap().1;
    let check = |key, certificate, task| {
        let signed = SignedResult::write(key, certificate, id, result).unwrap();
        SignedResult::check(&signed, &manifest, &id, task).map_err(|why| why.to_string())
    };
    assert_eq!(check(&boot.key, certificate, Some(1)), Ok(result));
    assert_refused(check(&boot.key, certificate, Some(2)), "another task's");
    assert_refused(check(&forger, certificate, Some(1)), "did not sign");
    let run = Run { signer: forger.public(), ..boot.run };
    assert_refused(check(&forger, Certificate { run, ..certificate }, Some(1)), "did not sign");
}

#[test]
fn the_first_commit_stands_and_the_next_step_waits_for_all() {
    let study = Study::new(|_| {});
    let ([first, second], parts) = (study.chain(), [part(), part()]);
    let [one, rerun, two] = [1, 1, 2].map(|task| study.start(first, Some(task)).unwrap());
    assert_refused(study.commit(&Boot::of(first, Some(1)), part()), "signer:");
    assert_refused(
        study.commit(&Boot { run: one.run, ..Boot::of(first, None) }, part()),
        "signer:",
    );
    assert_eq!(study.commit(&one, parts[0]), Ok(parts[0].disk));
    assert_eq!(study.commit(&rerun, part()), Ok(parts[0].disk));
    assert_refused(study.start(first, Some(1)), "Kept");
    assert_refused(
        study.commit(&Boot { run: Run { task: Some(2), ..one.run }, ..one }, part()),
        "signer:",
    );
    assert_refused(
        study.start(second, None),
        "incomplete: the job first has failed or not ended; run its tasks 2",
    );

    study.commit(&two, parts[1]).unwrap();
    let reader = Boot::of(second, None);
    assert!(study.release(&reader).unwrap().data == [parts]);
    assert_refused(study.commit(&reader, part()), "--keep");
}

#[test]
fn revoking_ends_and_erases_all_that_was_kept() {
    for which in 0..3 {
        let study = Study::new(|_| {});
        let ([first, second], own) = (study.chain(), part());
        let [one, two] = [1, 2].map(|task| study.start(first, Some(task)).unwrap());
        study.commit(&one, own).unwrap();
        let runs = study.folder.path().join(format!("runs/{first}"));
        fs::copy(runs.join("1.json"), runs.join(".teesched-left-by-a-kill")).unwrap();
        assert!(study.holds(&own));
        let name = [study.set, first, study.analyst.public()][which].to_string();
        revoke::run(&study.broker.store, &name).unwrap();
        assert!(!study.holds(&own));
        assert_refused(study.commit(&two, part()), "revoked:");
        assert_refused(study.start(first, Some(2)), "revoked:");
        assert_refused(study.start(second, None), "revoked:");
    }
}

#[test]
fn no_name_or_id_of_the_analysts_choosing_shields_them() {
    let study = Study::new(|_| {});
    let (key, job) = (study.analyst.public(), study.approved(&json!({}), None));
    let policy = Policy { manifest: key, ..policy("") };
    study.deposit(&study.analyst, &Deposit { key: String::new(), policy, subject: None }).unwrap();
    revoke::run(&study.broker.store, &key.to_string()).unwrap();
    assert_refused(study.start(job, None), "revoked:");
}

#[test]
fn a_damaged_file_keeps_no_other_key_from_being_erased() {
    let study = Study::new(|_| {});
    let ([first, _], own) = (study.chain(), part());
    study.commit(&study.start(first, Some(2)).unwrap(), own).unwrap();
    fs::write(study.folder.path().join(format!("runs/{first}/1.json")), "").unwrap();
    assert!(revoke::run(&study.broker.store, "cohort").is_err() && !study.holds(&own));
}

#[test]
fn a_slip_in_the_limits_stops_a_study_and_erases_no_data() {
    let study = Study::new(|_| {});
    let (first, own, store) = (study.chain()[0], part(), &study.broker.store);
    study.commit(&study.start(first, Some(1)).unwrap(), own).unwrap();
    let age = |id, seconds, is_due: bool| {
        let mut record = store.record(id).unwrap().unwrap();
        record.deposited = record.deposited.map(|time| time - seconds);
        record.until = record.until.filter(|_| !is_due);
        store.save(&record).unwrap();
    };
    age(&study.set, 120, false);
    age(&first, 120, false);
    fs::write(study.folder.path().join("limits"), "emulated = yes\nexpires = 1").unwrap();
    assert!(erase::all_ended_keys(store).is_empty());
    assert_refused(study.start(first, Some(2)), "expired:");
    assert!(study.holds(&own) && store.record(&study.set).unwrap().unwrap().key.is_some());
    age(&first, 0, true);
    assert!(erase::all_ended_keys(store).is_empty() && !study.holds(&own));
}

#[test]
fn a_real_guest_must_meet_the_owners_demands_whatever_the_analyst_allows() {
    let factory = Factory::new();
    let (own, other) = (vec![hex::encode(MEASUREMENT)], vec!["cd".repeat(48)]);
    for (named, min_tcb, approved, words) in [
        (&Vec::new(), None, Some(&own), ""),
        (&own, None, None, ""),
        (&Vec::new(), None, Some(&other), "owner trusts"),
        (&Vec::new(), None, Some(&Vec::new()), "owner trusts"),
        (&other, None, Some(&own), "owner trusts"),
        (&own, Some(vec![10, 0, 0, 0]), None, "below TCB 10,0,0,0"),
    ] {
        let mut study =
            Study::new(|set| (set.measurements, set.min_tcb) = (named.clone(), min_tcb));
        study.broker.standard.roots = factory.roots();
        study.broker.store.enrol(&hex::encode(CHIP), "").unwrap();
        fs::copy(factory.path("vcek.pem"), study.folder.path().join("certs/vcek.pem")).unwrap();
        let boot = Boot::of(study.approved(&json!({"tasks": "7"}), approved.cloned()), Some(7));
        let outcome = study.release_with(&boot, |launch, data| {
            let report = factory.report("vcek", &[(0x50, &data.0), (0xc0, &launch.0)]);
            Evidence::Hardware { report, certificates: Vec::new() }
        });
        if words.is_empty() { drop(outcome.unwrap()) } else { assert_refused(outcome, words) }
    }
}

#[test]
fn a_payload_holds_only_what_approve_shows() {
    let is_usual = |extra: &str, stand_in: &str| {
        let (folder, mut shell) = (TempDir::new().unwrap(), std::process::Command::new("sh"));
        let steps = format!("mkdir -p input/a; touch script input/a/b; {extra}");
        assert!(shell.args(["-ec", &steps]).current_dir(&folder).status().unwrap().success());
        let job = json!({"name": "", "prefix": [], "arguments": [], "environment": [], "stand_ins": [stand_in]});
        serde_json::from_value::<Job>(job).unwrap().is_all_of(folder.path())
    };
    assert!(is_usual("true", "srun") && !is_usual("true", "bcftools") && !is_usual("true", ""));
    for extra in
        ["mkdir tmp", "touch stdout", "ln -s / input/top", "ln -sf input/a/b script", "rm script"]
    {
        assert!(!is_usual(extra, "srun"), "{extra}");
    }
}
