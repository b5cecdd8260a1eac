//! A Slurm task: the plugin's order, the batch script, and the set-up that slurmstepd had not yet
//! done when the plugin started us.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{Read, Seek};
use std::os::fd::FromRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::unistd::{AccessFlags, access};
use teesched_common::decision::{Decision, SCRIPT_GUARD, sha256_hex};
use teesched_common::order::Order;
use teesched_common::receipt::report_data;

use super::{guest, limits};
use crate::job::{Environment, Job};

const MAX_ORDER_BYTES: u64 = 1 << 20;

pub fn job(order_fd: i32, argv: Vec<OsString>) -> Result<(Job, Order)> {
    let order = read_order(order_fd).with_context(|| {
        format!("no order on descriptor {order_fd}; outside Slurm, use `teesched launch`")
    })?;
    let decision = &order.decision;
    let mut job = Job::new(order.platform.clone(), argv, order.cpus, order.mem_mib)?;
    job.env.insert("TEESCHED_LEVEL".into(), decision.level.clone().into());
    if let Some(gres) = &decision.step_gres {
        job.env.insert("SLURM_GRES".into(), gres.into());
    }
    // The steps of a batch script ask for the figures that the script was given.
    if order.step_id.is_none() || decision.script_sha256.is_none() {
        hide_overhead(&mut job.env, decision);
    }
    limits::apply_propagated(&mut job.limits, &mut job.env);
    make_tmpdir(&mut job.env);
    if order.step_id.is_none() {
        job.script = Some(verified_script(&job.program, decision)?);
    } else {
        job.find_program(true)?;
    }
    job.enclave.clone_from(&decision.enclave);
    job.devices.clone_from(&order.devices);
    job.is_one_of_several = order.tasks > 1;
    job.report_data = Some(report_data(&order));
    job.stand_ins = guest::stand_ins(&job, &order.meets, Some(order.job_id))?;
    Ok((job, order))
}

fn read_order(fd: i32) -> Result<Order> {
    // SAFETY: F_GETFD only reports whether the descriptor is open.
    if fd <= libc::STDERR_FILENO || unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
        bail!("it is not open");
    }
    // SAFETY: it is open, was inherited, and nothing else here uses it.
    let mut file = unsafe { File::from_raw_fd(fd) };
    file.rewind()?;
    let mut text = Vec::new();
    file.take(MAX_ORDER_BYTES).read_to_end(&mut text)?;
    let order: Order = serde_json::from_slice(&text)?;
    for device in order.devices.values() {
        // SAFETY: this only sets a flag, so that the job does not inherit the device.
        unsafe { libc::fcntl(*device, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(order)
}

fn verified_script(spooled: &Path, decision: &Decision) -> Result<Vec<u8>> {
    let bytes = fs::read(spooled)
        .with_context(|| format!("cannot read the batch script {}", spooled.display()))?;
    match bytes.strip_prefix(SCRIPT_GUARD.as_bytes()) {
        Some(script) if decision.script_sha256 == Some(sha256_hex(script)) => Ok(script.into()),
        _ => bail!("the batch script is not the one that was submitted; submit the job again"),
    }
}

/// Scripts size their buffers from these variables, and the platform's overhead is not theirs.
fn hide_overhead(env: &mut Environment, decision: &Decision) {
    for name in ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"] {
        let own_mib = || {
            let raised: u64 = env.get(OsStr::new(name))?.to_str()?.parse().ok()?;
            raised.checked_mul(decision.native_mem_mib?)?.checked_div(decision.mem_mib?)
        };
        if let Some(mib) = own_mib().filter(|mib| *mib > 0) {
            env.insert(name.into(), mib.to_string().into());
        }
    }
}

/// As Slurm does: create `$TMPDIR`, and use /tmp if there is none or it is unusable.
fn make_tmpdir(env: &mut Environment) {
    let usable = env.get(OsStr::new("TMPDIR")).map(Path::new).is_some_and(|folder| {
        // It usually exists; what matters is tested next.
        let _ = DirBuilder::new().mode(0o700).create(folder);
        folder.is_dir() && access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
    });
    if !usable {
        env.insert("TMPDIR".into(), "/tmp".into());
    }
}
