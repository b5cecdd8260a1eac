//! `--probe`: what only further runs of the command can show.

mod ratio;
mod trace;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use libc::{PR_GET_SPECULATION_CTRL, PR_SET_SPECULATION_CTRL};
use libc::{PR_SPEC_DISABLE, PR_SPEC_ENABLE, PR_SPEC_PRCTL, PR_SPEC_STORE_BYPASS};
use nix::errno::Errno;
use nix::unistd::{Whence, dup2_stderr, dup2_stdout, lseek};
use teesched_common::process::shell_code;
use teesched_common::profile::{Probe, Profile, Source, rounded};

use crate::child::{Command, Held};
use crate::procfs::Io;
use crate::run::{Losses, add_calls};
use crate::signals::Relay;
use crate::tree::Tree;

fn speculation_control(request: libc::c_int, setting: u32) -> nix::Result<u32> {
    let (kind, setting) = (PR_SPEC_STORE_BYPASS as usize, setting as usize);
    // SAFETY: these requests take no pointers.
    Ok(Errno::result(unsafe { libc::prctl(request, kind, setting, 0_usize, 0_usize) })? as u32)
}

/// Why a run with the bypass disabled cannot be compared with an ordinary one, if it cannot.
fn ssbd_obstacle() -> Option<&'static str> {
    match speculation_control(PR_GET_SPECULATION_CTRL, 0) {
        Ok(state) if state == PR_SPEC_PRCTL | PR_SPEC_ENABLE => None,
        Ok(0) => Some("this CPU has no speculative store bypass to disable"),
        Ok(PR_SPEC_ENABLE) | Err(_) => Some("this kernel cannot disable speculative store bypass"),
        Ok(_) => Some("speculative store bypass is disabled here already"),
    }
}

pub struct Plan {
    ssbd_obstacle: Option<&'static str>,
    trace: bool,
    /// Where standard input stood before the first run, if it can be rewound.
    input_offset: Option<i64>,
}

impl Plan {
    pub fn new(calls_are_counted: bool) -> Self {
        Self {
            ssbd_obstacle: ssbd_obstacle(),
            trace: !calls_are_counted,
            input_offset: lseek(io::stdin(), 0, Whence::SeekCur).ok(),
        }
    }

    pub fn announcement(&self) -> String {
        let timed = if self.ssbd_obstacle.is_none() { 2 * ratio::MAX_PAIRS } else { 0 };
        match (1 + timed + usize::from(self.trace), self.ssbd_obstacle) {
            (1, Some(why)) => format!(
                "--probe would run the command more than once, but {why} and one run counts the system calls"
            ),
            (runs, _) => format!(
                "--probe runs the command more than once (at most {runs} times); only the first run's output is shown"
            ),
        }
    }

    /// Repeats the run that `profile` describes, and adds to it what the repeats show.
    pub fn carry_out(
        &self,
        command: &Command,
        relay: &mut Relay,
        profile: &mut Profile,
        losses: &mut Losses,
    ) {
        let first = profile.clone();
        let mut repeats =
            Repeats { command, relay, first: &first, input_offset: self.input_offset };
        let ratio = match self.ssbd_obstacle {
            Some(why) => Err(anyhow::anyhow!(why)),
            None => ratio::estimate(&mut repeats, first.elapsed_s.unwrap_or(1.0)),
        };
        match ratio {
            Ok(Probe { ssbd_ratio, noise }) => {
                profile.probe =
                    Some(Probe { ssbd_ratio: ssbd_ratio.map(rounded), noise: noise.map(rounded) });
                profile.credit(&["probe"], &Source::exact("repeated runs"));
            }
            Err(why) => {
                profile.probe = Some(Probe::default());
                losses.ssbd_ratio = Some(why.to_string());
            }
        }
        if self.trace {
            let counted = repeats.repeat(false, trace::count);
            losses.exact_calls = counted
                .map(|calls| add_calls(profile, calls, "ptrace"))
                .err()
                .map(|why| why.to_string());
        }
    }
}

struct Repeats<'a> {
    command: &'a Command,
    relay: &'a mut Relay,
    first: &'a Profile,
    input_offset: Option<i64>,
}

impl Repeats<'_> {
    /// Has `run` take the command to its end, and checks that it did the first run's work again.
    fn repeat<T>(
        &mut self,
        bypass_disabled: bool,
        run: impl FnOnce(Held, &mut Relay) -> Result<(T, ExitStatus)>,
    ) -> Result<T> {
        ensure!(!self.first.partial && self.relay.interrupted.is_none(), "the run was interrupted");
        if let Some(offset) = self.input_offset {
            lseek(io::stdin(), offset, Whence::SeekSet)?;
        }
        let null = File::options().write(true).open("/dev/null")?;
        let held = self.command.hold(&self.relay.original_mask, || {
            if bypass_disabled {
                speculation_control(PR_SET_SPECULATION_CTRL, PR_SPEC_DISABLE)?;
            }
            dup2_stdout(null.as_fd()).and_then(|()| dup2_stderr(null.as_fd()))
        })?;
        let (result, io) = Io::inherited_during(|| run(held, self.relay));
        let (value, exit) = result?;
        ensure!(self.relay.interrupted.is_none(), "the run was interrupted");
        if Some(shell_code(exit)) != self.first.exit_code {
            bail!(
                "a repeat exited with {}, unlike the first run; make the command repeatable",
                shell_code(exit)
            );
        }
        // A consumed pipe, or results that exist already, leave a repeat with less to read.
        let read = self.first.read_bytes.zip(io.map(|io| io.read_bytes));
        if let Some((first, again)) =
            read.filter(|(first, again)| again + again / 4 + 4096 < *first)
        {
            bail!(
                "a repeat read {again} bytes and the first run {first}; make the command repeatable, with its input in a file"
            );
        }
        Ok(value)
    }
}

impl ratio::Timer for Repeats<'_> {
    type Error = anyhow::Error;

    fn time(&mut self, bypass_disabled: bool) -> Result<f64> {
        self.repeat(bypass_disabled, |held, relay| {
            let (pid, mut tree, started) = (held.pid, Tree::new(held.pid), Instant::now());
            held.release()?;
            loop {
                relay.wait(pid, Duration::from_secs(1));
                if let Some(exit) = tree.reap() {
                    return Ok((started.elapsed().as_secs_f64(), exit));
                }
            }
        })
    }
}
