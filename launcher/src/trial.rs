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
        needs: Vec::new(),
        platform: platform.name.clone(),
        tee: platform.tee,
        emulated: platform.emulated,
        partition: platform.partition().into(),
        time_limit_min: None,
        mem_mib: Some(job.mem_mib),
        native_mem_mib: None,
        native_mem_per_cpu_mib: None,
        tasks: None,
        script_sha256: None,
        model: "none".into(),
        tier: Tier::Request,
        slowdown: 1.0,
        low: 1.0,
        high: 1.0,
        startup_s: 0.0,
        predicted_s: None,
        native_s: None,
        wait_s: None,
        enclave: job.enclave.clone(),
        step_gres: None,
        ports: Vec::new(),
        why: vec!["a trial, which no controller decided".into()],
    };
    Ok(Order {
        decision,
        platform: platform.clone(),
        meets: Vec::new(),
        job_id: 0,
        step_id: None,
        task: 0,
        tasks: 1,
        cpus: job.cpus,
        mem_mib: job.mem_mib,
        devices: job.devices.clone(),
        slurm_conf: teesched_common::slurm::conf_path(),
        folder: None,
        has_tmpdir: false,
        joins: false,
        record: None,
    })
}
