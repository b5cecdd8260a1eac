//! The `qemu` back end: the job runs in a virtual machine of its own, which sees the host's files.

mod image;
mod machine;
mod monitor;
mod preflight;
mod process;
mod session;
mod spec;
pub mod steps;
mod streams;

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::backend::{Backend, Evidence, Outcome, ReportData, shell_words, warn};
use crate::host::Host;
use crate::job::Job;
use crate::signals::Signals;
use machine::{Lines, Machine};
pub use preflight::version;
use process::Qemu;

pub const BINARY: &str = "qemu-system-x86_64";
/// Pinning a large SEV guest's memory takes minutes.
const BOOT_TIMEOUT_S: u32 = 600;
/// What a dry run shows on a CPU without SEV: the value of every EPYC since the third generation.
const EXAMPLE_C_BIT: u32 = 51;

pub struct Guest;

impl Backend for Guest {
    fn describe(&self, job: &Job) -> Result<String> {
        let mut machine = Machine::plan(job, &Host::at(Path::new("/")))?;
        if job.platform.emulated {
            warn(format_args!("platform {}", job.platform.label()));
        } else if machine.is_amd() && machine.c_bit.is_none() {
            warn("this CPU has no SEV, so cbitpos is an example; a launch reads it from CPUID");
            machine.c_bit = Some(EXAMPLE_C_BIT);
        }
        let mut words = vec![machine.binary.clone().into()];
        words.extend(machine.arguments(Lines { guest: 3, monitor: 4 })?);
        Ok(shell_words(&words))
    }

    fn run(&self, job: &Job, report_data: &ReportData, signals: &mut Signals) -> Result<Outcome> {
        let started = Instant::now();
        let host = Host::at(Path::new("/"));
        let machine = Machine::plan(job, &host)?;
        let devices = preflight::check(job, &machine, &host)?;
        let mut settings = machine.settings();
        settings.insert("image".into(), machine.image.manifest()?);

        let timeout = job.platform.qemu.boot_timeout_s.unwrap_or(BOOT_TIMEOUT_S);
        let timeout = Duration::from_secs(timeout.into());
        let (guest, guest_end) = UnixStream::pair()?;
        let (monitor, monitor_end) = UnixStream::pair()?;
        let qemu = Qemu::start(&machine, guest_end, monitor_end, &devices)?;
        let spec = spec::build(job, &machine, report_data)?;
        let confirm = || {
            monitor.set_read_timeout(Some(timeout))?;
            machine.tee.map_or(Ok(()), |tee| monitor::confirm_protection(&monitor, tee))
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
            let split = job.order.as_ref().is_some_and(|order| order.tasks > 1);
            warn(format_args!(
                "out of memory: the {} MiB guest of platform {} killed {} of the job's processes; \
                 raise --mem{}",
                machine.mem_mib,
                job.platform.label(),
                end.oom_kills,
                if split { ", of which each task's guest gets an equal share" } else { "" }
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
            evidence: report.map(|r| Evidence { report: r.report, aux: r.aux }),
            lost_output: lost.get().copied(),
        })
    }
}

/// Whether a descriptor can be read without blocking, for each of several.
fn readable<const N: usize>(
    fds: [Option<std::os::fd::BorrowedFd>; N],
    until: Option<Instant>,
) -> Result<[bool; N]> {
    use std::os::fd::AsRawFd;
    let entry = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut polled = fds.map(|fd| entry(fd.map_or(-1, |fd| fd.as_raw_fd())));
    let wait = until.map(|time| time.saturating_duration_since(Instant::now()));
    let wait_ms = wait.map_or(-1, |wait| wait.as_millis().min(60_000) as i32 + 1);
    // SAFETY: the array is live, and of the length given.
    match nix::Error::result(unsafe { libc::poll(polled.as_mut_ptr(), N as u64, wait_ms) }) {
        Ok(_) | Err(nix::Error::EINTR) => Ok(polled.map(|entry| entry.revents != 0)),
        Err(error) => Err(error).context("cannot wait for the guest"),
    }
}
