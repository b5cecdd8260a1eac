//! What a job's AdminComment holds: the summary of a decision, and a node's refusals. Every user can
//! read it, so it holds no path and nothing that the user typed.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::decision::Decision;
use crate::refusal::Code;

/// How our part of AdminComment starts. Queued jobs hold it: it cannot change.
pub const MARK: &str = "teesched:1 ";

/// The keys of a decision that AdminComment keeps.
#[derive(Debug, Serialize)]
pub struct Summary<'a> {
    #[serde(flatten)]
    pub words: BTreeMap<&'a str, &'a str>,
    #[serde(flatten)]
    pub figures: BTreeMap<&'a str, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    pub emulated: bool,
    pub why: Vec<String>,
}

/// `others` are the platforms that were not chosen, each with its first reason. `outside` tells, of
/// a job with no batch script, whether it has a command that is no step and so is not protected.
pub fn write<'a>(
    decision: &Decision,
    outside: Option<bool>,
    others: impl Iterator<Item = (&'a str, Code)>,
) -> String {
    let Decision { id, level, platform, slowdown, low, high, startup_s, tier, model, .. } =
        decision;
    let emulated = if decision.emulated { " emulated=yes" } else { "" };
    let outside = outside.map_or("", |yes| if yes { " outside=yes" } else { " outside=no" });
    // With it, a node cannot put a bundle of its own in the job's receipt.
    let script = decision.script_sha256.as_ref().filter(|_| decision.is_sealed());
    let script = script.map(|digest| format!(" sealed_script={digest}")).unwrap_or_default();
    let wait = decision.wait_s.map(|wait| format!(" wait_s={wait:.0}")).unwrap_or_default();
    let nodes = decision.nodes.map(|nodes| format!(" nodes={nodes}")).unwrap_or_default();
    let others = others.map(|(name, code)| format!("{name}:{code}")).collect::<Vec<_>>().join(",");
    format!(
        "{MARK}id={id} level={level} platform={platform}{emulated}{outside}{script}{nodes} \
         slowdown={slowdown:.2} low={low:.2} high={high:.2} startup_s={startup_s:.0}{wait} \
         tier={tier} model={model} others={others}"
    )
}

/// Says that nothing of one run started. The comment outlasts a requeue, after which the job may be
/// changed and run, so this names the run as accounting does: by its time of submission.
pub fn refusal(job_id: u32, submitted: i64) -> String {
    format!("teesched:refused job={job_id} submitted={submitted}")
}

pub fn has_refusal(comment: &str, job_id: u32, submitted: i64) -> bool {
    let refusal = refusal(job_id, submitted);
    comment.split([';', '|']).any(|part| part.trim() == refusal)
}

/// `None` if the comment has no part of ours. Other plugins may write before and after it.
pub fn read(comment: &str) -> Option<Summary<'_>> {
    let ours = comment.split_once(MARK)?.1.split([';', '|']).next()?;
    let mut words: BTreeMap<_, _> =
        ours.split_whitespace().map_while(|word| word.split_once('=')).collect();
    let figures = ["slowdown", "low", "high", "startup_s"]
        .map(|key| Some((key, words.remove(key)?.parse().ok()?)));
    let wait = words.remove("wait_s").map(|wait| Some(("wait_s", wait.parse().ok()?)));
    let line = |(name, code): (&str, &str)| {
        let text = code.parse().ok().and_then(Code::about_a_platform);
        format!("{name}: {}", text.unwrap_or(code))
    };
    let others = words.remove("others").unwrap_or_default().split(',');
    Some(Summary {
        figures: figures.into_iter().chain(wait).collect::<Option<_>>()?,
        nodes: words.remove("nodes").and_then(|nodes| nodes.parse().ok()),
        emulated: words.remove("emulated").is_some(),
        why: others.filter_map(|item| item.split_once(':')).map(line).collect(),
        words,
    })
}
