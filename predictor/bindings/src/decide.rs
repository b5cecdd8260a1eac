//! The controller's own decision, with the explanation that `teesched predict` adds.

use std::fmt::Display;
use std::path::PathBuf;

use nix::unistd::{getgid, getuid};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use teesched_common::load::{self, Load};
use teesched_common::profile::Profile;
use teesched_common::sealed::Header;
use teesched_common::site::{Owner, Site, split_levels};
use teesched_common::step;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{self, Candidate, Cluster, Placement, Request};

use crate::convert::{from_python, raise, to_python};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    level: String,
    mem_mib: Option<u64>,
    cpus: Option<u32>,
    time_s: Option<f64>,
    max_slowdown: Option<f64>,
    platform: Option<String>,
    account: Option<String>,
    partition: Option<String>,
    ports: Option<String>,
    bundle: Option<PathBuf>,
    signal: Option<i32>,
}

/// Decides for a job that the calling user would submit.
#[pyfunction]
pub fn decide<'py>(
    question: &Bound<'py, PyAny>,
    profile: Option<PathBuf>,
    config: Option<PathBuf>,
) -> PyResult<Bound<'py, PyAny>> {
    let asked: Question = from_python(question)?;
    let profile = profile.as_deref().map(Profile::load).transpose().map_err(raise)?;
    let bundle = asked.bundle.as_deref().map(Header::of_bundle).transpose().map_err(raise)?;
    let site = Site::discover(config.as_deref()).map_err(raise)?;
    let model = Model::for_site(&site).map_err(raise)?;
    let profile = profile.map(|profile| model.as_if_native(&site, profile));
    let mut owner = site.owner(getuid().as_raw(), getgid().as_raw(), asked.account.as_deref());
    let partitions: Vec<&str> = asked.partition.iter().flat_map(|list| list.split(',')).collect();
    let levels: Vec<String> = split_levels(&asked.level).map(String::from).collect();
    let (now, snapshot) = (load::now(), Load::read(&site.load_path()).ok());
    let load = snapshot.as_ref().filter(|load| load.is_fresh(now));
    let (uid, groups) = (getuid().as_raw(), load.map(Load::named_groups).unwrap_or_default());
    if let Some(load) = load {
        load.complete(&mut owner, uid);
    }
    let request = Request {
        placement: Placement {
            uid,
            is_admin: uid == 0,
            member: Owner::look_up(uid, getgid().as_raw(), &groups),
            ..Placement::default()
        },
        cluster: Cluster {
            default_partition: snapshot.as_ref().and_then(|s| s.default_partition.as_deref()),
            load,
            now,
            ..Cluster::default()
        },
        levels: site.levels_of(&owner, &partitions, &levels).map_err(raise)?,
        owner,
        mem_mib: asked.mem_mib,
        cpus: asked.cpus,
        time_s: asked.time_s,
        profile: profile.as_ref(),
        bundle: bundle.as_ref(),
        max_slowdown: asked.max_slowdown,
        platform: asked.platform.as_deref(),
        partitions,
        signal: asked.signal,
        ports: asked.ports.as_deref().map_or(Ok(Vec::new()), step::ports).map_err(raise)?,
        ..Request::default()
    };
    let choice = policy::decide(&site, &model, &request).map_err(raise)?;
    let platforms: Vec<Value> = choice
        .candidates
        .iter()
        .filter(|candidate| request.platform.is_none_or(|name| name == candidate.platform.name))
        .map(|candidate| describe(&model, &request, candidate))
        .collect();
    let chosen = choice.chosen();
    let decision = json!({
        "platform": chosen.map(|(platform, _)| &platform.name),
        "level": choice.requirement.level,
        "time_min": chosen.and_then(|(_, offer)| offer.limits.time_limit_min),
        "mem_mib": chosen.and_then(|(_, offer)| offer.limits.mem_mib),
        "message": choice.message(),
        "why": choice.why_chosen(),
    });
    to_python(question.py(), &(platforms, decision, model.version()))
}

fn describe(model: &Model, request: &Request, candidate: &Candidate) -> Value {
    let platform = candidate.platform;
    let offer = candidate.offer.as_ref();
    let prediction = offer.map(|offer| &offer.prediction);
    let explanation = model.explain(platform, &request.workload_on(platform));
    json!({
        "name": platform.name,
        "tee": platform.tee,
        "emulated": platform.emulated,
        "slowdown": prediction.map(|p| p.slowdown),
        "low": prediction.map(|p| p.low),
        "high": prediction.map(|p| p.high),
        "startup_s": prediction.map(|p| p.startup_s),
        "total_s": offer.and_then(|offer| offer.predicted_s),
        "tier": prediction.map(|p| p.tier),
        "eligible": candidate.reasons.is_empty(),
        "reasons": candidate.reasons.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "causes": explanation.as_ref().map_or(&[][..], |e| &e.causes),
        "advice": notes(explanation.as_ref().map_or(&[], |e| &e.advice)),
        "warnings": notes(prediction.map_or(&[], |p| &p.warnings)),
        "enclave": explanation.as_ref().and_then(|e| e.enclave.as_ref()),
        "wait_s": offer.and_then(|offer| offer.wait_s),
        "enclave_evidence": candidate.evidence.as_ref().map(note),
    })
}

/// A note's kind and its wording.
fn note<T: serde::Serialize + Display>(note: &T) -> Value {
    json!([json!(note)["kind"], note.to_string()])
}

fn notes<T: serde::Serialize + Display>(notes: &[T]) -> Vec<Value> {
    notes.iter().map(note).collect()
}
