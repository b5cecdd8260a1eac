//! The `qemu` back end: the job runs in a virtual machine of its own, which sees the host's files.

mod boot;
mod console;
mod ending;
mod files;
mod keeper;
mod machine;
mod memory;
mod monitor;
mod ordinary;
mod ports;
mod process;
mod quotes;
mod rendezvous;
mod runtime;
mod sealed;
mod session;
mod spec;
mod streams;
mod tasks;
mod vcpus;
mod virtiofs;

use std::cell::Cell;
use std::io::{ErrorKind, Write};
use std::iter::once;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail, ensure};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use teesched_common::process::warn;
use teesched_common::receipt::{Evidence, Usage};
use teesched_common::site::{Network, Platform, QemuSettings, Tee};
use teesched_image::Image;
use teesched_image::manifest::{Driver, Manifest};
use teesched_protocol::{End, receive, send};

use crate::backend::{Backend, Outcome, shell_words};
use crate::job::Job;
use crate::node::devices;
use crate::node::hardware::Hardware;
use crate::signals::SignalWatcher;
use boot::Settings;
use keeper::Keeper;
use machine::Descriptors;
use memory::Backing;
use process::DeviceFiles;
use rendezvous::{Leaving, Notice, Parting, Progress, Ready};
use runtime::Runtime;
pub use runtime::usual_version;
use session::Ended;
use tasks::OwnTasks;
pub use virtiofs::{SERVE_FILES, serve_files};

/// How long a task waits for the other guests, if its scheduler must hear of its end.
const LINGERING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Guest {
    /// The keeper that a task has left, and its process if the task is to wait for that.
    left: Cell<Option<(UnixStream, Option<Pid>)>>,
}

impl Backend for Guest {
    fn missing(&self, platform: &Platform) -> Vec<Error> {
        let runtime = Runtime::find(platform);
        let mut missing = runtime.missing(runtime.firmware.as_deref());
        match &runtime.image {
            Ok(image) if missing.is_empty() => missing = runtime.shortcomings(image, platform),
            Ok(_) => {}
            Err(fault) => missing.push(fault.clone().into()),
        }
        missing
    }

    fn advice(&self, platform: &Platform) -> Vec<String> {
        let runtime = Runtime::find(platform);
        let quotes = runtime.quote_socket.as_ref().and_then(quotes::shuts_users_out);
        let pages = runtime.tee.and_then(|_| Backing(platform.huge_pages()).withheld());
        let polling = (platform.idle_poll()
            && runtime.image.is_ok_and(|image| !image.has(Driver::IdlePoll)))
        .then(|| {
            "its guests cannot poll; use a kernel with HALTPOLL_CPUIDLE=y, or set idle_poll = false"
                .into()
        });
        [quotes, pages, polling].into_iter().flatten().collect()
    }

    fn describe(&self, job: &Job) -> Result<String> {
        let runtime = Runtime::find(&job.platform);
        let machine = if let Some(bundle) = &job.bundle {
            sealed::machine(job, &runtime, bundle, 7..)
        } else {
            let folder = teesched_image::folder(job.platform.qemu.image.as_deref());
            let image =
                runtime.image.clone().unwrap_or(Image { folder, manifest: Manifest::default() });
            ordinary::machine(job, &runtime, &image, 5, None)
        };
        if job.platform.emulated {
            warn(format_args!("platform {}", job.platform.label()));
        } else if job.platform.tee != Tee::Tdx && machine.c_bit.is_none() {
            warn("this CPU has no SEV, so cbitpos is an example; a launch reads it from CPUID");
        }
        let memory = machine.backing.file()?.map(|_| 6);
        let firmware = machine.emulated_firmware()?.map(|_| 5);
        let arguments = machine.arguments(Descriptors { guest: 3, monitor: 4, memory, firmware });
        Ok(shell_words(&[vec![machine.binary.into()], arguments].concat()))
    }

    fn run(&self, job: &Job, signals: &mut SignalWatcher) -> Result<Outcome> {
        if let Some(bundle) = &job.bundle {
            let runtime = Runtime::find(&job.platform);
            let devices =
                preflight(job, &runtime, sealed::firmware(&runtime, bundle).0.as_deref())?;
            return sealed::run(job, bundle, &runtime, &devices, signals);
        }
        let started = Instant::now();
        let (keeper, child) = find_keeper(job)?;
        let ended = session::run(job, &keeper, signals);
        let elapsed = started.elapsed();
        // The guest's CPU time is counted for whoever waits. A failure must be reported at once.
        let is_alone = job.step.as_ref().is_none_or(|step| step.tasks == 1);
        let succeeded = ended.as_ref().is_ok_and(|ended| ended.end.status == 0);
        let parting = leave(job, &keeper, ended.as_ref());
        if !parting.as_ref().is_ok_and(Option::is_none) {
            self.left.set(Some((keeper, child.filter(|_| is_alone || succeeded))));
        }

        let Ended { end, began, ready, lost_output } = ended?;
        let parting = parting?.unwrap_or_default();
        let Ready { settings, roster } =
            ready.unwrap_or(Ready { settings: "{}".into(), roster: None });
        let mut settings: Settings = serde_json::from_str(&settings)?;
        advise(job, &end, &parting, &settings);
        settings.insert("oom_kills".into(), end.oom_kills.into());
        let report = end.report.transpose().unwrap_or_else(|why| {
            let said = Some(&parting.last_messages).filter(|said| !said.is_empty());
            let said = said.map(|said| format!(" ({said})")).unwrap_or_default();
            warn(format_args!("the receipt will hold no hardware report: {why}{said}"));
            None
        });
        Ok(Outcome {
            status: ExitStatus::from_raw(end.status),
            elapsed,
            startup: began.map(|began| began - started),
            usage: began.map(|_| Usage {
                peak_memory_mib: end.peak_memory_kib.div_ceil(1024),
                cpu_s: (end.cpu_ms + parting.steps.cpu_ms) as f64 / 1000.0,
                out_of_memory: end.oom_kills > 0
                    || (job.is_whole() && !parting.out_of_memory.is_empty()),
            }),
            settings,
            evidence: report.map(|[report, certificates]| Evidence { report, certificates }),
            roster,
            lost_output,
            sealed_failure: None,
        })
    }

    fn finish(&self) {
        if let Some((keeper, child)) = self.left.take() {
            // The keeper hangs up at once, or when it has ended the guest if this task was the last.
            while let Ok(notice) = receive(&keeper) {
                if let Notice::Said(lines) = notice {
                    lines.iter().filter_map(|line| line.strip_prefix("teesched: ")).for_each(warn);
                }
            }
            let _ = child.map(|child| waitpid(child, None));
        }
    }
}

/// Tells the keeper how the task ended. A linked guest stays until the others are done, since it may
/// still hold what was sent to them. Returns `None` if the task must not wait for that.
fn leave(job: &Job, keeper: &UnixStream, ended: Result<&Ended, &Error>) -> Result<Option<Parting>> {
    let end = ended.map(|ended| &ended.end);
    // A task that is cancelled before its start needs no guest, and all are cancelled together.
    let has_begun = ended.is_ok_and(|ended| ended.began.is_some());
    let leaving = Leaving {
        had_steps: end.is_ok_and(|end| end.had_steps),
        out_of_memory: end.is_ok_and(|end| end.oom_kills > 0),
        failure: end.err().map(|error| format!("{error:#}")),
    };
    let _ = send(keeper, &Progress::Leaving(leaving));
    let has_peers = !job.is_whole() && !job.holds;
    let step = job.step.as_ref().filter(|step| has_peers && step.link.is_some());
    if end.is_err() && step.is_none() {
        return Ok(Some(Parting::default()));
    }
    let is_urgent = step.is_some_and(|step| step.is_awaited || !end.is_ok_and(|e| e.status == 0));
    keeper.set_read_timeout(is_urgent.then_some(LINGERING))?;
    let answer = loop {
        match receive(keeper) {
            Ok(Notice::Left(parting)) => break Ok(Some(parting)),
            Ok(Notice::Failed(why)) if has_begun && !has_peers => break Err(anyhow::anyhow!(why)),
            Ok(Notice::Ready(_) | Notice::Finish) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => break Ok(None),
            // The task has ended in order, whatever became of its guest since.
            _ => break Ok(Some(Parting::default())),
        }
    };
    keeper.set_read_timeout(None)?;
    answer
}

/// A connection to the keeper of the job's guest, and its process if this task has started it.
fn find_keeper(job: &Job) -> Result<(UnixStream, Option<Pid>)> {
    if let Some((step, patience)) = job.step.as_ref().and_then(|step| Some((step, step.joins?))) {
        if let Some(keeper) = rendezvous::await_keeper(&step.job_socket, patience) {
            return Ok((keeper, None));
        }
        // A guest of this step's would take the ports from one that is about to start.
        ensure!(
            patience.is_zero() || job.ports.is_empty(),
            "the guest that serves the job's --tee-port is not running; start this step once it is"
        );
        warn("warning: the job has no running guest, so this step gets one of its own");
    }
    let (runtime, private) = (Runtime::find(&job.platform), files::directories(job).private);
    let devices = preflight(job, &runtime, runtime.firmware.as_deref())?;
    runtime.image.as_ref().map_err(Clone::clone)?;
    let folder = job.recorder.as_ref().and_then(|recorder| recorder.folder.canonicalize().ok());
    if let Some(folder) = folder.filter(|folder| private.contains(folder)) {
        bail!("{} ends with the job's guest; give --tee-record a name instead", folder.display());
    }
    let (connection, own): (_, OwnTasks) = match &job.step {
        None => UnixStream::pair().map(|(ours, theirs)| (ours, Box::new(once(theirs)) as _))?,
        Some(step) => match rendezvous::connect_or_listen(&step.socket)? {
            (connection, Some(listener)) => (connection, Box::new(tasks::incoming(listener))),
            (connection, None) => return Ok((connection, None)),
        },
    };
    if private.contains(&job.cwd) {
        warn(format_args!(
            "warning: the working directory {} is private to this job, so it starts empty and its \
             files end with the job; start elsewhere to keep them",
            job.cwd.display()
        ));
    }
    if runtime.tee == Some(Tee::Tdx) && job.report_data.is_some() {
        if let Err(fault) = quotes::check(runtime.quote_socket.as_ref()) {
            warn(format_args!("warning: {fault}"));
        }
    }
    let (child, connection) = Keeper::prepare(job, runtime, devices)?.fork(own, connection)?;
    Ok((connection, Some(child)))
}

/// Says what the guest may have done to a job that would have run natively.
fn advise(job: &Job, end: &End, parting: &Parting, settings: &Settings) {
    let label = job.platform.label();
    let _ = std::io::stderr().write_all(parting.steps.said.as_bytes());
    if job.is_whole() && !parting.out_of_memory.is_empty() {
        warn(format_args!(
            "out of memory: the guest on node {} killed some of the job's processes; raise --mem",
            parting.out_of_memory.join(",")
        ));
    }
    if end.oom_kills > 0 && !job.holds {
        warn(format_args!(
            "out of memory: the {} MiB guest of platform {label} killed {} of the job's processes; \
             raise --mem",
            settings["guest_mib"], end.oom_kills
        ));
    }
    if end.failed_connections > 0 && job.platform.network == Network::None {
        warn(format_args!(
            "the job tried to make a connection, and a guest of platform {label} has no network; \
             fetch its data beforehand, or ask your administrator for `network = \"user\"`"
        ));
    }
}

/// What must hold before a guest starts; nothing falls back to a weaker one. Opens its devices.
fn preflight(job: &Job, runtime: &Runtime, firmware: Option<&Path>) -> Result<DeviceFiles> {
    let (tee, hardware) = (runtime.tee, Hardware::at(Path::new("/")));
    let guest_mib = QemuSettings::guest_mib(job.mem_mib);
    if let Some((tee, why)) = tee.and_then(|tee| Some((tee, hardware.obstacle(tee)?))) {
        bail!(
            "this node cannot run {} guests: {why}; the job was not started. \
             `teesched doctor` shows what the node has",
            tee.name().to_uppercase()
        );
    }
    if let Some(fault) = runtime.missing(firmware).into_iter().next() {
        return Err(fault);
    }
    if matches!(tee, Some(Tee::Sev | Tee::SevEs)) {
        devices::check_pinning(guest_mib)?;
    }
    Backing(job.platform.huge_pages()).check_pool(guest_mib)?;
    let open = |path: PathBuf| devices::open(&path, &job.devices).map(|device| (path, device));
    job.platform.devices().into_iter().map(open).collect()
}
