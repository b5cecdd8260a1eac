//! A launch outside Slurm that leaves a receipt, so that `teesched doctor --try` can verify it.

use std::fs::File;
use std::io::Read;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use teesched_common::decision::{self, Decision, Tier};
use teesched_common::order::Order;

use crate::job::Job;

/// The order for job 0 of a cluster called `trial`. Nothing was predicted, chosen or signed.
pub fn order(job: &Job) -> Result<Order> {
    let mut nonce = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut nonce)?;
    let platform = &job.platform;
    let decision = Decision {
        format: decision::FORMAT,
        id: hex::encode(nonce),
        issued_at: UNIX_EPOCH.elapsed()?.as_secs(),
        cluster: "trial".into(),
        uid: nix::unistd::getuid().as_raw(),
        level: "none".into(),
        platform: platform.name.clone(),
        tee: platform.tee,
        emulated: platform.emulated,
        partition: platform.partition().into(),
        mem_mib: Some(job.mem_mib),
        model: "none".into(),
        tier: Tier::Request,
        slowdown: 1.0,
        low: 1.0,
        high: 1.0,
        enclave: job.enclave.clone(),
        why: vec!["a trial, which no controller decided".into()],
        ..Decision::default()
    };
    Ok(Order {
        decision,
        platform: platform.clone(),
        job_id: 0,
        tasks: 1,
        cpus: job.cpus,
        mem_mib: job.mem_mib,
        devices: job.devices.clone(),
        slurm_conf: teesched_common::slurm::conf_path(),
        ..Order::default()
    })
}
