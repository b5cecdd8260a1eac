//! What a routed job's description becomes.

use teesched_core::decision::{Decision, SCRIPT_GUARD};
use teesched_core::policy::{Offer, Outcome, Reason};
use teesched_core::site::Platform;

use super::job::{Job, Memory, gres_name, without_prefix};

/// How our part of AdminComment starts. Queued jobs hold it: it cannot change.
pub const COMMENT_MARK: &str = "teesched:1 ";

#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub message: String,
    pub partition: String,
    pub features: Option<String>,
    pub tres_per_node: Option<String>,
    pub admin_comment: String,
    pub credential: String,
    pub script: Option<Vec<u8>>,
    /// Per CPU if the job's was; 0 is the whole node.
    pub memory: u64,
    pub time_limit: Option<u32>,
    pub time_min: Option<u32>,
}

/// A script without the guard, which it has if it was saved by `scontrol write batch_script`.
pub fn unguarded(script: &[u8]) -> &[u8] {
    script.strip_prefix(SCRIPT_GUARD.as_bytes()).unwrap_or(script)
}

pub fn memory(job: &Job, offer: &Offer) -> u64 {
    let total = offer.limits.mem_mib.unwrap_or(0);
    let value = if let Some(Memory::PerCpu(_)) = job.memory {
        total.div_ceil(job.cpus().into())
    } else {
        total
    };
    // Slurm keeps its per-CPU flag in the top bit.
    value.min(u64::MAX >> 2)
}

/// The job's GRES with the platform's added, and what its steps inherit if any were.
pub fn gres(
    job: &Job,
    platform: &Platform,
    offer: &Offer,
    launchers: u32,
    prefix: &str,
) -> (Option<String>, Option<String>) {
    let epc_mib = offer.limits.enclave.as_ref().map(|enclave| {
        enclave.epc_mib.saturating_mul(launchers.into()).min(platform.epc_mib().unwrap_or(u64::MAX))
    });
    let added: Vec<(&str, u64)> = [
        platform.key_slot_gres.as_deref().zip(Some(launchers.into())),
        platform.epc_gres.as_deref().zip(epc_mib),
    ]
    .into_iter()
    .flatten()
    .collect();
    if added.is_empty() {
        return (job.tres_per_node.map(String::from), None);
    }
    let is_own = |item: &&str| {
        gres_name(item) != "none" && added.iter().all(|(name, _)| *name != gres_name(item))
    };
    let own: Vec<&str> =
        job.tres_per_node.iter().flat_map(|list| list.split(',')).filter(is_own).collect();
    let ours = added.iter().map(|(name, count)| format!("{prefix}{name}:{count}"));
    let all: Vec<String> = own.iter().map(ToString::to_string).chain(ours).collect();
    let inherited: Vec<&str> = own.into_iter().map(without_prefix).collect();
    (
        Some(all.join(",")),
        Some(if inherited.is_empty() { "none".into() } else { inherited.join(",") }),
    )
}

/// Every user can read this, so it holds no path and nothing that the user typed.
pub fn admin_comment(decision: &Decision, outcome: &Outcome) -> String {
    let others: Vec<String> = outcome
        .candidates
        .iter()
        .filter(|candidate| candidate.platform.name != decision.platform)
        .map(|candidate| {
            format!(
                "{}:{}",
                candidate.platform.name,
                candidate.reasons.first().map_or("cost", Reason::code)
            )
        })
        .collect();
    let tier = serde_json::to_value(decision.tier).unwrap_or_default();
    format!(
        "{COMMENT_MARK}id={} level={} platform={}{} slowdown={:.2} low={:.2} high={:.2} startup_s={:.0} tier={} model={} others={}",
        decision.id,
        decision.level,
        decision.platform,
        if decision.emulated { " emulated=yes" } else { "" },
        decision.slowdown,
        decision.low,
        decision.high,
        decision.startup_s,
        tier.as_str().unwrap_or_default(),
        decision.model,
        others.join(","),
    )
}
