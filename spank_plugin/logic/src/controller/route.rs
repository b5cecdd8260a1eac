//! What a routed job's description becomes.

use teesched_common::comment;
use teesched_common::decision::{Decision, SCRIPT_GUARD};
use teesched_common::refusal::Code;
use teesched_common::site::Platform;
use teesched_predictor::policy::{Candidate, Choice, Offer, Reason};

use super::submission::{Memory, Submission, gres_name, without_prefix};

#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub message: String,
    pub partition: String,
    pub features: Option<String>,
    pub tres_per_node: Option<String>,
    pub admin_comment: String,
    pub credential: String,
    pub script: Option<Vec<u8>>,
    /// `None` leaves it as it is.
    pub environment: Option<Vec<Vec<u8>>>,
    /// Per CPU if the job's was; 0 is the whole node.
    pub memory: u64,
    pub time_limit_min: Option<u32>,
    pub least_time_min: Option<u32>,
}

/// A script without the guard, which it has if it was saved by `scontrol write batch_script`.
pub fn unguarded(script: &[u8]) -> &[u8] {
    script.strip_prefix(SCRIPT_GUARD.as_bytes()).unwrap_or(script)
}

pub fn memory(job: &Submission, offer: &Offer) -> u64 {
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
    job: &Submission,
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

pub fn admin_comment(decision: &Decision, choice: &Choice) -> String {
    let others = choice.candidates.iter().filter(|other| other.platform.name != decision.platform);
    let first_reason = |other: &Candidate| other.reasons.first().map_or(Code::Cost, Reason::code);
    comment::write(
        decision,
        others.map(|other| (other.platform.name.as_str(), first_reason(other))),
    )
}
