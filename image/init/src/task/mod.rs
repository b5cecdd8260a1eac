//! A task's supervisor: runs it as its user, and passes on what its launcher says meanwhile.

mod pmi;
mod signals;
mod streams;
mod usage;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail};
use teesched_protocol::{Audience, End, Streams, Task, ToGuest, ToHost, receive};

use self::streams::{Connected, Ends};
use crate::account::{OOM_SCORE, as_user};
use crate::link::Place;
use crate::{attest, environment, files, mpi, network, processes, steps, system};

/// A supervisor's line to its task's launcher.
type Link = teesched_protocol::Link<ToHost>;

/// How long the likes of `exec > >(tee log)` get to finish once the task's first process has ended.
const DRAIN: Duration = Duration::from_secs(2);

pub fn supervise() -> Result<ExitCode> {
    let link = &*Box::leak(Box::new(Link::new(io::stdin().as_fd().try_clone_to_owned()?)));
    let ToGuest::Task(mut task) = receive(&link.socket)? else {
        bail!("the launcher sent no task")
    };
    let end = run(&mut task, link);
    link.send(&end.map_or_else(|error| ToHost::Failed(format!("{error:#}")), ToHost::Finished));
    Ok(ExitCode::SUCCESS)
}

/// Returns once all of the task's output has been sent, and its files written.
fn run(task: &mut Task, link: &'static Link) -> Result<End> {
    nix::sys::prctl::set_child_subreaper(true)?;
    fs::write(OOM_SCORE, "-1000")?;
    let place = Place::read()?;
    let report =
        task.attest.as_ref().map(|ask| attest::report(&ask.driver, &place.bind(&ask.report_data)));
    let report = report.map(|report| report.map_err(|e| format!("{e:#}")));
    if let Some(Err(why)) = report.as_ref().filter(|_| task.needs_report) {
        bail!(
            "the job's level needs attestation, but {why}; ask your administrator to run `teesched doctor --try` on this node"
        );
    }
    let (oom_kills, failed_connections) = (system::oom_kills(), network::failures());
    let announce = || steps::gate::listen(task.uid, || link.send(&ToHost::StepStarting));
    let steps =
        task.announce_steps.then(announce).transpose().context("cannot prepare for srun")?;
    let Connected { job, ends, pumps } = streams::connect(task, link)?;
    if place.nodes.are_linked() {
        mpi::set_for_link(&mut task.env);
        crate::link::rename_tmpdir(&mut task.env);
    }
    let (pmi, inherited) = pmi::forward(task, link).context("cannot prepare for MPI")?.unzip();
    usage::watch();
    let leader = start(task, job).with_context(|| {
        format!(
            "cannot start {} in {} in the guest; check its #! line, and that both can be reached",
            task.program.to_string_lossy(),
            task.cwd.to_string_lossy()
        )
    })?;
    drop(inherited);
    link.send(&ToHost::Started);
    let signal = signals::sender(leader, task.signals_steps);
    thread::spawn(move || handle_messages(link, signal, &ends, steps.as_ref(), pmi.as_ref()));

    let status = system::wait_for(leader)?;
    let ended = Instant::now();
    while ended.elapsed() < DRAIN && !pumps.iter().all(thread::JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(1));
    }
    processes::end_all();
    for pump in pumps {
        let _ = pump.join();
    }
    files::flush();
    let (cpu_ms, peak_memory_kib) = usage::total()?;
    Ok(End {
        status,
        cpu_ms,
        peak_memory_kib,
        oom_kills: system::oom_kills() - oom_kills,
        failed_connections: if status == 0 { 0 } else { network::failures() - failed_connections },
        had_steps: steps::have_run(),
        report,
    })
}

fn start(task: &Task, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<i32> {
    let mut command = as_user(task, &task.program, matches!(task.streams, Streams::Terminal(_)))?;
    command.arg0(&task.argv[0]).args(&task.argv[1..]);
    environment::give(&mut command, [login_environment(task)?, task.env.clone()].concat());
    Ok(command.stdin(stdin).stdout(stdout).stderr(stderr).spawn()?.id() as i32)
}

/// What Slurm's `--get-user-env` would have found on the node.
fn login_environment(task: &Task) -> io::Result<Vec<(OsString, OsString)>> {
    let Some((shell, env)) = &task.login else { return Ok(Vec::new()) };
    let mut command = as_user(task, shell, false)?;
    command.arg0("-sh").args(["-c", r"printf '\0'; exec env -0"]);
    environment::give(&mut command, env.clone());
    let variable = |entry: &[u8]| {
        let at = entry.iter().position(|byte| *byte == b'=')?;
        Some([&entry[..at], &entry[at + 1..]].map(|part| OsStr::from_bytes(part).into()).into())
    };
    // What comes first is whatever the user's profile printed.
    Ok(command.output()?.stdout.split(|byte| *byte == 0).skip(1).filter_map(variable).collect())
}

fn handle_messages(
    link: &Link,
    signal: impl Fn(i32, Audience),
    ends: &Ends,
    steps: Option<&Sender<()>>,
    pmi: Option<&UnixStream>,
) {
    while let Ok(message) = receive(&link.socket) {
        match message {
            ToGuest::Input(bytes) => ends.input(bytes),
            ToGuest::Signal(number, audience) => signal(number, audience),
            ToGuest::Closed(stream) => streams::close(stream),
            ToGuest::Resize(window) => ends.resize(window),
            ToGuest::StepMayStart => drop(steps.map(|steps| steps.send(()))),
            ToGuest::Pmi(bytes) => drop(pmi.map(|mut pmi| pmi.write_all(&bytes))),
            ToGuest::Task(_) => {}
        }
    }
    // The launcher has been killed, as the task would have been.
    signal(libc::SIGKILL, Audience::All);
}
