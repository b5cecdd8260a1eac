//! The keeper: the process that owns a guest. It boots the guest, connects each task to it, and
//! ends it when the last task of the step that started it has left, here and in any linked guests.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::signal::SigSet;
use nix::unistd::{self, ForkResult, Pid};
use serde_json::json;
use teesched_common::receipt::Roster;
use teesched_common::site::QemuSettings;
use teesched_common::tmpdir;
use teesched_image::{Image, OTHER_VERSION};
use teesched_protocol::channels::{Channels, Service, Side};
use teesched_protocol::{Nodes, StepsEnded, receive, send};

use super::boot::{Settings, set_up, take_charge};
use super::ending::Ending;
use super::machine::Device;
use super::process::{DeviceFiles, Qemu};
use super::rendezvous::{self, Leaving, Notice, Parting, Ready};
use super::runtime::Runtime;
use super::tasks::{self, Movement, OwnTasks, Task};
use super::{ordinary, ports, spec, virtiofs};
use crate::job::{Job, Step};
use crate::link::{Link, Lost, Meeting, News, Part};

/// The boot is timed in these, so the time for which a job is suspended does not count.
const TICK: Duration = Duration::from_secs(1);

pub struct Keeper<'a> {
    job: &'a Job,
    runtime: Runtime,
    image: Image,
    devices: DeviceFiles,
    /// Only the first of a job's guests takes the tasks of other steps.
    other_steps: Option<UnixListener>,
    ports: ports::Listeners,
}

enum Event {
    Task(Movement),
    /// With what QEMU has said of itself, for the receipt.
    Booted(Arc<Channels>, Settings, Option<Roster>),
    Linked(News),
    StepsEnded(StepsEnded),
    /// The guest fell silent, or QEMU stopped it and will not go on. QEMU may know why.
    Lost(String),
    Refused(anyhow::Error),
}

impl From<Movement> for Event {
    fn from(movement: Movement) -> Self {
        Self::Task(movement)
    }
}

/// What must be seen to however the guest ends.
#[derive(Default)]
struct Kept {
    /// Those that are still waiting.
    tasks: BTreeMap<usize, Task>,
    qemu: Option<Qemu>,
    link: Option<Arc<Link>>,
    last_words: Option<Box<dyn FnOnce() -> Vec<String>>>,
}

impl<'a> Keeper<'a> {
    pub fn prepare(job: &'a Job, runtime: Runtime, devices: DeviceFiles) -> Result<Self> {
        let image = runtime.image.clone()?;
        let found = job.step.as_ref().map(|step| rendezvous::connect_or_listen(&step.job_socket));
        let found = found.transpose()?;
        let is_first = found.as_ref().is_none_or(|(_, listener)| listener.is_some());
        let is_invited =
            |step: &Step| step.link.as_ref().is_some_and(|part| !matches!(part, Part::First(_)));
        let serves_ports = !job.step.as_ref().is_some_and(is_invited);
        let ports = if serves_ports { ports::listen(job, is_first)? } else { Vec::new() };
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
        let (job, mut kept) = (self.job, Kept::default());
        let ended = detach(job).and_then(|()| self.keep(own, &mut kept));
        // Freeing a large guest takes long, and its tasks can write their receipts meanwhile.
        kept.qemu.as_mut().map(Qemu::kill);
        let reason = match (&ended, &kept.link) {
            (Ok(()), _) => "the guest that this step joined has ended".into(),
            (Err(error), None) => format!("{error:#}"),
            (Err(error), Some(link)) => {
                let own = || Lost {
                    node: link.nodes.list[link.nodes.own].name.clone(),
                    why: format!("{error:#}"),
                };
                let lost = error.downcast_ref().cloned().unwrap_or_else(own);
                link.tell_lost(&lost);
                lost.to_string()
            }
        };
        kept.tell(&Notice::Failed(reason));
        drop(kept.qemu.take());
        // The job must not end before the other nodes have written their receipts.
        if let Some(last_words) = kept.last_words.take().filter(|_| ended.is_ok()) {
            kept.tell(&Notice::Said(last_words()));
        }
        // Its launcher may have been killed.
        let _ = job.own_tmpdir.as_deref().map(tmpdir::remove);
        // SAFETY: it takes a plain integer. What the launcher owns must not be dropped here.
        unsafe { libc::_exit(0) }
    }

    fn keep(mut self, own: OwnTasks, kept: &mut Kept) -> Result<()> {
        let (report, events) = mpsc::channel();
        tasks::gather(own, self.job.step.as_ref(), &mut kept.tasks, &report)?;
        if let Some(listener) = self.other_steps.take() {
            tasks::admit(tasks::incoming(listener), false, report.clone());
        }
        let link_end = self.meet(kept, &report)?;
        let (started, mut settings) = self.boot(kept.link.clone().zip(link_end), &report)?;
        let Kept { tasks, qemu, link, .. } = kept;
        let (qemu, link) = (qemu.insert(started), link.as_deref());

        let timeout_s =
            self.job.platform.qemu.boot_timeout_s(QemuSettings::guest_mib(self.job.mem_mib));
        let (mut guest, mut ticks, mut ending) = (None, 0, Ending::default());
        let steps = loop {
            let event =
                if guest.is_some() { events.recv().ok() } else { events.recv_timeout(TICK).ok() };
            let stage = if guest.is_some() { "ended" } else { "started" };
            match event {
                Some(Event::Task(Movement::Arrived(id, task))) => drop(tasks.insert(id, task)),
                Some(Event::Task(Movement::Holding)) => link.map_or((), Link::tell_ready),
                Some(Event::Task(Movement::Left(id, leaving))) => {
                    if ending.take_leave(tasks, id, &leaving, qemu) {
                        if guest.is_none() {
                            let _ = send(&*tasks[&id].control, &Notice::Left(Parting::default()));
                            bail!("its task ended while it booted");
                        }
                        if self.job.holds && !ending.has_script_ended(link) {
                            bail!(why_not_held(leaving));
                        }
                        link.inspect(|link| link.tell_done(ending.leaving.out_of_memory));
                    }
                }
                Some(Event::Booted(channels, of_qemu, roster)) => {
                    settings.extend(of_qemu);
                    ports::serve(std::mem::take(&mut self.ports), &channels);
                    guest =
                        Some((channels, Ready { settings: json!(settings).to_string(), roster }));
                }
                Some(Event::Linked(News::Done { place, out_of_memory })) => {
                    ending.done.insert(place, out_of_memory);
                }
                Some(Event::Linked(News::Lost(lost))) => return Err(lost.into()),
                Some(Event::StepsEnded(steps)) => break steps,
                Some(Event::Lost(how)) => {
                    return Err(qemu.explain(&format!("{how} before the job {stage}")));
                }
                Some(Event::Refused(error)) => return Err(error),
                None if ticks + 1 < timeout_s => ticks += 1,
                None => {
                    let late = format!(
                        "the guest did not boot within {timeout_s} s (`qemu.boot_timeout_s`)"
                    );
                    // One that has booted waits for the others.
                    let other = link.and_then(Link::awaited);
                    let blame = |node| Lost { node, why: late.clone() }.into();
                    return Err(other.map_or_else(|| qemu.explain(&late), blame));
                }
            }
            let Some((guest, ready)) = &guest else { continue };
            let is_released = self.job.holds && ending.has_script_ended(link);
            for task in tasks.values_mut() {
                if let Some(channel) = task.channel.take() {
                    guest.connect(Service::Task, channel);
                    let _ = send(&*task.control, &Notice::Ready(ready.clone()));
                }
                if is_released && task.is_own && ending.last.is_none() {
                    let _ = send(&*task.control, &Notice::Finish);
                }
            }
            if ending.is_due(link) {
                if link.is_none() && !ending.leaving.had_steps {
                    break StepsEnded::default();
                }
                if !std::mem::replace(&mut ending.asked_to_end_steps, true) {
                    end_steps(guest, report.clone())?;
                }
            }
        };
        let (last_messages, out_of_memory) =
            (qemu.console.last_from_qemu(), ending.short_of_memory(link));
        let parting = Parting { last_messages, steps, out_of_memory };
        let _ = ending.last.map(|id| send(&*tasks[&id].control, &Notice::Left(parting)));
        Ok(())
    }

    /// Links this keeper to those on the step's other nodes, if it has any. Returns QEMU's socket.
    fn meet(&self, kept: &mut Kept, report: &Sender<Event>) -> Result<Option<UnixStream>> {
        let Some(part) = self.job.step.as_ref().and_then(|step| step.link.as_ref()) else {
            return Ok(None);
        };
        let mut meeting = Meeting::hold(part, spec::node(self.job)?)?;
        kept.last_words = Some(Box::new(meeting.last_words()));
        let ((ours, theirs), report) = (UnixStream::pair()?, report.clone());
        let hear = move |news| drop(report.send(Event::Linked(news)));
        kept.link = Some(Link::start(meeting.nodes, meeting.connections, ours, hear)?.into());
        Ok(Some(theirs))
    }

    /// Starts QEMU, and a thread that talks to its guest. Also returns the machine's settings.
    fn boot(
        &self,
        link: Option<(Arc<Link>, UnixStream)>,
        report: &Sender<Event>,
    ) -> Result<(Qemu, Settings)> {
        let Self { job, runtime, image, devices, .. } = self;
        let ((port, port_end), (monitor, monitor_end)) = (UnixStream::pair()?, UnixStream::pair()?);
        let (link, link_end) = link.unzip();
        let nodes = match &link {
            Some(link) => link.nodes.clone(),
            None => Nodes { list: vec![spec::node(job)?], own: 0, first: 0 },
        };
        let card =
            link_end.as_ref().map(|end| Device::Link { socket: end.as_raw_fd(), place: nodes.own });
        let (boot, reporter) = (spec::boot(job, nodes)?, report.clone());
        let (server, files) = virtiofs::server(&boot, QemuSettings::guest_mib(job.mem_mib))?;
        let machine = ordinary::machine(job, runtime, image, files.as_raw_fd(), card);
        let mut settings = machine.settings()?;
        settings.insert("image".into(), json!(image.manifest));
        settings.insert("image_dir".into(), json!(image.folder.to_string_lossy()));
        let stopped = move || drop(reporter.send(Event::Lost("the guest stopped".into())));
        let qemu =
            Qemu::start(&machine, Some(server), [port_end, monitor_end], devices, stopped.clone())?;

        let (tee, report, too_old) = (machine.tee, report.clone(), image.fault(OTHER_VERSION));
        let answer = job.scheduler.answer.clone();
        let (pinned, watcher, holds) = (machine.vcpus.pinned, report.clone(), job.holds);
        let start = move |port: &UnixStream| -> Result<_> {
            let lost = |state| Event::Lost(format!("QEMU stopped the guest ({state})"));
            let paused = move |state| drop(watcher.send(lost(state)));
            let settings = take_charge(monitor, tee, &pinned, paused)?;
            set_up(port, boot, link.as_deref(), too_old)?;
            // A guest that a task holds is ready once that task has started.
            if let Some(link) = link.as_ref().filter(|_| !holds) {
                link.tell_ready();
                link.await_others();
            }
            Ok((settings, link.map(|link| link.roster())))
        };
        thread::spawn(move || match start(&port) {
            Err(error) if error.is::<io::Error>() => stopped(),
            Err(error) => drop(report.send(Event::Refused(error))),
            Ok((settings, roster)) => {
                let channels = Channels::new(port, Side::Host);
                let _ = report.send(Event::Booted(Arc::clone(&channels), settings, roster));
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

impl Kept {
    fn tell(&self, notice: &Notice) {
        for task in self.tasks.values() {
            let _ = send(&*task.control, notice);
        }
    }
}

fn why_not_held(Leaving { failure, out_of_memory, .. }: Leaving) -> String {
    let remedy = if out_of_memory { "raise --mem" } else { "submit the job again" };
    failure.unwrap_or_else(|| format!("its task of the step teesched-guests was ended; {remedy}"))
}

/// If the guest is lost meanwhile, that is reported in place of its answer.
fn end_steps(guest: &Arc<Channels>, report: Sender<Event>) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    guest.connect(Service::EndSteps, theirs);
    thread::spawn(move || receive(ours).map(|steps| report.send(Event::StepsEnded(steps))));
    Ok(())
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
