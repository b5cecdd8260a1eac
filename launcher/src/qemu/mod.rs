//! The `qemu` back end: the job runs in a virtual machine of its own, which sees the host's files.

mod image;
mod machine;
mod monitor;
mod process;
mod runtime;
mod session;
mod shares;
mod spec;
mod streams;

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use teesched_common::process::warn;
use teesched_common::receipt::Evidence;
use teesched_common::site::{Platform, Tee};

use crate::backend::{Backend, Outcome, shell_words};
use crate::job::Job;
use crate::node::devices;
use crate::node::hardware::Hardware;
use crate::signals::SignalWatcher;
use machine::{Machine, Sockets};
use process::{Devices, Qemu};
use runtime::Runtime;
pub use runtime::usual_version;

/// Pinning a large SEV guest's memory takes minutes.
const BOOT_TIMEOUT_S: u32 = 600;
/// What a dry run shows on a CPU without SEV: the value of every EPYC since the third generation.
const EXAMPLE_C_BIT: u32 = 51;

pub struct Guest;

impl Backend for Guest {
    fn missing(&self, platform: &Platform) -> Vec<anyhow::Error> {
        Runtime::find(platform).missing()
    }

    fn describe(&self, job: &Job) -> Result<String> {
        let mut machine = Machine::plan(job, &Hardware::at(Path::new("/")))?;
        if job.platform.emulated {
            warn(format_args!("platform {}", job.platform.label()));
        } else if machine.is_amd() && machine.c_bit.is_none() {
            warn("this CPU has no SEV, so cbitpos is an example; a launch reads it from CPUID");
            machine.c_bit = Some(EXAMPLE_C_BIT);
        }
        let mut words = vec![machine.runtime.binary.clone().into()];
        words.extend(machine.arguments(Sockets { guest: 3, monitor: 4 })?);
        Ok(shell_words(&words))
    }

    fn run(&self, job: &Job, signals: &mut SignalWatcher) -> Result<Outcome> {
        let started = Instant::now();
        let hardware = Hardware::at(Path::new("/"));
        let machine = Machine::plan(job, &hardware)?;
        let devices = preflight(job, &machine, &hardware)?;
        let mut settings = machine.settings();
        settings.insert("image".into(), machine.runtime.image.manifest()?);

        let timeout = job.platform.qemu.boot_timeout_s.unwrap_or(BOOT_TIMEOUT_S);
        let timeout = Duration::from_secs(timeout.into());
        let (guest, guest_end) = UnixStream::pair()?;
        let (monitor, monitor_end) = UnixStream::pair()?;
        let qemu = Qemu::start(&machine, guest_end, monitor_end, &devices)?;
        let spec = spec::build(job, &machine)?;
        let confirm = || {
            monitor.set_read_timeout(Some(timeout))?;
            machine.runtime.tee.map_or(Ok(()), |tee| monitor::confirm_protection(&monitor, tee))
        };
        let lost = Arc::default();
        let end =
            match session::run(job, spec, guest, signals, timeout, &confirm, Arc::clone(&lost)) {
                Ok(end) => end,
                Err(error) if error.is::<session::Lost>() => return Err(qemu.explain(&error)),
                Err(error) => return Err(error),
            };
        drop(qemu);

        if end.oom_kills > 0 {
            warn(format_args!(
                "out of memory: the {} MiB guest of platform {} killed {} of the job's processes; \
                 raise --mem{}",
                machine.mem_mib,
                job.platform.label(),
                end.oom_kills,
                if job.is_one_of_several {
                    ", of which each task's guest gets an equal share"
                } else {
                    ""
                }
            ));
        }
        settings.insert("oom_kills".into(), end.oom_kills.into());
        let report = end.report.transpose().unwrap_or_else(|why| {
            warn(format_args!("the receipt will hold no hardware report: {why}"));
            None
        });
        Ok(Outcome {
            status: ExitStatus::from_raw(end.status),
            elapsed: started.elapsed(),
            settings,
            evidence: report.map(|[report, certificates]| Evidence { report, certificates }),
            lost_output: lost.get().copied(),
        })
    }
}

/// What must hold before a guest starts; nothing falls back to a weaker one. Opens its devices.
fn preflight(job: &Job, machine: &Machine, hardware: &Hardware) -> Result<Devices> {
    let tee = machine.runtime.tee;
    if let Some((tee, why)) = tee.and_then(|tee| Some((tee, hardware.obstacle(tee)?))) {
        bail!(
            "this node cannot run {} guests: {why}; the job was not started. \
             `teesched doctor` shows what the node has",
            tee.name().to_uppercase()
        );
    }
    if let Some(fault) = machine.runtime.missing().into_iter().next() {
        return Err(fault);
    }
    if matches!(tee, Some(Tee::Sev | Tee::SevEs)) {
        devices::check_pinning(machine.mem_mib)?;
    }
    let open = |path: PathBuf| devices::open(&path, &job.devices).map(|device| (path, device));
    job.platform.devices().into_iter().map(open).collect()
}
