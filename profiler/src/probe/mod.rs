//! `--probe`: what only further runs of the command can show.

mod lacks;
mod ratio;
mod trace;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use libc::{PR_GET_SPECULATION_CTRL, PR_SET_SPECULATION_CTRL};
use libc::{PR_SPEC_DISABLE, PR_SPEC_ENABLE, PR_SPEC_PRCTL, PR_SPEC_STORE_BYPASS};
use nix::errno::Errno;
use nix::unistd::{Whence, dup2_stderr, dup2_stdout, lseek};
use teesched_common::process::{shell_code, warn};
use teesched_common::profile::{MAX_TEXT, Probe, Profile, Source, label, rounded};

use self::trace::Trace;
use crate::child::{Command, Held};
use crate::count::Counter;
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
    counter: Result<Counter>,
    /// Whether the SSBD ratio is wanted, and why it cannot be had.
    ratio: bool,
    ssbd_obstacle: Option<&'static str>,
    /// The first run's counts of system calls are exact already.
    calls_are_counted: bool,
    /// Where standard input stood before the first run, if it can be rewound.
    input_offset: Option<i64>,
}

impl Plan {
    pub fn new(calls_are_counted: bool, ratio: bool, count_budget_s: u32) -> Self {
        Self {
            counter: Counter::find(count_budget_s),
            ratio,
            ssbd_obstacle: ssbd_obstacle(),
            calls_are_counted,
            input_offset: lseek(io::stdin(), 0, Whence::SeekCur).ok(),
        }
    }

    pub fn announcement(&self) -> String {
        let timed =
            if self.ratio && self.ssbd_obstacle.is_none() { 2 * ratio::MAX_PAIRS } else { 0 };
        let runs = 2 + usize::from(self.counter.is_ok()) + timed;
        format!(
            "--probe runs the command more than once (at most {runs} times); only the first run's output is shown"
        )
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
        let mut repeats = Repeats {
            command,
            relay,
            first: &first,
            input_offset: self.input_offset,
            counted_last: false,
        };
        match &self.counter {
            Ok(counter) => {
                losses.page_misses =
                    repeats.count(counter, profile).err().map(|why| format!("{why:#}"));
            }
            Err(why) => losses.page_misses = Some(format!("{why:#}")),
        }
        profile.uncounted = losses
            .page_misses
            .as_deref()
            .map(|why| why.replace(char::is_control, "?").chars().take(MAX_TEXT - 32).collect());
        losses.counters.take_if(|_| profile.instructions.is_some());
        if self.ratio {
            let ratio = match self.ssbd_obstacle {
                Some(why) => Err(anyhow::anyhow!(why)),
                None => ratio::estimate(&mut repeats, first.unloaded_s.unwrap_or(1.0)),
            };
            match ratio {
                Ok(Probe { ssbd_ratio, noise }) => {
                    profile.probe = Some(Probe {
                        ssbd_ratio: ssbd_ratio.map(rounded),
                        noise: noise.map(rounded),
                    });
                    profile.credit(&["probe"], &Source::exact("repeated runs"));
                }
                Err(why) => {
                    profile.probe = Some(Probe::default());
                    losses.ssbd_ratio = Some(why.to_string());
                }
            }
        }
        let mut trace = Trace::new();
        let repeated = repeats.trace(&mut trace).map_err(|why| why.to_string());
        if !self.calls_are_counted {
            losses.exact_calls = repeated.clone().err();
            if repeated.is_ok() {
                add_calls(profile, trace.calls, "ptrace");
            }
        }
        profile.shares_pipes = trace.watch.pipes.are_shared;
        // What was seen stands however the run ended. That nothing was seen counts only if all was.
        match repeated.err().or_else(|| doubt(&trace, &first)) {
            Some(why) if trace.watch.lacks.is_empty() => losses.enclave_lacks = Some(why),
            _ => {
                profile.enclave_lacks = Some(trace.watch.lacks);
                profile.credit(&["enclave_lacks"], &Source::exact("ptrace"));
            }
        }
        // Valgrind rounds differently, and its run may have been cut short.
        if repeats.counted_last && ratio::Timer::time(&mut repeats, false).is_err() {
            warn(
                "the command's files may be those of its run under Valgrind; run it again before you use them",
            );
        }
    }
}

/// Why a traced run that ended as the first did may not show all that the command does.
fn doubt(trace: &Trace, first: &Profile) -> Option<String> {
    let (forks, first_forks) = (trace.calls.forks, first.forks.unwrap_or(0));
    if let Some(code) = first.exit_code.filter(|&code| code != 0) {
        Some(format!("the command exited with {code}; profile a run that succeeds"))
    } else if let Some(program) = &trace.watch.unseen {
        let program = label(program);
        Some(format!("{program} does not let a tracer look into it; profile the job without it"))
    } else if trace.read_spent_input {
        Some("the first run used up the standard input; give the input in a file".into())
    } else if forks + forks / 4 < first_forks {
        Some(format!(
            "a repeat started {forks} processes and the first run {first_forks}; make the command repeatable"
        ))
    } else {
        None
    }
}

struct Repeats<'a> {
    command: &'a Command,
    relay: &'a mut Relay,
    first: &'a Profile,
    input_offset: Option<i64>,
    /// The latest run, whose files stay, was under Valgrind.
    counted_last: bool,
}

impl Repeats<'_> {
    fn count(&mut self, counter: &Counter, profile: &mut Profile) -> Result<()> {
        let (first, mut started) = (self.first, false);
        let counting = counter.prepare(self.command, first)?;
        let tally = self.repeat(&counting.command, false, |held, relay| {
            started = true;
            counting.run(held, relay, first)
        });
        self.counted_last = started;
        tally?.add_to(profile);
        Ok(())
    }

    fn trace(&mut self, trace: &mut Trace) -> Result<()> {
        let counted_last = self.counted_last;
        let repeated =
            self.repeat(self.command, false, |held, relay| Ok(((), trace.run(held, relay)?)));
        self.counted_last = counted_last && !trace.has_run();
        repeated
    }

    /// Has `run` take the command to its end, and checks that it did the first run's work again.
    fn repeat<T>(
        &mut self,
        command: &Command,
        bypass_disabled: bool,
        run: impl FnOnce(Held, &mut Relay) -> Result<(T, ExitStatus)>,
    ) -> Result<T> {
        ensure!(!self.first.partial && self.relay.interrupted.is_none(), "the run was interrupted");
        if let Some(offset) = self.input_offset {
            lseek(io::stdin(), offset, Whence::SeekSet)?;
        }
        let null = File::options().write(true).open("/dev/null")?;
        self.counted_last = false;
        let held = command.hold(&self.relay.original_mask, || {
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

    /// CPU time does not depend on the machine's load. The time asleep is the first run's.
    fn time(&mut self, bypass_disabled: bool) -> Result<f64> {
        let cpu_s = self.repeat(self.command, bypass_disabled, |held, relay| {
            let (pid, mut tree) = (held.pid, Tree::new(held.pid));
            held.release()?;
            loop {
                relay.wait(pid, Duration::from_secs(1));
                if let Some(exit) = tree.reap() {
                    return Ok((tree.usage().cpu_s(), exit));
                }
            }
        })?;
        let first_s = self.first.unloaded_s.unwrap_or(0.0).max(1e-6);
        let first_cpu_s = self.first.cpu_s.unwrap_or(0.0).max(1e-6);
        let working_s = first_s.min(first_cpu_s);
        Ok(first_s - working_s + working_s * cpu_s.max(1e-6) / first_cpu_s)
    }
}
