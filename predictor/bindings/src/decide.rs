//! The controller's own decision, with the explanation that `teesched predict` adds.

use std::fmt::Display;
use std::path::PathBuf;

use nix::unistd::{getgid, getuid};
use pyo3::prelude::*;
use serde_json::{Value, json};
use teesched_common::load::{self, Load};
use teesched_common::profile::Profile;
use teesched_common::site::{Owner, Site};
use teesched_common::workload::Workload;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{self, Candidate, Cluster, Placement, Request};

use crate::convert::{from_python, raise, to_python};
use crate::question::Job;

/// Decides for a job that the calling user would submit.
#[pyfunction]
pub fn decide<'py>(
    question: &Bound<'py, PyAny>,
    profile: Option<PathBuf>,
    config: Option<PathBuf>,
) -> PyResult<Bound<'py, PyAny>> {
    let job = Job::read(from_python(question)?).map_err(raise)?;
    let profile = profile.or_else(|| job.profile());
    let profile = profile.as_deref().map(Profile::load).transpose().map_err(raise)?;
    let site = Site::discover(config.as_deref()).map_err(raise)?;
    let model = Model::for_site(&site).map_err(raise)?;
    let profile = profile.map(|profile| model.as_if_native(&site, profile));
    let mut owner = site.owner(getuid().as_raw(), getgid().as_raw(), job.account());
    let asked = job.request().map_err(raise)?;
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
            ..asked.placement
        },
        cluster: Cluster {
            default_partition: snapshot.as_ref().and_then(|s| s.default_partition.as_deref()),
            load,
            now,
            ..Cluster::default()
        },
        levels: site.levels_of(&owner, &asked.partitions, &asked.levels).map_err(raise)?,
        owner,
        profile: profile.as_ref(),
        ..asked
    };
    let choice = policy::decide(&site, &model, &request).map_err(raise)?;
    let refusal = job.check(&site, &request.levels, now).err().map(|why| format!("refused: {why}"));
    let platforms: Vec<Value> = choice
        .candidates
        .iter()
        .filter(|candidate| request.platform.is_none_or(|name| name == candidate.platform.name))
        .map(|candidate| describe(&model, &request, candidate, refusal.as_deref()))
        .collect();
    let chosen = choice.chosen().filter(|_| refusal.is_none());
    let decision = json!({
        "platform": chosen.map(|(platform, _)| &platform.name),
        "level": choice.requirement.level,
        "time_min": chosen.and_then(|(_, offer)| offer.limits.time_limit_min),
        "mem_mib": chosen.and_then(|(_, offer)| offer.limits.mem_mib),
        "nodes": chosen.map(|(_, offer)| offer.limits.footprint.spread.most_nodes),
        "message": refusal.unwrap_or_else(|| choice.message()),
        "why": chosen.and(choice.why_chosen()),
    });
    to_python(question.py(), &(platforms, decision, model.version()))
}

fn describe(
    model: &Model,
    request: &Request,
    candidate: &Candidate,
    refusal: Option<&str>,
) -> Value {
    let own = candidate.reasons.iter().map(ToString::to_string);
    let reasons: Vec<String> = own.chain(refusal.map(String::from)).collect();
    let platform = candidate.platform;
    let offer = candidate.offer.as_ref();
    let prediction = offer.map(|offer| &offer.prediction);
    let explanation = offer.and_then(|offer| {
        let request = request.on(&offer.limits.footprint);
        let profile = request.counted_profile();
        let workload = Workload { profile: profile.as_deref(), ..request.workload_on(platform) };
        model.explain(platform, &workload)
    });
    let mut warnings = prediction.map_or(Vec::new(), |p| p.warnings.clone());
    warnings.extend(explanation.as_ref().and_then(|e| e.why_wider));
    json!({
        "name": platform.name,
        "tee": platform.tee,
        "emulated": platform.emulated,
        "slowdown": prediction.map(|p| p.slowdown),
        "low": prediction.map(|p| p.low),
        "high": prediction.map(|p| p.high),
        "at_sample_size": prediction.and_then(|p| p.at_sample_size),
        "startup_s": prediction.map(|p| p.startup_s),
        "total_s": offer.and_then(|offer| offer.predicted_s),
        "tier": prediction.map(|p| p.tier),
        "eligible": reasons.is_empty(),
        "reasons": reasons,
        "causes": explanation.as_ref().map_or(&[][..], |e| &e.causes),
        "advice": notes(explanation.as_ref().map_or(&[], |e| &e.advice)),
        "warnings": notes(&warnings),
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
