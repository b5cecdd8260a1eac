//! The keeper: the process that owns a guest. It boots the guest, connects each task to it, and
//! ends it when the last *resident*, a task of the step that started it, has left.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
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
use teesched_common::site::Tee;
use teesched_common::tmpdir;
use teesched_protocol::channels::{Channels, Service, Side};
use teesched_protocol::{Boot, FromInit, PROTOCOL, receive, send};

use super::machine::Machine;
use super::meeting::{self, Notice};
use super::monitor::Monitor;
use super::process::{Devices, Qemu};
use super::{ports, spec};
use crate::job::{Company, Job};

/// The boot is timed in these, so the time for which a job is suspended does not count.
const TICK: Duration = Duration::from_secs(1);

pub type Settings = BTreeMap<String, Value>;

/// Where residents come from.
pub enum Door {
    Step(UnixListener),
    OneTask(UnixStream),
}

pub struct Keeper<'a> {
    job: &'a Job,
    machine: Machine,
    devices: Devices,
    /// Only the first of a job's guests takes visitors.
    visitors: Option<UnixListener>,
    ports: ports::Listeners,
}

struct Task {
    control: Arc<UnixStream>,
    /// Until the guest is given it.
    channel: Option<OwnedFd>,
    pid: Pid,
    is_resident: bool,
}

enum Event {
    Arrived(usize, Task),
    Left(usize),
    /// With what QEMU has said of itself, for the receipt.
    Booted(Arc<Channels>, Settings),
    /// QEMU has stopped the guest in this state, and will not go on.
    Paused(String),
    /// The guest fell silent, and QEMU may know why.
    Lost,
    Refused(anyhow::Error),
}

impl<'a> Keeper<'a> {
    pub fn prepare(job: &'a Job, machine: Machine, devices: Devices) -> Result<Self> {
        let found =
            job.company.as_ref().map(|company| meeting::gather(&company.job)).transpose()?;
        let is_first = found.as_ref().is_none_or(|(_, listener)| listener.is_some());
        let ports = ports::listen(job, is_first)?;
        let visitors = found.and_then(|(_, listener)| listener);
        Ok(Self { job, machine, devices, visitors, ports })
    }

    /// Call it before starting any thread. The new process closes `own_connection`.
    pub fn fork(self, door: Door, own_connection: UnixStream) -> Result<(Pid, UnixStream)> {
        // SAFETY: the process has one thread.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            return Ok((child, own_connection));
        }
        drop(own_connection);
        let (job, mut tasks, mut qemu) = (self.job, BTreeMap::new(), None);
        let reason = match detach(job).and_then(|()| self.keep(door, &mut tasks, &mut qemu)) {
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
        door: Door,
        tasks: &mut BTreeMap<usize, Task>,
        qemu: &mut Option<Qemu>,
    ) -> Result<()> {
        let (report, events) = mpsc::channel();
        match door {
            Door::OneTask(task) => admit([task].into_iter(), true, report.clone()),
            Door::Step(listener) => admit(incoming(listener), true, report.clone()),
        }
        let company = self.job.company.as_ref();
        await_residents(&events, &report, company.map_or(1, |c| c.tasks as usize), tasks);
        if let Some(company) = company.filter(|company| company.tasks > 1) {
            take_cpus(company, tasks)?;
        }
        if let Some(listener) = self.visitors.take() {
            admit(incoming(listener), false, report.clone());
        }
        self.machine.follow_affinity(&self.job.platform);
        let mut settings = self.machine.settings()?;
        let qemu = qemu.insert(self.boot(&report)?);

        let timeout_s = self.job.platform.qemu.boot_timeout_s(self.machine.mem_mib);
        let (mut guest, mut ticks) = (None, 0);
        loop {
            let event =
                if guest.is_some() { events.recv().ok() } else { events.recv_timeout(TICK).ok() };
            let stage = if guest.is_some() { "ended" } else { "started" };
            match event {
                Some(Event::Arrived(id, task)) => drop(tasks.insert(id, task)),
                Some(Event::Left(id)) => {
                    let farewell = Notice::Farewell(qemu.console.last_from_qemu());
                    let _ = tasks.get(&id).map(|task| send(&*task.control, &farewell));
                    // The last resident waits for the guest's end, and so stays on the list.
                    let residents = tasks.iter().filter(|(_, task)| task.is_resident);
                    if residents.map(|(resident, _)| *resident).eq([id]) {
                        return Ok(());
                    }
                    tasks.remove(&id).map(|task| task.control.shutdown(Shutdown::Both));
                }
                Some(Event::Booted(channels, of_qemu)) => {
                    settings.extend(of_qemu);
                    ports::serve(std::mem::take(&mut self.ports), &channels);
                    guest = Some(channels);
                }
                Some(Event::Lost) => {
                    return Err(qemu.explain(&format!("the guest stopped before the job {stage}")));
                }
                Some(Event::Paused(why)) => {
                    let fault = format!("QEMU stopped the guest ({why}) before the job {stage}");
                    return Err(qemu.explain(&fault));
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

    /// Starts QEMU, and a thread that talks to its guest.
    fn boot(&self, report: &Sender<Event>) -> Result<Qemu> {
        let ((port, port_end), (monitor, monitor_end)) = (UnixStream::pair()?, UnixStream::pair()?);
        let (boot, reporter) = (spec::boot(self.job, &self.machine)?, report.clone());
        let stopped = move || drop(reporter.send(Event::Lost));
        let ends = [port_end, monitor_end];
        let qemu = Qemu::start(&self.machine, Some(&boot), ends, &self.devices, stopped.clone())?;

        let (tee, report) = (self.machine.runtime.tee, report.clone());
        let too_old = self.machine.runtime.image.remedy("is from another version of teesched");
        let answer = self.job.stand_ins.answer.clone();
        let (pinned, watcher) = (self.machine.vcpus.pinned.clone(), report.clone());
        let start = move |port: &UnixStream| {
            let paused = move |state| drop(watcher.send(Event::Paused(state)));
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
        Ok(qemu)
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

fn incoming(listener: UnixListener) -> impl Iterator<Item = UnixStream> {
    std::iter::repeat_with(move || listener.accept()).flatten().map(|(task, _)| task)
}

/// Reports each task that arrives, and when it leaves.
fn admit(
    arrivals: impl Iterator<Item = UnixStream> + Send + 'static,
    is_resident: bool,
    report: Sender<Event>,
) {
    thread::spawn(move || {
        let own =
            arrivals.filter_map(|control| Some((meeting::peer(&control)?, Arc::new(control))));
        for (count, (pid, control)) in own.enumerate() {
            let (id, report) = (2 * count + usize::from(is_resident), report.clone());
            thread::spawn(move || {
                let channel = meeting::take_channel(&control);
                let task = Task { control: Arc::clone(&control), channel, pid, is_resident };
                let _ = report.send(Event::Arrived(id, task));
                let _ = (&*control).read(&mut [0]);
                let _ = report.send(Event::Left(id));
            });
        }
    });
}

/// A task that has failed never comes, so the wait is short.
fn await_residents(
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
fn take_cpus(company: &Company, tasks: &BTreeMap<usize, Task>) -> Result<()> {
    let bound: Vec<CpuSet> =
        tasks.values().filter_map(|task| sched_getaffinity(task.pid).ok()).collect();
    let is_late = bound.len() < company.tasks as usize;
    let is_needed = |cpu: &usize| {
        bound.iter().any(|cpus| cpus.is_set(*cpu) == Ok(true))
            || (is_late && company.cpus.as_ref().is_none_or(|listed| listed.contains(cpu)))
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
fn set_up(port: &UnixStream, boot: Boot, too_old: String) -> Result<()> {
    ensure!(matches!(receive(port)?, FromInit::Hello(PROTOCOL)), too_old);
    send(port, &Boot { now: SystemTime::now(), ..boot }).context("cannot set the guest up")?;
    match receive(port)? {
        FromInit::Ready => Ok(()),
        FromInit::Failed(why) => bail!(why),
        FromInit::Hello(_) => bail!("the guest started twice"),
    }
}
