//! A Slurm task: the plugin's order, the batch script, and the set-up that slurmstepd had not yet
//! done when the plugin started us.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{Read, Seek};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{AccessFlags, access};
use teesched_common::decision::{Decision, SCRIPT_GUARD, sha256_hex};
use teesched_common::order::Order;
use teesched_common::process::warn;
use teesched_common::receipt::report_data;
use teesched_common::site::{Launcher, Property};
use teesched_common::{files, held, tmpdir};

use super::nodes::{self, FirstNode, Summons};
use super::{commands, guest, limits, record, sealed};
use crate::job::{Environment, Job, Step};
use crate::link::{self, Part};

const MAX_ORDER_BYTES: u64 = 1 << 20;
const BINDINGS: [&str; 2] = ["SLURM_CPU_BIND", "SLURM_MEM_BIND"];
/// How long a step waits for the launcher of a batch script that has only just started.
const BATCH_START: Duration = Duration::from_secs(5);
/// `SLURM_INTERACTIVE_STEP`: the shell of an `salloc`, which has the whole job as a script does.
const INTERACTIVE: u32 = 0xffff_fffa;

/// `None` for a task that had only an invitation to deliver.
pub fn job(order_fd: i32, mut argv: Vec<OsString>) -> Result<Option<(Job, Order)>> {
    let order = read_order(order_fd).with_context(|| {
        format!("no order on descriptor {order_fd}; outside Slurm, use `teesched launch`")
    })?;
    let decision = &order.decision;
    complete_broadcast_name(&mut argv[0], &order);
    // A batch script may have inherited the masks of the step that submitted it.
    let bound = order.step_id.and_then(|_| bound_cpus());
    let cpus = bound.as_ref().map_or(order.cpus, |bound| order.cpus.min(bound.len() as u32));
    let mut job = Job::new(order.platform.clone(), argv, cpus, order.mem_mib)?;
    let came_with_tmpdir = release_held(&mut job) || order.has_tmpdir;
    let is_messenger = order.step_id.is_some() && commands::is_own_step(&job.argv, nodes::JOIN);
    let summons = is_messenger.then(|| Summons::take(&mut job)).transpose()?;
    if let Some(Summons { invitation, step: Some(step), .. }) = &summons {
        let socket = node_folder(&order)?.join(format!("{step}.invitation"));
        return link::deliver(invitation, &socket).map(|()| None);
    }
    job.holds = is_messenger;
    job.env.insert("TEESCHED_LEVEL".into(), decision.level.clone().into());
    if let Some(gres) = &decision.step_gres {
        job.env.insert("SLURM_GRES".into(), gres.into());
    }
    // The steps of a batch script ask for the figures that the script was given.
    if order.step_id.is_none() || decision.script_sha256.is_none() {
        hide_overhead(&mut job.env, decision);
    }
    limits::apply_propagated(&mut job.limits, &mut job.env);
    if order.step_id.is_none() {
        job.script = Some(verified_script(&job.program, decision)?);
    } else {
        job.find_program(true)?;
    }
    if decision.is_sealed() {
        job.bundle = Some(sealed::find_bundle(&job, &order)?);
    }
    job.enclave.clone_from(&decision.enclave);
    job.devices.clone_from(&order.devices);
    job.ports.clone_from(&decision.ports);
    set_tmpdir(&mut job, &order, came_with_tmpdir)?;
    if order.platform.launcher() == Launcher::Qemu {
        job.step = Some(step(&job, &order, bound, summons.as_ref())?);
        // They name the node's CPUs and memory, which have other numbers in a guest.
        let binds =
            |name: &OsString| BINDINGS.iter().any(|b| name.as_bytes().starts_with(b.as_bytes()));
        job.env.retain(|name, _| !binds(name));
    }
    let record = summons.map_or_else(|| order.record.clone(), |summons| summons.record);
    job.recorder =
        record.as_deref().map(|file| record::recorder(&job, &order, file)).transpose()?;
    job.report_data = Some(report_data(&order));
    job.needs_report = decision.needs.contains(&Property::Attestation);
    job.scheduler = guest::scheduler(&job, &order.meets, Some(&order))?;
    Ok(Some((job, order)))
}

/// For `srun --bcast`, the program is a directory until slurmstepd adds the name of its copy.
fn complete_broadcast_name(program: &mut OsString, order: &Order) {
    if let Some(step) = order.step_id.filter(|_| program.as_bytes().ends_with(b"/")) {
        program.push(format!("slurm_bcast_{}.{step}_", order.job_id));
        program.push(std::env::var_os("SLURMD_NODENAME").unwrap_or_default());
    }
}

/// The CPUs that task/affinity gives a step's tasks. With `--hint=nomultithread` they are fewer
/// than the step has.
fn bound_cpus() -> Option<BTreeSet<usize>> {
    std::env::var("SLURM_CPU_BIND_TYPE").ok().filter(|kind| kind.starts_with("mask_cpu"))?;
    cpus_in_masks(&std::env::var("SLURM_CPU_BIND_LIST").ok()?)
}

fn cpus_in_masks(list: &str) -> Option<BTreeSet<usize>> {
    let mut cpus = BTreeSet::new();
    for mask in list.split(',') {
        for (place, digit) in mask.trim_start_matches("0x").chars().rev().enumerate() {
            let bits = digit.to_digit(16)?;
            cpus.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| 4 * place + bit));
        }
    }
    Some(cpus).filter(|cpus| !cpus.is_empty())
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

/// Gives a job that was submitted from a guest its variables back, except those that Slurm has set
/// anew. Returns whether it has a `TMPDIR` of the user's.
fn release_held(job: &mut Job) -> bool {
    let mut has_tmpdir = false;
    for (name, value) in job.env.clone() {
        let Some(real) = held::release(name.as_bytes()).map(OsStr::from_bytes) else { continue };
        job.env.remove(&name);
        has_tmpdir |= real == "TMPDIR";
        job.from_login |= real == held::LOGIN;
        if real == "TMPDIR" || !job.env.contains_key(real) {
            if real == "HOME" || real == "XDG_DATA_HOME" {
                // SAFETY: there is one thread. These say where receipts go.
                unsafe { std::env::set_var(real, &value) };
            }
            job.env.insert(real.into(), value);
        }
    }
    has_tmpdir
}

/// This node's part of the job's private directory. Nodes may share their /tmp.
fn node_folder(order: &Order) -> Result<PathBuf> {
    let folder = order
        .folder
        .clone()
        .context("the plugin made no directory for the job; submit it again")?;
    if order.decision.nodes.is_none() {
        return Ok(folder);
    }
    // A name could be too long for a socket's path.
    let name = std::env::var_os("SLURMD_NODENAME").unwrap_or_default();
    let own = folder.join(&sha256_hex(name.as_bytes())[..8]);
    files::make_private_dir(&own, "submit the job again")?;
    Ok(own)
}

fn step(
    job: &Job,
    order: &Order,
    cpus: Option<BTreeSet<usize>>,
    summons: Option<&Summons>,
) -> Result<Step> {
    let folder = node_folder(order)?;
    let joins = match (order.step_id, &order.decision.script_sha256) {
        _ if job.holds => None,
        (Some(_), Some(_)) => Some(BATCH_START),
        (Some(_), None) if order.joins => Some(Duration::ZERO),
        _ => None,
    };
    let step = order.step_id.map_or_else(|| "batch".into(), |id| id.to_string());
    let [socket, job_socket] = [&step, "job"].map(|name| folder.join(format!("{name}.socket")));
    let link = match summons {
        Some(summons) => Some(Part::Invited(summons.invitation.clone())),
        None => part(job, order, folder.join(format!("{step}.invitation")))?,
    };
    let (is_awaited, is_whole) = (order.waits, order.step_id.is_none_or(|id| id == INTERACTIVE));
    Ok(Step { socket, job_socket, tasks: order.tasks, cpus, joins, link, is_awaited, is_whole })
}

/// A script's guests are on all of the job's nodes, and a step's on the step's.
fn part(job: &Job, order: &Order, mailbox: PathBuf) -> Result<Option<Part>> {
    if order.decision.nodes.is_none() {
        return Ok(None);
    }
    let step = order.step_id.filter(|id| *id != INTERACTIVE);
    let read = |name: &str| {
        std::env::var(name)
            .with_context(|| format!("Slurm did not set {name}; leave it out of --export"))
    };
    ensure!(
        step.is_none() || job.variable("SLURM_HET_SIZE").is_none(),
        "the parts of a heterogeneous step would be in guests that are not linked; start it from a batch script"
    );
    let of = if step.is_some() { "STEP" } else { "JOB" };
    Ok(if read(&format!("SLURM_{of}_NUM_NODES"))? == "1" {
        None
    } else if step.is_some() && read("SLURM_NODEID")? != "0" {
        Some(Part::Awaits(mailbox))
    } else {
        let list = read(&format!("SLURM_{of}_NODELIST"))?;
        Some(Part::First(Box::new(FirstNode::new(job, order, list, step))))
    })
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
    if let Some(mib) = decision.native_mem_per_cpu_mib {
        env.remove(OsStr::new("SLURM_MEM_PER_NODE"));
        env.insert("SLURM_MEM_PER_CPU".into(), mib.to_string().into());
    }
}

/// As Slurm does, creates the user's `TMPDIR`. If there is none or it is unusable, a job in a guest
/// gets one of its own, and any other gets /tmp.
fn set_tmpdir(job: &mut Job, order: &Order, came_with_one: bool) -> Result<()> {
    let is_usable = |folder: &Path| {
        // It usually exists; what matters is tested next.
        let _ = DirBuilder::new().mode(0o700).create(folder);
        folder.is_dir() && access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
    };
    // Slurm's own choice is /tmp. Any other is a task prolog's.
    let wanted =
        job.users_tmpdir().filter(|path| came_with_one || *path != Path::new(tmpdir::PARENT));
    if wanted.is_some_and(is_usable) {
        return Ok(());
    }
    if let Some(wanted) = wanted {
        warn(format_args!("warning: cannot write in TMPDIR={}; using another", wanted.display()));
    }
    let mut folder = PathBuf::from(tmpdir::PARENT);
    if job.gets_tmpdir() {
        let earlier = tmpdir::from_before_upgrade(order.job_id, &order.decision);
        folder = earlier.unwrap_or(node_folder(order)?.join("tmp"));
        files::make_private_dir(&folder, "set TMPDIR to a directory of your own")?;
        // A step leaves it for the job's next step.
        job.own_tmpdir = order.step_id.is_none().then(|| folder.clone());
    }
    job.env.insert("TMPDIR".into(), folder.into());
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cpus_of_several_masks_count_once() {
        assert_eq!(
            super::cpus_in_masks("0x0005,0x04,0x100000000000000000000000000000000"),
            Some([0, 2, 128].into())
        );
        assert_eq!(super::cpus_in_masks(""), None);
    }
}
