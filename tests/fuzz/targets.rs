//! One libFuzzer binary; `FUZZ_TARGET` picks the parser. `FUZZ_STATE` holds a teesched.toml.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use teesched_core::model::Model;
use teesched_core::policy::{Request, decide};
use teesched_core::profile::Profile;
use teesched_core::site::Site;
use teesched_ffi::controller::job::{Job, Memory};
use teesched_ffi::controller::{Controller, Verdict, script};
use teesched_ffi::host::{Host, Logger, Services};
use teesched_ffi::node::{self, Facts, Record};
use teesched_ffi::options::{Options, is_tag};

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("FUZZ_TARGET").unwrap());
static STATE: LazyLock<PathBuf> = LazyLock::new(|| std::env::var("FUZZ_STATE").unwrap().into());
static REFERENCE: LazyLock<Site> = LazyLock::new(Site::reference);
static CONTROLLER: LazyLock<Mutex<Controller>> = LazyLock::new(Mutex::default);

/// Every credential is its own payload, so that the fuzzer gets past the signature.
struct Unsigned;

impl Services for Unsigned {
    fn logger(&self) -> Logger {
        Box::new(|_| {})
    }

    fn sign(&self, _: Option<&str>, payload: &str) -> Result<String, String> {
        Ok(payload.into())
    }

    fn verify(&self, _: Option<&str>, credential: &str) -> Result<(String, u32), String> {
        Ok((credential.into(), host().slurm_uid))
    }
}

fn host() -> Host<'static> {
    static OWNER: LazyLock<u32> =
        LazyLock::new(|| std::os::unix::fs::MetadataExt::uid(&STATE.metadata().unwrap()));
    Host {
        config: STATE.join("teesched.toml"),
        state_dir: STATE.clone(),
        cluster: "sandbox".into(),
        auth_info: String::new(),
        gres_prefix: "gres:".into(),
        slurm_uid: *OWNER,
        prolog_at_alloc: true,
        services: &Unsigned,
    }
}

fn check_decision(site: &Site, model: &Model, profile: Option<&Profile>) {
    let request = Request {
        levels: vec!["confidential".into()],
        mem_mib: Some(4096),
        cpus: Some(4),
        time_s: Some(600.0),
        profile,
        ..Request::default()
    };
    let outcome = decide(site, model, &request).unwrap();
    for offer in outcome.candidates.iter().filter_map(|candidate| candidate.offer.as_ref()) {
        let p = &offer.prediction;
        assert!(0.0 < p.low && p.low <= p.slowdown && p.slowdown <= p.high && p.high.is_finite());
    }
    assert!(!outcome.message().is_empty());
}

/// Lines: partition, constraint, GRES, five numbers, then the SPANK environment.
fn submit(text: &str) {
    let mut lines = text.lines();
    let mut word = || lines.next().filter(|line| !line.is_empty());
    let (partition, features, tres_per_node) = (word(), word(), word());
    let [memory, time, least, tasks, cpus] =
        [(); 5].map(|()| word().and_then(|n| n.parse::<u64>().ok()));
    let narrow = |n: Option<u64>| n.and_then(|n| u32::try_from(n).ok());
    let job = Job {
        partition,
        features,
        tres_per_node,
        memory: memory.map(if cpus.is_some() { Memory::PerCpu } else { Memory::PerNode }),
        time_limit: narrow(time),
        time_min: narrow(least),
        tasks: narrow(tasks).unwrap_or(0),
        cpus_per_task: narrow(cpus).unwrap_or(0),
        options: Options::read(lines),
        ..Job::default()
    };
    let verdict = CONTROLLER.lock().unwrap().submit(&host(), &job);
    assert!(
        !matches!(verdict, Verdict::Leave(_))
            || !job.options.levels.iter().any(|level| is_tag(level))
    );
}

fn prolog(text: &str) {
    drop(Record::from_json(text));
    if let Some(facts) = Facts::from_prolog(&text.lines().collect::<Vec<_>>()) {
        let left_alone = matches!(node::judge(&host(), &facts), node::Verdict::Leave { .. });
        assert!(!left_alone || facts.options.decision.is_none());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    match TARGET.as_str() {
        "site" => drop(
            Site::from_toml(&text, Path::new("x"))
                .map(|site| check_decision(&site, Model::shipped(), None)),
        ),
        "model" => {
            drop(Model::from_json(&text).map(|model| check_decision(&REFERENCE, &model, None)));
        }
        "profile" => drop(
            Profile::from_json(&text)
                .map(|p| check_decision(&REFERENCE, Model::shipped(), Some(&p))),
        ),
        "script" => drop(script::scan(&text)),
        "submit" => submit(&text),
        "prolog" => prolog(&text),
        other => panic!("unknown FUZZ_TARGET {other}"),
    }
});
