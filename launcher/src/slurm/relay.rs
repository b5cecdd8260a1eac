//! Signals for the tasks that `srun` starts inside a guest.
//!
//! `--signal` without `B:`, and `scancel --signal`, go to a job's steps only, and Slurm knows of no
//! step in a guest. So the launcher starts a real one, which runs nothing of the user's and only
//! prints each signal that it gets.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, ChildStdout, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::SignalFd;

use super::commands::Commands;
use crate::job::{LISTENING, StepSignals};
use crate::process::readable;

pub const RELAY: &str = "relay-signals";
const EXIT_WAIT: Duration = Duration::from_secs(5);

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

/// The launcher's side.
pub struct Relay {
    srun: Child,
    output: ChildStdout,
}

impl Relay {
    /// `None` unless the node has an srun that only root can change.
    pub fn start(commands: &Commands, job_id: u32) -> Option<Self> {
        let mut command = commands.own_step(job_id, "teesched-signals", 1).ok()?;
        command.arg(std::env::current_exe().ok()?).arg(RELAY);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut srun = command.spawn().ok()?;
        Some(Self { output: srun.stdout.take()?, srun })
    }
}

impl StepSignals for Relay {
    fn next(&mut self) -> Option<i32> {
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
