//! `--probe`: what only further runs of the command can show.

mod lacks;
mod ranks;
mod ratio;
mod trace;
mod whole;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use libc::{PR_GET_SPECULATION_CTRL, PR_SET_SPECULATION_CTRL};
use libc::{PR_SPEC_DISABLE, PR_SPEC_ENABLE, PR_SPEC_PRCTL, PR_SPEC_STORE_BYPASS};
use nix::errno::Errno;
use teesched_common::process::{shell_code, warn};
use teesched_common::profile::{Facility, MAX_TEXT, Probe, Profile, Source, label, rounded};

use self::trace::{Trace, may_go_on};
use self::whole::{MAX_RETRIES, Repeats};
use crate::child::Command;
use crate::count::Counter;
use crate::repeat::{Ended, Inherited, Observer, Repeater, Stopped};
use crate::run::{Losses, add_calls};
use crate::signals::Relay;
use crate::traffic;

/// Files are dated by a clock that may be this far behind.
const KERNEL_TICK: Duration = Duration::from_millis(11);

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
    inherited: Vec<Inherited>,
    made: SystemTime,
}

impl Plan {
    /// Call before the first run, which moves its descriptors on.
    pub fn new(calls_are_counted: bool, ratio: bool, count_budget_s: u32) -> Result<Self> {
        let made = SystemTime::now();
        std::thread::sleep(KERNEL_TICK);
        Ok(Self {
            counter: Counter::find(count_budget_s),
            ratio,
            ssbd_obstacle: ssbd_obstacle(),
            calls_are_counted,
            inherited: Inherited::all()?,
            made,
        })
    }

    pub fn announcement(&self) -> String {
        let timed =
            if self.ratio && self.ssbd_obstacle.is_none() { 2 * ratio::MAX_PAIRS } else { 0 };
        let runs = 2 + MAX_RETRIES + 2 * usize::from(self.counter.is_ok()) + timed;
        format!(
            "--probe runs the command more than once (at most {runs} times); only the first run's output and files are kept"
        )
    }

    /// Repeats the run that `profile` describes, and adds to it what the repeats show. The error says
    /// that the probe's question has no answer. `losses` has the reasons.
    pub fn carry_out(
        &self,
        command: &Command,
        relay: &mut Relay,
        profile: &mut Profile,
        largest_resident_mib: f64,
        losses: &mut Losses,
    ) -> Result<()> {
        let first = profile.clone();
        let repeater = Repeater {
            inherited: &self.inherited,
            relay,
            first_run: self.made..SystemTime::now(),
            hidden: BTreeSet::new(),
        };
        let mut repeats = Repeats { command, repeater, first: &first, largest_resident_mib };
        // This run alone notices a read of a spent input, so the others depend on it.
        let mut trace = Trace::new(None);
        let traced = self.trace(&mut trace, &mut repeats, profile, losses);
        let whole = || traced.as_ref().map_err(|why| anyhow!("{why:#}"));
        if profile.lacks().iter().any(|lack| lack.what == Facility::Mpi) {
            warn("--probe runs it once more to count its messages, with MPI set to use TCP");
            match whole().and_then(|_| ranks::count(&mut repeats)) {
                Ok(counted) => {
                    profile.traffic = Some(counted);
                    profile.credit(&["traffic"], &Source::exact(traffic::SOURCE));
                }
                Err(why) => losses.traffic = Some(format!("{why:#}")),
            }
        }
        let counted = whole().and_then(|traced| {
            let counter = self.counter.as_ref().map_err(|why| anyhow!("{why:#}"))?;
            counter.count(&mut repeats.repeater, command, &first, traced)
        });
        losses.page_misses =
            counted.map(|tally| tally.add_to(profile)).err().map(|why| format!("{why:#}"));
        profile.uncounted = losses.page_misses.as_deref().map(|why| {
            let mut text = why.replace(char::is_control, "?");
            while text.len() > MAX_TEXT {
                text.pop();
            }
            text
        });
        losses.counters.take_if(|_| profile.instructions.is_some());
        if self.ratio {
            let ratio = whole().and_then(|_| match self.ssbd_obstacle {
                Some(why) => Err(anyhow!(why)),
                None => ratio::estimate(first.unloaded_s.unwrap_or(1.0), |off| repeats.time(off)),
            });
            let [ssbd_ratio, noise] =
                ratio.as_ref().map_or([None; 2], |both| both.map(rounded).map(Some));
            profile.probe = Some(Probe { ssbd_ratio, noise });
            match ratio {
                Ok(_) => profile.credit(&["probe"], &Source::exact("repeated runs")),
                Err(why) => losses.ssbd_ratio = Some(format!("{why:#}")),
            }
        }
        ensure!(profile.enclave_lacks.is_some(), "the command succeeded, but the probe did not");
        Ok(())
    }

    fn trace(
        &self,
        trace: &mut Trace,
        repeats: &mut Repeats,
        profile: &mut Profile,
        losses: &mut Losses,
    ) -> Result<Ended> {
        let traced = repeats.trace(trace);
        let stopped = traced.as_ref().err().and_then(|why| why.downcast_ref::<Stopped>());
        if let Some(lack) = stopped.and_then(|stopped| stopped.lack.clone()) {
            lack.add_to(&mut trace.watch.lacks);
        }
        let failure = traced.as_ref().err().map(|why| format!("{why:#}"));
        if !self.calls_are_counted {
            losses.exact_calls.clone_from(&failure);
            if traced.is_ok() {
                add_calls(profile, trace.calls, "ptrace");
            }
        }
        profile.shares_pipes = trace.watch.pipes.are_shared;
        // What was seen stands however the run ended. That nothing was seen counts only if all was.
        match traced.as_ref().map_or(failure, |ended| doubt(trace, ended)) {
            Some(why) if trace.watch.lacks.is_empty() => losses.enclave_lacks = Some(why),
            _ => {
                profile.enclave_lacks = Some(trace.watch.lacks.clone());
                profile.credit(&["enclave_lacks"], &Source::exact("ptrace"));
            }
        }
        traced
    }
}

/// Why a traced run that ended as the first did may not show all that the command does.
fn doubt(trace: &Trace, ended: &Ended) -> Option<String> {
    if !ended.exit.success() {
        let code = shell_code(ended.exit);
        Some(format!("the command exited with {code}; profile a run that succeeds"))
    } else if let Some(program) = &trace.watch.unseen {
        let program = label(program);
        Some(format!("{program} does not let a tracer look into it; profile the job without it"))
    } else {
        let program =
            label(&ended.processes.running.values().find(|left| may_go_on(left))?.program);
        Some(format!("the command left {program} running; have it wait for that, or end it"))
    }
}

struct Timed {
    bypass_disabled: bool,
}

impl Observer for Timed {
    fn prepare(&self) -> nix::Result<()> {
        if self.bypass_disabled {
            speculation_control(PR_SET_SPECULATION_CTRL, PR_SPEC_DISABLE)?;
        }
        Ok(())
    }
}

impl Repeats<'_> {
    /// Runs the command once, and returns the seconds that it would take on a quiet machine.
    /// CPU time does not depend on the machine's load. The time asleep is the first run's.
    fn time(&mut self, bypass_disabled: bool) -> Result<f64> {
        let cpu_s = self.run(&mut Timed { bypass_disabled })?.used.cpu_s();
        let first_s = self.first.unloaded_s.unwrap_or(0.0).max(1e-6);
        let first_cpu_s = self.first.cpu_s.unwrap_or(0.0).max(1e-6);
        let working_s = first_s.min(first_cpu_s);
        Ok(first_s - working_s + working_s * cpu_s.max(1e-6) / first_cpu_s)
    }
}
