//! The keeper: the process that owns a guest. It boots the guest, connects each task to it, and
//! ends it when the last task of the step that started it has left.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::SigSet;
use nix::unistd::{self, ForkResult, Pid};
use serde_json::{Value, json};
use teesched_common::site::{QemuSettings, Tee};
use teesched_common::tmpdir;
use teesched_image::{Image, OTHER_VERSION};
use teesched_protocol::channels::{Channels, Service, Side};
use teesched_protocol::{Boot, FromInit, PROTOCOL, receive, send};

use super::monitor::Monitor;
use super::process::{DeviceFiles, Qemu};
use super::rendezvous::{self, Notice};
use super::runtime::Runtime;
use super::{ordinary, ports, spec, virtiofs};
use crate::job::{Job, Step};

/// The boot is timed in these, so the time for which a job is suspended does not count.
const TICK: Duration = Duration::from_secs(1);

pub type Settings = BTreeMap<String, Value>;

/// The tasks that the guest is started for.
pub type OwnTasks = Box<dyn Iterator<Item = UnixStream> + Send>;

pub struct Keeper<'a> {
    job: &'a Job,
    runtime: Runtime,
    image: Image,
    devices: DeviceFiles,
    /// Only the first of a job's guests takes the tasks of other steps.
    other_steps: Option<UnixListener>,
    ports: ports::Listeners,
}

struct Task {
    control: Arc<UnixStream>,
    /// Until the guest is given it.
    channel: Option<OwnedFd>,
    pid: Pid,
    /// Whether it is of the step that started the guest.
    is_own: bool,
}

enum Event {
    Arrived(usize, Task),
    Left(usize),
    /// With what QEMU has said of itself, for the receipt.
    Booted(Arc<Channels>, Settings),
    /// The guest fell silent, or QEMU stopped it and will not go on. QEMU may know why.
    Lost(String),
    Refused(anyhow::Error),
}

impl<'a> Keeper<'a> {
    pub fn prepare(job: &'a Job, runtime: Runtime, devices: DeviceFiles) -> Result<Self> {
        let image = runtime.image.clone()?;
        let found = job.step.as_ref().map(|step| rendezvous::connect_or_listen(&step.job_socket));
        let found = found.transpose()?;
        let is_first = found.as_ref().is_none_or(|(_, listener)| listener.is_some());
        let ports = ports::listen(job, is_first)?;
        let other_steps = found.and_then(|(_, listener)| listener);
        Ok(Self { job, runtime, image, devices, other_steps, ports })
    }

    /// Call it before starting any thread. The new process closes `own_connection`.
    pub fn fork(self, own: OwnTasks, own_connection: UnixStream) -> Result<(Pid, UnixStream)> {
        // SAFETY: the process has one thread.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            return Ok((child, own_connection));
        }
        drop(own_connection);
        let (job, mut tasks, mut qemu) = (self.job, BTreeMap::new(), None);
        let reason = match detach(job).and_then(|()| self.keep(own, &mut tasks, &mut qemu)) {
            Ok(()) => "the guest that this step joined has ended".into(),
            Err(error) => format!("{error:#}"),
        };
        // Freeing a large guest takes long, and its tasks can write their receipts meanwhile.
        qemu.as_mut().map(Qemu::kill);
        for task in tasks.values() {
            let _ = send(&*task.control, &Notice::Failed(reason.clone()));
        }
        drop(qemu);
        // Its launcher may have been killed.
        let _ = job.own_tmpdir.as_deref().map(tmpdir::remove);
        // SAFETY: it takes a plain integer. What the launcher owns must not be dropped here.
        unsafe { libc::_exit(0) }
    }

    /// Leaves the tasks that are still waiting in `tasks`, and QEMU in `qemu`.
    fn keep(
        mut self,
        own: OwnTasks,
        tasks: &mut BTreeMap<usize, Task>,
        qemu: &mut Option<Qemu>,
    ) -> Result<()> {
        let (report, events) = mpsc::channel();
        admit(own, true, report.clone());
        let step = self.job.step.as_ref();
        await_own_tasks(&events, &report, step.map_or(1, |step| step.tasks as usize), tasks);
        if let Some(step) = step.filter(|step| step.tasks > 1) {
            take_cpus(step, tasks)?;
        }
        if let Some(listener) = self.other_steps.take() {
            admit(incoming(listener), false, report.clone());
        }
        let (started, mut settings) = self.boot(&report)?;
        let qemu = qemu.insert(started);

        let timeout_s =
            self.job.platform.qemu.boot_timeout_s(QemuSettings::guest_mib(self.job.mem_mib));
        let (mut guest, mut ticks) = (None, 0);
        loop {
            let event =
                if guest.is_some() { events.recv().ok() } else { events.recv_timeout(TICK).ok() };
            let stage = if guest.is_some() { "ended" } else { "started" };
            match event {
                Some(Event::Arrived(id, task)) => drop(tasks.insert(id, task)),
                Some(Event::Left(id)) => {
                    let last = Notice::LastMessages(qemu.console.last_from_qemu());
                    let _ = tasks.get(&id).map(|task| send(&*task.control, &last));
                    // The last of its own tasks waits for the guest's end, and so stays on the list.
                    let own = tasks.iter().filter(|(_, task)| task.is_own);
                    if own.map(|(id, _)| *id).eq([id]) {
                        return Ok(());
                    }
                    tasks.remove(&id).map(|task| task.control.shutdown(Shutdown::Both));
                }
                Some(Event::Booted(channels, of_qemu)) => {
                    settings.extend(of_qemu);
                    ports::serve(std::mem::take(&mut self.ports), &channels);
                    guest = Some(channels);
                }
                Some(Event::Lost(how)) => {
                    return Err(qemu.explain(&format!("{how} before the job {stage}")));
                }
                Some(Event::Refused(error)) => return Err(error),
                None if ticks + 1 < timeout_s => ticks += 1,
                None => {
                    let late = format!(
                        "the guest did not boot within {timeout_s} s (`qemu.boot_timeout_s`)"
                    );
                    return Err(qemu.explain(&late));
                }
            }
            let Some(guest) = &guest else { continue };
            for task in tasks.values_mut() {
                if let Some(channel) = task.channel.take() {
                    guest.connect(Service::Task, channel);
                    let _ = send(&*task.control, &Notice::Ready(json!(settings).to_string()));
                }
            }
        }
    }

    /// Starts QEMU, and a thread that talks to its guest. Also returns the machine's settings.
    fn boot(&self, report: &Sender<Event>) -> Result<(Qemu, Settings)> {
        let Self { job, runtime, image, devices, .. } = self;
        let ((port, port_end), (monitor, monitor_end)) = (UnixStream::pair()?, UnixStream::pair()?);
        let (boot, reporter) = (spec::boot(job)?, report.clone());
        let (server, files) = virtiofs::server(&boot, QemuSettings::guest_mib(job.mem_mib))?;
        let machine = ordinary::machine(job, runtime, image, files.as_raw_fd());
        let mut settings = machine.settings()?;
        settings.insert("image".into(), json!(image.manifest));
        settings.insert("image_dir".into(), json!(image.folder.to_string_lossy()));
        let stopped = move || drop(reporter.send(Event::Lost("the guest stopped".into())));
        let qemu =
            Qemu::start(&machine, Some(server), [port_end, monitor_end], devices, stopped.clone())?;

        let (tee, report, too_old) = (machine.tee, report.clone(), image.fault(OTHER_VERSION));
        let answer = job.scheduler.answer.clone();
        let (pinned, watcher) = (machine.vcpus.pinned, report.clone());
        let start = move |port: &UnixStream| {
            let lost = |state| Event::Lost(format!("QEMU stopped the guest ({state})"));
            let paused = move |state| drop(watcher.send(lost(state)));
            let settings = take_charge(monitor, tee, &pinned, paused)?;
            set_up(port, boot, too_old).map(|()| settings)
        };
        thread::spawn(move || match start(&port) {
            Err(error) if error.is::<io::Error>() => stopped(),
            Err(error) => drop(report.send(Event::Refused(error))),
            Ok(settings) => {
                let channels = Channels::new(port, Side::Host);
                let _ = report.send(Event::Booted(Arc::clone(&channels), settings));
                channels.run(|service| {
                    let answer = answer.clone().filter(|_| service == Service::Commands);
                    let answer = answer.ok_or(io::ErrorKind::Unsupported)?;
                    let (ours, theirs) = UnixStream::pair()?;
                    thread::Builder::new().spawn(move || answer(theirs))?;
                    Ok(ours.into())
                });
                stopped();
            }
        });
        Ok((qemu, settings))
    }
}

/// Lets go of the task that started this process: its streams, and the signals that are meant for it.
fn detach(job: &Job) -> Result<()> {
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_name(c"teesched-keeper")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null).and(unistd::dup2_stdout(&null)).and(unistd::dup2_stderr(&null))?;
    // The scheduler may know a job's processes by their group.
    if job.is_standalone {
        unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    Ok(())
}

pub fn incoming(listener: UnixListener) -> impl Iterator<Item = UnixStream> {
    std::iter::repeat_with(move || listener.accept()).flatten().map(|(task, _)| task)
}

/// Reports each task that arrives, and when it leaves.
fn admit(
    arrivals: impl Iterator<Item = UnixStream> + Send + 'static,
    is_own: bool,
    report: Sender<Event>,
) {
    thread::spawn(move || {
        let own =
            arrivals.filter_map(|control| Some((rendezvous::peer(&control)?, Arc::new(control))));
        for (count, (pid, control)) in own.enumerate() {
            let (id, report) = (2 * count + usize::from(is_own), report.clone());
            thread::spawn(move || {
                let channel = rendezvous::take_channel(&control);
                let task = Task { control: Arc::clone(&control), channel, pid, is_own };
                let _ = report.send(Event::Arrived(id, task));
                let _ = (&*control).read(&mut [0]);
                let _ = report.send(Event::Left(id));
            });
        }
    });
}

/// A task that has failed never comes, so the wait is short.
fn await_own_tasks(
    events: &Receiver<Event>,
    report: &Sender<Event>,
    expected: usize,
    tasks: &mut BTreeMap<usize, Task>,
) {
    let mut for_later = Vec::new();
    while tasks.len() < expected {
        match events.recv_timeout(TICK) {
            Ok(Event::Arrived(id, task)) => drop(tasks.insert(id, task)),
            Ok(other) => for_later.push(other),
            Err(_) => break,
        }
    }
    for event in for_later {
        let _ = report.send(event);
    }
}

/// Each task may be bound to CPUs of its own, and the guest needs those of all. For a task that is
/// late it takes the scheduler's list, or else every CPU, which the job's cgroup then narrows.
fn take_cpus(step: &Step, tasks: &BTreeMap<usize, Task>) -> Result<()> {
    let bound: Vec<CpuSet> =
        tasks.values().filter_map(|task| sched_getaffinity(task.pid).ok()).collect();
    let is_late = bound.len() < step.tasks as usize;
    let is_needed = |cpu: &usize| {
        bound.iter().any(|cpus| cpus.is_set(*cpu) == Ok(true))
            || (is_late && step.cpus.as_ref().is_none_or(|listed| listed.contains(cpu)))
    };
    let mut cpus = CpuSet::new();
    (0..CpuSet::count()).filter(is_needed).try_for_each(|cpu| cpus.set(cpu))?;
    sched_setaffinity(Pid::from_raw(0), &cpus).context("cannot give the guest its tasks' CPUs")
}

/// Has QEMU confirm the guest's protection, pins the vCPUs, and from then on reports a pause.
pub fn take_charge(
    monitor: UnixStream,
    tee: Option<Tee>,
    pinned: &[u32],
    paused: impl FnOnce(String) + Send + 'static,
) -> Result<Settings> {
    let mut monitor = Monitor::open(monitor)?;
    tee.map_or(Ok(()), |tee| monitor.confirm_protection(tee))?;
    monitor.pin(pinned)?;
    let vcpu_type = json!(monitor.vcpu_type()?);
    let settings =
        [("vcpu_type".into(), vcpu_type), ("qemu_version".into(), json!(monitor.version))];
    thread::spawn(move || monitor.await_stop().map(paused));
    Ok(settings.into())
}

/// Describes the machine to init.
fn set_up(port: &UnixStream, boot: Boot, too_old: teesched_common::Error) -> Result<()> {
    ensure!(matches!(receive(port)?, FromInit::Hello(PROTOCOL)), too_old);
    send(port, &Boot { now: SystemTime::now(), ..boot }).context("cannot set the guest up")?;
    match receive(port)? {
        FromInit::Ready => Ok(()),
        FromInit::Failed(why) => bail!(why),
        FromInit::Hello(_) => bail!("the guest started twice"),
    }
}
