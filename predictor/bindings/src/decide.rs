//! The controller's own decision, with the explanation that `teesched predict` adds.

use std::fmt::Display;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use teesched_core::policy::{self, Candidate, Request};
use teesched_core::profile::Profile;
use teesched_core::site::Site;

use crate::model::Model;
use crate::raise;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    level: String,
    mem_mib: Option<u64>,
    cpus: Option<u32>,
    time_s: Option<f64>,
    unlimited: bool,
    profile: Option<String>,
    max_slowdown: Option<f64>,
    platform: Option<String>,
}

#[pyfunction]
#[pyo3(signature = (model, question, config=None))]
#[allow(clippy::needless_pass_by_value)]
pub fn decide(model: &Model, question: &str, config: Option<PathBuf>) -> PyResult<String> {
    let site = Site::discover(config.as_deref()).map_err(raise)?;
    let question: Question = serde_json::from_str(question).map_err(raise)?;
    let profile = question.profile.as_deref().map(Profile::from_json).transpose().map_err(raise)?;
    let request = Request {
        levels: vec![question.level],
        mem_mib: question.mem_mib,
        cpus: question.cpus,
        time_s: if question.unlimited { Some(f64::INFINITY) } else { question.time_s },
        profile: profile.as_ref(),
        max_slowdown: question.max_slowdown,
        platform: question.platform.as_deref(),
        ..Request::default()
    };
    let outcome = policy::decide(&site, &model.0, &request).map_err(raise)?;
    let platforms: Vec<Value> = outcome
        .candidates
        .iter()
        .filter(|candidate| request.platform.is_none_or(|name| name == candidate.platform.name))
        .map(|candidate| describe(model, &request, candidate))
        .collect();
    let chosen = outcome.chosen();
    let answer = json!({
        "platforms": platforms,
        "decision": {
            "platform": chosen.map(|(platform, _)| &platform.name),
            "level": outcome.requirement.level,
            "time_min": chosen.and_then(|(_, offer)| offer.limits.time_min),
            "mem_mib": chosen.and_then(|(_, offer)| offer.limits.mem_mib),
            "message": outcome.message(),
        },
        "model": model.0.version(),
    });
    Ok(answer.to_string())
}

fn describe(model: &Model, request: &Request, candidate: &Candidate) -> Value {
    let platform = candidate.platform;
    let offer = candidate.offer.as_ref();
    let prediction = offer.map(|offer| &offer.prediction);
    let explanation = model.0.explain(platform, &request.workload_on(platform));
    json!({
        "name": platform.name,
        "tee": platform.tee,
        "emulated": platform.emulated,
        "slowdown": prediction.map(|p| p.slowdown),
        "low": prediction.map(|p| p.low),
        "high": prediction.map(|p| p.high),
        "startup_s": prediction.map(|p| p.startup_s),
        "total_s": offer.filter(|_| request.native_s().is_some()).map(|offer| offer.cost_s),
        "tier": prediction.map(|p| p.tier),
        "eligible": candidate.reasons.is_empty(),
        "reasons": candidate.reasons.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "causes": explanation.as_ref().map_or(&[][..], |e| &e.causes),
        "advice": notes(explanation.as_ref().map_or(&[], |e| &e.advice)),
        "warnings": notes(prediction.map_or(&[], |p| &p.warnings)),
        "enclave": explanation.as_ref().and_then(|e| e.enclave.as_ref()),
    })
}

/// Each note's own fields, with its wording as `text`.
fn notes<T: Serialize + Display>(notes: &[T]) -> Vec<Value> {
    let worded = |note: &T| {
        let mut value = json!(note);
        value["text"] = note.to_string().into();
        value
    };
    notes.iter().map(worded).collect()
}
