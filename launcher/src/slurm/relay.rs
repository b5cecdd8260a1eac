//! Signals for the tasks that `srun` starts inside a guest.
//!
//! `--signal` without `B:`, and `scancel --signal`, go to a job's steps only, and Slurm knows of no
//! step in a guest. So the launcher starts a real one, which runs nothing of the user's and only
//! prints each signal that it gets.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::SignalFd;
use teesched_core::files;

use super::{readable, spec};
use crate::job::Job;

pub const RELAY: &str = "relay-signals";
/// The number that a relay prints once it is listening.
pub const LISTENING: i32 = 0;
const EXIT_WAIT: Duration = Duration::from_secs(5);

/// Whether a task is this very program as a relay, which needs no guest.
pub fn is_relay(argv: &[OsString]) -> bool {
    matches!(argv, [program, word] if word == RELAY
        && std::env::current_exe().is_ok_and(|own| own.as_os_str() == program))
}

/// The step's side. It ends with its stdin.
pub fn relay() -> Result<ExitCode> {
    SigSet::all().thread_block()?;
    let (signals, stdin) = (SignalFd::new(&SigSet::all())?, io::stdin());
    writeln!(io::stdout(), "{LISTENING}")?;
    while let [false, signalled] = readable([Some(stdin.as_fd()), Some(signals.as_fd())], None)? {
        if let Some(info) = signalled.then(|| signals.read_signal()).transpose()?.flatten() {
            writeln!(io::stdout(), "{}", info.ssi_signo)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The node's own srun, with nothing of the job's but where to find the controller.
fn host_srun(job: &Job) -> Option<Command> {
    let mut commands = spec::slurm_commands(job).into_iter();
    let srun = commands.find(|p| p.ends_with("srun") && files::check_trusted(p, 0).is_ok())?;
    let settings = ["SLURM_CONF", "SLURM_CONF_SERVER"];
    let mut command = Command::new(srun);
    command
        .env_clear()
        .envs(settings.iter().filter_map(|name| Some((name, job.variable(name)?))))
        .current_dir("/");
    Some(command)
}

/// What `srun --version` prints on this node, for a Slurm job.
pub fn slurm_version(job: &Job) -> Option<Vec<u8>> {
    job.order.as_ref()?;
    let output = host_srun(job)?.arg("--version").output().ok()?;
    output.status.success().then_some(output.stdout)
}

/// The launcher's side.
pub struct Relay {
    srun: Child,
    output: ChildStdout,
}

impl Relay {
    /// `None` unless this is a batch job whose node has an srun that only root can change.
    pub fn start(job: &Job) -> Option<Self> {
        let order = job.order.as_ref().filter(|order| order.step_id.is_none())?;
        let mut command = host_srun(job)?;
        command
            .args([format!("--jobid={}", order.job_id), "--job-name=teesched-signals".into()])
            .args(["--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--gres=none", "--mpi=none"])
            .arg(std::env::current_exe().ok()?)
            .arg(RELAY)
            .process_group(0);
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut srun = command.spawn().ok()?;
        Some(Self { output: srun.stdout.take()?, srun })
    }

    /// The next signal, or `None` once the step has ended.
    pub fn next(&mut self) -> Option<i32> {
        let (mut line, mut byte) = (String::new(), [0]);
        loop {
            self.output.read_exact(&mut byte).ok()?;
            if byte != *b"\n" {
                line.push(byte[0].into());
            } else if let Ok(number) = std::mem::take(&mut line).parse() {
                return Some(number);
            }
        }
    }
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}

impl Drop for Relay {
    /// Lets the step end by itself, so that it is not recorded as cancelled.
    fn drop(&mut self) {
        drop(self.srun.stdin.take());
        let asked = Instant::now();
        while matches!(self.srun.try_wait(), Ok(None)) && asked.elapsed() < EXIT_WAIT {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = self.srun.kill();
        let _ = self.srun.wait();
    }
}
