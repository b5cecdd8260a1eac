//! The tasks that come to a keeper, and the CPUs that they bring.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use teesched_protocol::receive;

use super::rendezvous::{self, Leaving, Progress};
use crate::job::Step;

/// A task that has failed never comes, so the wait for each is short.
const PATIENCE: Duration = Duration::from_secs(1);

/// The tasks that the guest is started for.
pub type OwnTasks = Box<dyn Iterator<Item = UnixStream> + Send>;

pub struct Task {
    pub control: Arc<UnixStream>,
    /// Until the guest is given it.
    pub channel: Option<OwnedFd>,
    pid: Pid,
    /// Whether it is of the step that started the guest.
    pub is_own: bool,
}

pub enum Movement {
    Arrived(usize, Task),
    Holding,
    Left(usize, Leaving),
}

pub fn incoming(listener: UnixListener) -> impl Iterator<Item = UnixStream> {
    std::iter::repeat_with(move || listener.accept()).flatten().map(|(task, _)| task)
}

/// Reports each task that arrives, and when it leaves.
pub fn admit<E: From<Movement> + Send + 'static>(
    arrivals: impl Iterator<Item = UnixStream> + Send + 'static,
    is_own: bool,
    report: Sender<E>,
) {
    thread::spawn(move || {
        let own =
            arrivals.filter_map(|control| Some((rendezvous::peer(&control)?, Arc::new(control))));
        for (count, (pid, control)) in own.enumerate() {
            let (id, report) = (2 * count + usize::from(is_own), report.clone());
            thread::spawn(move || {
                let channel = rendezvous::take_channel(&control);
                let task = Task { control: Arc::clone(&control), channel, pid, is_own };
                let _ = report.send(Movement::Arrived(id, task).into());
                let leaving = loop {
                    match receive(&*control) {
                        Ok(Progress::Holding) => drop(report.send(Movement::Holding.into())),
                        Ok(Progress::Leaving(leaving)) => break leaving,
                        Err(_) => break Leaving::default(),
                    }
                };
                let _ = report.send(Movement::Left(id, leaving).into());
            });
        }
    });
}

/// Waits for the step's tasks, and gives this process their CPUs. What they do next is reported.
pub fn gather<E: From<Movement> + Send + 'static>(
    own: OwnTasks,
    step: Option<&Step>,
    tasks: &mut BTreeMap<usize, Task>,
    report: &Sender<E>,
) -> Result<()> {
    let (sender, movements) = mpsc::channel();
    admit(own, true, sender);
    while tasks.len() < step.map_or(1, |step| step.tasks as usize) {
        match movements.recv_timeout(PATIENCE) {
            Ok(Movement::Arrived(id, task)) => drop(tasks.insert(id, task)),
            Ok(left) => drop(report.send(left.into())),
            Err(_) => break,
        }
    }
    let report = report.clone();
    thread::spawn(move || movements.into_iter().try_for_each(|next| report.send(next.into())));
    step.filter(|step| step.tasks > 1).map_or(Ok(()), |step| take_cpus(step, tasks))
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
