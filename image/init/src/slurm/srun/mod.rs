//! `srun` inside a guest: the step's tasks run here, so they never leave the TEE.

mod io;
mod multi_prog;
mod options;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{Flock, FlockArg};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use teesched_common::process::which;

use self::options::Options;
use crate::environment;
use crate::steps::{self, STATE};
use crate::task::processes::BROADCAST;

/// Slurm's default `KillWait`: the time from SIGTERM to SIGKILL.
const KILL_WAIT: Duration = Duration::from_secs(30);

struct Step {
    id: u32,
    tasks: u32,
    options: Options,
}

pub fn run() -> Result<ExitCode> {
    let options = Options::read()?;
    let tasks = options
        .ntasks
        .or(options.ntasks_per_node)
        .or_else(|| variable("SLURM_NTASKS"))
        .or_else(|| variable("SLURM_NTASKS_PER_NODE"))
        .unwrap_or(1)
        .max(1);
    let _cpus = reserve_cpus(&options, tasks)?;
    let commands = commands(&options, tasks)?;
    let caught: SigSet = SigSet::all().iter().filter(|s| *s != Signal::SIGPIPE).collect();
    let id = steps::begin()?;
    caught.thread_block()?;
    let signals = SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC)?;
    let step = Step { id, tasks, options };

    io::truncate_outputs(&step)?;
    let (mut children, mut gatherers) = (Vec::new(), Vec::new());
    for (task, words) in (0..).zip(&commands) {
        let mut command = task_command(&step, task, words);
        gatherers.extend(io::connect(&step, task, &mut command)?);
        let program = words[0].to_string_lossy();
        children.push(command.spawn().with_context(|| format!("cannot run {program}"))?);
    }
    io::broadcast(children.iter_mut().filter_map(|child| child.stdin.take()).collect());
    let statuses = wait(&step, &mut children, &signals)?;
    let written: Vec<_> = gatherers.into_iter().filter_map(|thread| thread.join().ok()).collect();
    let code = report(&step, &statuses);
    written.into_iter().collect::<Result<(), _>>().context("some of the step's output was lost")?;
    Ok(code)
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// Each task's program and arguments.
fn commands(options: &Options, tasks: u32) -> Result<Vec<Vec<OsString>>> {
    if !options.multi_prog {
        return Ok(vec![options.command.clone(); tasks as usize]);
    }
    let (file, shared) = (Path::new(&options.command[0]), &options.command[1..]);
    let read = || {
        let text = std::fs::read_to_string(file)?;
        (0..tasks).map(|task| multi_prog::command(&text, task, shared)).collect::<Result<_>>()
    };
    read().with_context(|| format!("--multi-prog {}", file.display()))
}

/// Waits until enough CPUs are free, as Slurm makes steps do. They are held until exit.
fn reserve_cpus(options: &Options, tasks: u32) -> Result<Vec<Flock<File>>> {
    // SAFETY: it takes a plain integer.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
    let per_task = options.cpus_per_task.or_else(|| variable("SRUN_CPUS_PER_TASK")).unwrap_or(1);
    let wanted = tasks as usize * per_task as usize;
    if wanted > cpus && !options.overcommit && variable::<String>("SLURM_OVERCOMMIT").is_none() {
        bail!("the step wants {wanted} CPUs and the job has {cpus}; ask for more, or --overcommit");
    }
    options.check_memory(wanted as u64)?;
    let wanted = if options.overlap { 0 } else { wanted.min(cpus) };
    let lock =
        |name: String, how| Flock::lock(File::create(Path::new(STATE).join(name)).ok()?, how).ok();
    let (began, patience_s) = (Instant::now(), options.immediate.map(u64::from));
    let queues = wanted > 0 && patience_s.is_none();
    let _turn = queues.then(|| lock("turn".into(), FlockArg::LockExclusive));
    loop {
        let free =
            (0..cpus).filter_map(|n| lock(format!("cpu{n}"), FlockArg::LockExclusiveNonblock));
        let held: Vec<_> = free.take(wanted).collect();
        if held.len() == wanted {
            return Ok(held);
        }
        drop(held);
        if patience_s.is_some_and(|seconds| began.elapsed().as_secs() >= seconds) {
            bail!("other steps have the job's CPUs; wait for them, or leave out --immediate");
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn task_command(step: &Step, task: u32, words: &[OsString]) -> Command {
    let options = &step.options;
    let name = Path::new(&words[0]);
    let folder = options.chdir.as_deref().unwrap_or(Path::new("."));
    // Slurm looks in the working directory too, after PATH.
    let on_path = which(name, std::env::var_os("PATH").as_deref(), "".as_ref());
    let program = on_path.filter(|_| name.components().count() == 1);
    let mut command = Command::new(program.unwrap_or_else(|| Path::new(".").join(name)));
    command.args(&words[1..]).current_dir(folder);
    environment::give(&mut command, task_environment(step, task).into_iter().collect());
    // A task in a group of its own could not read from a terminal.
    if !std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        command.process_group(0);
    }
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
    command
}

fn task_environment(step: &Step, task: u32) -> BTreeMap<OsString, OsString> {
    let options = &step.options;
    let mut env = std::env::vars_os().collect();
    if let Some(list) = options.export.clone().or_else(|| std::env::var_os("SLURM_EXPORT_ENV")) {
        export(&mut env, &list);
    }
    let node: String = variable("SLURM_JOB_NODELIST").unwrap_or_else(|| "localhost".into());
    let ranks: Vec<String> = (0..step.tasks).map(|rank| rank.to_string()).collect();
    let counts = if options.preserve_env {
        "STEP_NUM_TASKS STEP_TASKS_PER_NODE"
    } else {
        "STEP_NUM_TASKS STEP_TASKS_PER_NODE NTASKS NPROCS TASKS_PER_NODE"
    };
    for (names, value) in [
        ("PROCID LOCALID", task.to_string()),
        (counts, step.tasks.to_string()),
        ("STEP_ID STEPID", step.id.to_string()),
        ("NNODES STEP_NUM_NODES", "1".into()),
        ("NODEID", "0".into()),
        ("STEP_NODELIST", node),
        ("GTIDS", ranks.join(",")),
    ] {
        env.extend(names.split(' ').map(|name| (format!("SLURM_{name}").into(), (&value).into())));
    }
    let cpus = options.cpus_per_task.map(|cpus| cpus.to_string().into());
    env.extend(cpus.map(|cpus| ("SLURM_CPUS_PER_TASK".into(), cpus)));
    env.extend(options.job_name.clone().map(|name| ("SLURM_JOB_NAME".into(), name)));
    env
}

/// Applies `--export=[ALL,]NAME[=VALUE],...` or `--export=NONE`.
fn export(env: &mut BTreeMap<OsString, OsString>, list: &OsStr) {
    let items: Vec<&[u8]> = list.as_bytes().split(|byte| *byte == b',').collect();
    if !items.iter().any(|item| item.eq_ignore_ascii_case(b"ALL")) {
        let kept = |name: &[u8]| {
            name.starts_with(b"SLURM") || name.starts_with(b"TEESCHED_") || items.contains(&name)
        };
        env.retain(|name, _| kept(name.as_bytes()));
    }
    for item in items {
        if let Some(at) = item.iter().position(|byte| *byte == b'=') {
            let [name, value] = [&item[..at], &item[at + 1..]].map(OsStr::from_bytes);
            env.insert(name.into(), value.into());
        }
    }
}

/// Waits for every task, passes signals on, and keeps to `--time` and `--wait`.
fn wait(step: &Step, children: &mut [Child], signals: &SignalFd) -> Result<Vec<ExitStatus>> {
    let strict = step.options.kill_on_bad_exit.or_else(|| variable("SLURM_KILL_BAD_EXIT"));
    let after = |seconds: u64| Instant::now() + Duration::from_secs(seconds);
    let mut time_limit =
        step.options.time.filter(|limit| *limit > 0).map(|limit| after(60 * limit));
    let mut wait_s = step.options.wait.filter(|seconds| *seconds > 0);
    let mut kill_at: Option<Instant> = None;
    loop {
        let statuses = children.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
        let failed = statuses.iter().flatten().any(|status| !status.success());
        if let Some(seconds) = wait_s.take_if(|_| statuses.iter().any(Option::is_some)) {
            kill_at = kill_at.into_iter().chain([after(seconds.into())]).min();
        }
        if let Some(all) = statuses.into_iter().collect() {
            // Slurm ends whatever a finished step leaves running.
            signal_tasks(children, libc::SIGKILL);
            return Ok(all);
        }
        if failed && strict.is_some_and(|on| on != 0) {
            signal_tasks(children, libc::SIGKILL);
        }
        let now = Instant::now();
        if time_limit.take_if(|limit| *limit <= now).is_some() {
            let job: String = variable("SLURM_JOB_ID").unwrap_or_default();
            eprintln!("srun: error: *** STEP {job}.{} CANCELLED DUE TO TIME LIMIT ***", step.id);
            signal_tasks(children, libc::SIGTERM);
            kill_at = kill_at.into_iter().chain([now + KILL_WAIT]).min();
        }
        if kill_at.take_if(|due| *due <= now).is_some() {
            signal_tasks(children, libc::SIGKILL);
        }
        let left = time_limit.into_iter().chain(kill_at).min().map(|due| due - now);
        let timeout =
            left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        if !matches!(poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], timeout), Ok(1)) {
            continue;
        }
        let Some(info) = signals.read_signal()? else { continue };
        let reached_tasks = info.ssi_code == libc::SI_KERNEL
            || (info.ssi_code == libc::SI_QUEUE && info.ssi_ptr == BROADCAST as u64);
        let number = info.ssi_signo as i32;
        if number != libc::SIGCHLD && !reached_tasks {
            signal_tasks(children, number);
        }
    }
}

fn signal_tasks(children: &mut [Child], number: i32) {
    for child in children {
        let pid = child.id() as i32;
        // SAFETY: both take plain integers, and a task's own id is used only while it is unreaped.
        unsafe {
            if libc::killpg(pid, number) < 0 && matches!(child.try_wait(), Ok(None)) {
                libc::kill(pid, number);
            }
        }
    }
}

/// Names the tasks that failed and returns the highest exit code, as Slurm's srun does.
fn report(step: &Step, statuses: &[ExitStatus]) -> ExitCode {
    let node: String = variable("SLURMD_NODENAME").unwrap_or_else(|| "localhost".into());
    let mut highest = 0;
    for (task, status) in statuses.iter().enumerate().filter(|(_, status)| !status.success()) {
        let (code, how) = if let Some(signal) = status.signal() {
            // SAFETY: strsignal returns a C string for any number.
            let name = unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) };
            (128 + signal, name.to_string_lossy().into_owned())
        } else {
            let code = status.code().unwrap_or(1);
            (code, format!("Exited with exit code {code}"))
        };
        if !step.options.quiet {
            // One write, so that the script's own output cannot land inside the line.
            let line = format!("srun: error: {node}: task {task}: {how}\n");
            eprint!("{line}");
        }
        highest = highest.max(code);
    }
    ExitCode::from(highest as u8)
}
