//! One libFuzzer binary; `FUZZ_TARGET` picks the parser. `FUZZ_STATE` holds a teesched.toml.
#![no_main]

mod sealed;
mod study;

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use teesched_common::asked::script;
use teesched_common::profile::Profile;
use teesched_common::site::{Site, is_tag};
use teesched_common::slurm::layout::Layout;
use teesched_plugin::controller::submission::{Memory, Submission};
use teesched_plugin::controller::{Answer, Controller};
use teesched_plugin::daemon::{Daemon, Logger, Services, Settings, Sign};
use teesched_plugin::node::{self, Facts, VerdictFile};
use teesched_plugin::options::Options;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{Request, decide};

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

    fn signer(&self) -> Sign {
        Box::new(|_, payload| Ok(payload.into()))
    }

    fn hosts(&self, list: &str) -> String {
        list.into()
    }

    fn verify(&self, _: Option<&str>, credential: &str) -> Result<(String, u32), String> {
        Ok((credential.into(), daemon().slurm_uid))
    }
}

fn daemon() -> Daemon<'static> {
    static OWNER: LazyLock<u32> =
        LazyLock::new(|| std::os::unix::fs::MetadataExt::uid(&STATE.metadata().unwrap()));
    Daemon {
        config: STATE.join("teesched.toml"),
        state_dir: STATE.clone(),
        cluster: "sandbox".into(),
        auth_info: String::new(),
        gres_prefix: "gres:".into(),
        slurm_uid: *OWNER,
        settings: Settings {
            default_mem_per_cpu: 0,
            default_mem_per_node: 0,
            max_mem_per_cpu: 0,
            max_array_size: 1001,
            prolog_at_alloc: true,
            prolog_in_job: false,
            burst_buffers: false,
            interactive_step: false,
        },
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
    let choice = decide(site, model, &request).unwrap();
    for offer in choice.candidates.iter().filter_map(|candidate| candidate.offer.as_ref()) {
        let p = &offer.prediction;
        assert!(0.0 < p.low && p.low <= p.slowdown && p.slowdown <= p.high && p.high.is_finite());
    }
    assert!(!choice.message().is_empty());
}

/// Lines: partition, constraint, GRES, five numbers, the layout, then the SPANK environment.
fn submit(text: &str) {
    let mut lines = text.lines();
    let mut word = || lines.next().filter(|line| !line.is_empty());
    let (partition, features, tres_per_node) = (word(), word(), word());
    let [memory, time, least, tasks, cpus] =
        [(); 5].map(|()| word().and_then(|n| n.parse::<u64>().ok()));
    let narrow = |n: Option<u64>| n.and_then(|n| u32::try_from(n).ok());
    // The ends of `--nodes`, `--ntasks-per-node`, `--mincpus`, and three flags as bits.
    let mut counts = word().unwrap_or_default().split(' ').map(|n| n.parse().unwrap_or(0));
    let [min_nodes, max_nodes, tasks_per_node, node_cpus, flags] =
        [(); 5].map(|()| counts.next().unwrap_or(0));
    let job = Submission {
        partition,
        features,
        tres_per_node,
        memory: memory.map(if cpus.is_some() { Memory::PerCpu } else { Memory::PerNode }),
        time_limit_min: narrow(time),
        least_time_min: narrow(least),
        layout: Layout {
            min_nodes,
            max_nodes,
            named_nodes: 0,
            tasks: narrow(tasks).unwrap_or(0),
            tasks_per_node,
            cpus_per_task: narrow(cpus).unwrap_or(0),
            node_cpus,
            overcommit: flags & 1 != 0,
            no_kill: flags & 2 != 0,
            spreads: flags & 4 != 0,
        },
        options: Options::read(lines),
        ..Submission::default()
    };
    let answer = CONTROLLER.lock().unwrap().submit(&daemon(), &job);
    assert!(
        !matches!(answer, Answer::Leave(_))
            || !job.options.levels.iter().any(|level| is_tag(level))
    );
}

fn prolog(text: &str) {
    drop(VerdictFile::from_json(text));
    if let Some(facts) = Facts::from_prolog(&text.lines().collect::<Vec<_>>()) {
        let verdict = node::judge(&daemon(), &node::read_site(&daemon()), &facts);
        let left_alone = matches!(verdict, node::Verdict::Leave { .. });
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
        "messages" => sealed::messages(bytes),
        "handshake" => sealed::handshake(bytes),
        "payload" => sealed::payload(bytes),
        "request" => sealed::request(bytes),
        "evidence" => sealed::evidence(bytes),
        "study" => study::texts(bytes),
        "deposit" => study::deposit(bytes),
        other => panic!("unknown FUZZ_TARGET {other}"),
    }
});
