//! What a guest gets in place of Slurm.

use std::sync::Arc;

use anyhow::Result;
use teesched_common::order::Order;
use teesched_common::site::Launcher;
use teesched_protocol::{PROTECTION_FILE, Replacement, SLURM_LIBRARY};

use super::commands::{self, Commands};
use super::pmi;
use super::proxy::{self, Proxy};
use super::relay::Relay;
use crate::job::{Job, Scheduler};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/inner.so"));

/// `meets` names the levels that the platform meets. `teesched launch` has no order.
pub fn scheduler(job: &Job, meets: &[String], order: Option<&Order>) -> Result<Scheduler> {
    if job.platform.launcher() != Launcher::Qemu {
        return Ok(Scheduler::default());
    }
    let content = serde_json::to_vec(&(&job.platform, meets, &job.ports))?;
    let commands = order.map(|order| Commands::of(job, order));
    let programs =
        commands.as_ref().map_or_else(|| commands::all(job, None), |own| own.programs.clone());
    let mut scheduler = Scheduler {
        commands: programs.into_iter().map(Into::into).collect(),
        files: vec![
            Replacement { path: PROTECTION_FILE.into(), content },
            Replacement { path: SLURM_LIBRARY.into(), content: LIBRARY.into() },
        ],
        node_name: job.variable("SLURMD_NODENAME").unwrap_or_default().into(),
        step_signals: None,
        pmi: if order.is_some_and(|order| order.step_id.is_some()) { pmi::find()? } else { None },
        answer: Some(Arc::new(|guest| proxy::refuse_outside_slurm(&guest))),
    };
    if let Some((order, commands)) = order.zip(commands) {
        let (level, cluster) = (order.decision.level.clone(), order.decision.cluster.clone());
        let proxy = Proxy { commands: commands.clone(), level, cluster };
        scheduler.answer = Some(Arc::new(move |guest| proxy.answer(&guest)));
        if job.is_whole() {
            let job_id = order.job_id;
            scheduler.step_signals =
                Some(Box::new(move || Some(Box::new(Relay::start(&commands, job_id)?))));
        }
    }
    Ok(scheduler)
}
