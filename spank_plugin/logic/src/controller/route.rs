//! What a routed job's description becomes.

use std::ops::RangeInclusive;

use teesched_common::decision::Decision;
use teesched_common::refusal::Code;
use teesched_common::site::Platform;
use teesched_common::slurm::gres;
use teesched_common::{comment, step};
use teesched_predictor::policy::{Candidate, Choice, Limits, Reason};

use super::refusal::Refusal;
use super::submission::{Memory, Submission};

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
    /// 0 is the whole node.
    pub memory: Memory,
    pub nodes: RangeInclusive<u32>,
    /// The least CPUs of a node, and the tasks of all. `None` leaves them as they are.
    pub cpus: Option<u32>,
    pub tasks: Option<u32>,
    pub time_limit_min: Option<u32>,
    pub least_time_min: Option<u32>,
}

pub fn memory(limits: &Limits) -> Memory {
    limits.mem_per_cpu_mib.map_or(Memory::PerNode(limits.mem_mib.unwrap_or(0)), Memory::PerCpu)
}

/// The tasks that a job meant on each node, if it gave no number and they would be counted from its
/// CPUs, to which some are added. The controller can set the number for a batch job alone.
pub fn tasks(job: &Submission, limits: &Limits) -> Result<Option<u32>, Refusal> {
    if limits.added_cpus == 0 || job.tasks() > 0 || job.exclusive {
        return Ok(None);
    }
    let each = job.layout.task_cpus();
    let meant = (limits.footprint.spread.least_cpus / each).max(1);
    // Without --cpus-per-task, srun starts one task on each node.
    let would_add = job.salloc || (job.layout.cpus_per_task > 0 && limits.cpus / each > meant);
    if job.script.is_none() && would_add {
        return Err(Refusal::new(Code::Cpus, step::TOO_MANY_TASKS));
    }
    Ok(Some(meant))
}

/// The job's GRES with the platform's added, and what its steps inherit if any were.
pub fn gres(
    job: &Submission,
    platform: &Platform,
    limits: &Limits,
    prefix: &str,
) -> (Option<String>, Option<String>) {
    let added: Vec<(&str, u64)> = limits.gres(platform).collect();
    if added.is_empty() {
        return (job.tres_per_node.map(String::from), None);
    }
    let is_own = |item: &&str| {
        gres::name(item) != "none" && added.iter().all(|(name, _)| *name != gres::name(item))
    };
    let own: Vec<&str> =
        job.tres_per_node.iter().flat_map(|list| list.split(',')).filter(is_own).collect();
    let ours = added.iter().map(|(name, count)| format!("{prefix}{name}:{count}"));
    let all: Vec<String> = own.iter().map(ToString::to_string).chain(ours).collect();
    let inherited: Vec<&str> = own.into_iter().map(gres::without_prefix).collect();
    (
        Some(all.join(",")),
        Some(if inherited.is_empty() { "none".into() } else { inherited.join(",") }),
    )
}

pub fn admin_comment(decision: &Decision, outside: Option<bool>, choice: &Choice) -> String {
    let others = choice.candidates.iter().filter(|other| other.platform.name != decision.platform);
    let first_reason = |other: &Candidate| other.reasons.first().map_or(Code::Cost, Reason::code);
    comment::write(
        decision,
        outside,
        others.map(|other| (other.platform.name.as_str(), first_reason(other))),
    )
}
