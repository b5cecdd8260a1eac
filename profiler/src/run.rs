//! One measured run of the command.

use std::io;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use teesched_common::profile::{FORMAT, Machine, Profile, Source, rounded};

use crate::child::{Command, Held};
use crate::demand::Demand;
use crate::footprint::{Sampler, own_cpu_s};
use crate::listening::Listening;
use crate::machine;
use crate::perf::{self, Perf};
use crate::signals::Relay;
use crate::timeline::{Level, Timeline};
use crate::tracepoints::{Calls, Tracepoints};
use crate::traffic::{BetweenNodes, Exchanged};
use crate::tree::{Tree, Usage};
use teesched_common::process::{shell_code, warn};

/// Polls start close together, for short commands, and spread out as the run goes on.
const POLL_S: (f64, f64) = (0.002, 0.05);
/// The share of a CPU that polling a large tree may take.
const POLL_BUDGET: f64 = 0.005;
/// What has been measured is saved after one second and then at doubling times, at most this far
/// apart, in case the profiler is killed outright.
const CHECKPOINT: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Measured {
    pub profile: Profile,
    pub timeline: Timeline,
    #[serde(default)]
    pub exchanged: Exchanged,
}

pub struct Finished {
    pub measured: Measured,
    pub exit: ExitStatus,
    pub losses: Losses,
    /// The peak of the largest single process.
    pub largest_resident_mib: f64,
}

/// What could not be measured, each with its reason.
#[derive(Default)]
pub struct Losses {
    pub counters: Option<String>,
    pub page_misses: Option<String>,
    footprint: Option<String>,
    pub exact_calls: Option<String>,
    pub ssbd_ratio: Option<String>,
    pub enclave_lacks: Option<String>,
    pub traffic: Option<String>,
}

impl Losses {
    pub fn tell(&self) {
        let kinds = [
            ("hardware counters", &self.counters),
            ("exact system calls", &self.exact_calls),
            ("the footprint curve", &self.footprint),
            ("page misses", &self.page_misses),
            ("messages between ranks", &self.traffic),
            ("the SSBD ratio", &self.ssbd_ratio),
            ("whether the job works in an enclave", &self.enclave_lacks),
        ];
        let lost: Vec<_> =
            kinds.iter().filter_map(|(what, why)| Some((*what, why.as_ref()?))).collect();
        let mut reasons: Vec<(Vec<&str>, &String)> = Vec::new();
        for (what, why) in lost {
            match reasons.iter_mut().find(|(_, known)| *known == why) {
                Some((kinds, _)) => kinds.push(what),
                None => reasons.push((vec![what], why)),
            }
        }
        let lost: Vec<_> =
            reasons.iter().map(|(kinds, why)| format!("{} ({why})", kinds.join(", "))).collect();
        if !lost.is_empty() {
            warn(format_args!("not measured: {}", lost.join(", ")));
        }
    }
}

/// A command that is ready to start, with its counters attached.
pub struct Run<'a> {
    held: Held<'a>,
    perf: io::Result<Perf>,
    watch: Watch,
}

struct Watch {
    program: Option<String>,
    machine: Machine,
    started: Instant,
    started_epoch_s: f64,
    tree: Tree,
    sampler: Sampler,
    timeline: Timeline,
    demand: Demand,
    listening: Listening,
    between_nodes: Option<BetweenNodes>,
    next_look_s: f64,
    tracepoints: Option<Tracepoints>,
}

pub fn epoch_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl<'a> Run<'a> {
    pub fn leave_slurm_out(&mut self) {
        self.watch.tree.leaves_slurm_out = true;
    }

    pub fn prepare(command: &'a Command, relay: &Relay, has_other_nodes: bool) -> Result<Self> {
        let held = command.hold(&relay.original_mask, || Ok(()))?;
        let machine = machine::describe();
        let perf = Perf::attach(held.pid);
        let watch = Watch {
            program: command.program(),
            tracepoints: Tracepoints::attach(held.pid),
            tree: Tree::new(held.pid),
            sampler: Sampler::new(machine.cpus.unwrap_or(1)),
            machine,
            timeline: Timeline::default(),
            demand: Demand::default(),
            listening: Listening::default(),
            between_nodes: has_other_nodes.then(BetweenNodes::default),
            next_look_s: 0.0,
            started: Instant::now(),
            started_epoch_s: epoch_s(),
        };
        Ok(Self { held, perf, watch })
    }

    pub fn counts_calls(&self) -> bool {
        self.watch.tracepoints.is_some()
    }

    pub fn so_far(&self) -> Measured {
        self.watch.measured(None)
    }

    /// Runs the command to its end. An error means that it could not start.
    pub fn finish(
        self,
        relay: &mut Relay,
        mut checkpoint: impl FnMut(Measured),
    ) -> Result<Finished> {
        let Self { held, perf, mut watch } = self;
        let pid = held.pid;
        (watch.started, watch.started_epoch_s) = (Instant::now(), epoch_s());
        held.release()?;
        watch
            .timeline
            .push(watch.started_epoch_s, Level { threads: 1, processes: 1, ..Level::default() });
        let mut next_checkpoint = CHECKPOINT.0;
        let exit = loop {
            let pause = watch.poll();
            let elapsed = watch.started.elapsed();
            if elapsed >= next_checkpoint {
                checkpoint(watch.measured(None));
                next_checkpoint = elapsed + elapsed.min(CHECKPOINT.1);
            }
            relay.wait(Some(pid), pause);
            if let Some(exit) = watch.tree.reap() {
                break exit;
            }
        };
        watch.tree.refresh();
        let mut measured = watch.measured(Some(exit));
        let profile = &mut measured.profile;
        // A signal to the whole group may end the command before the profiler has looked at it.
        relay.note_pending();
        profile.partial |= relay.interrupted.is_some();
        let perf_error = perf.map(|perf| perf.finish(profile)).err().map(|error| error.kind());
        let losses = Losses {
            counters: profile.instructions.is_none().then(|| perf::obstacle(perf_error)),
            footprint: profile.footprint.is_none().then(|| watch.sampler.obstacle().into()),
            exact_calls: watch.tracepoints.is_none().then(|| {
                "the tracepoint is not readable, so the count is a lower bound; \
                 `teesched profile --probe` counts them"
                    .into()
            }),
            ..Losses::default()
        };
        if let Some(tracepoints) = watch.tracepoints {
            tracepoints.close_in_background();
        }
        let largest_resident_mib = watch.tree.usage().largest_resident_mib;
        Ok(Finished { measured, exit, losses, largest_resident_mib })
    }
}

impl Watch {
    /// Does whatever is due, and returns the time until more is.
    fn poll(&mut self) -> Duration {
        if self.started.elapsed().as_secs_f64() >= self.next_look_s {
            self.look();
        }
        let until_reading = self.sampler.step(&mut self.tree);
        let until_look_s = self.next_look_s - self.started.elapsed().as_secs_f64();
        until_reading.min(Duration::from_secs_f64(until_look_s.max(0.0)))
    }

    fn look(&mut self) {
        let before_s = own_cpu_s();
        self.tree.refresh();
        let wanted = self.tree.runnable().min(self.machine.cpus.map_or(f64::INFINITY, f64::from));
        let cost_s = own_cpu_s() - before_s;
        let elapsed_s = self.started.elapsed().as_secs_f64();
        self.timeline.push(self.started_epoch_s + elapsed_s, self.tree.level());
        self.demand.note(elapsed_s, wanted);
        if wanted < 1.0 {
            self.listening.look(elapsed_s, &self.tree);
        }
        if let Some(between_nodes) = &mut self.between_nodes {
            between_nodes.look(elapsed_s, &self.tree);
        }
        let affordable_s = (cost_s / POLL_BUDGET).min(elapsed_s / 10.0);
        self.next_look_s =
            elapsed_s + (elapsed_s / 20.0).clamp(POLL_S.0, POLL_S.1).max(affordable_s);
    }

    fn measured(&self, exit: Option<ExitStatus>) -> Measured {
        let elapsed_s = self.started.elapsed().as_secs_f64();
        let usage = self.tree.usage();
        let mut timeline = self.timeline.clone();
        timeline.end = self.started_epoch_s + elapsed_s;
        let mut profile = Profile {
            format: FORMAT,
            program: self.program.clone(),
            partial: exit.is_none_or(|status| status.code().is_none()),
            exit_code: exit.map(shell_code),
            elapsed_s: Some(rounded(elapsed_s)),
            unloaded_s: Some(rounded(self.demand.unloaded_s(elapsed_s, usage.cpu_s()))),
            listens: Some(self.listening.seen),
            footprint: self.sampler.footprint(usage.cpu_s()),
            machine: self.machine.clone(),
            ..Profile::default()
        };
        profile.credit(&["elapsed_s"], &Source::exact("clock"));
        profile.credit(&["unloaded_s"], &Source::exact("/proc"));
        if profile.footprint.is_some() {
            profile.credit(&["footprint"], &Source::exact("referenced bits"));
        }
        self.add_peaks(&mut profile, &usage);
        add_usage(&mut profile, &usage);
        if let Some(calls) = self.tracepoints.as_ref().and_then(Tracepoints::read) {
            add_calls(&mut profile, calls, "tracepoint");
        }
        let exchanged =
            self.between_nodes.as_ref().map(BetweenNodes::exchanged).unwrap_or_default();
        Measured { profile, timeline, exchanged }
    }

    fn add_peaks(&self, profile: &mut Profile, usage: &Usage) {
        let peak = self.timeline.peak();
        let resident_mib = peak.resident_mib.max(usage.largest_resident_mib);
        profile.peak_resident_mib = Some(rounded(resident_mib));
        let from = if resident_mib > peak.resident_mib { "rusage" } else { "/proc" };
        profile.credit(&["peak_resident_mib"], &Source::exact(from));
        profile.peak_threads = Some(peak.threads);
        profile.peak_processes = Some(peak.processes);
        profile.credit(&["peak_threads", "peak_processes"], &Source::exact("/proc"));
        profile.forks = Some(self.tree.processes_seen.saturating_sub(1));
        profile.credit(&["forks"], &Source::at_least("/proc"));
        // A command can end before the first look at it.
        if self.tree.largest_virtual_mib > 0.0 {
            let largest_mib = self.tree.largest_virtual_mib.max(usage.largest_resident_mib);
            profile.peak_process_virtual_mib = Some(rounded(largest_mib));
            profile.peak_virtual_mib = Some(rounded(peak.virtual_mib.max(largest_mib)));
            profile
                .credit(&["peak_virtual_mib", "peak_process_virtual_mib"], &Source::exact("/proc"));
        }
    }
}

fn add_usage(profile: &mut Profile, usage: &Usage) {
    profile.cpu_s = Some(rounded(usage.cpu_s()));
    profile.system_s = Some(rounded(usage.system_s));
    profile.minor_faults = Some(usage.minor_faults);
    profile.major_faults = Some(usage.major_faults);
    profile.voluntary_switches = Some(usage.voluntary_switches);
    profile.involuntary_switches = Some(usage.involuntary_switches);
    profile
        .credit(&["cpu_s", "system_s", "minor_faults", "major_faults"], &Source::exact("rusage"));
    profile.credit(&["voluntary_switches", "involuntary_switches"], &Source::exact("rusage"));
    if let Some(io) = usage.io {
        profile.read_bytes = Some(io.read_bytes);
        profile.written_bytes = Some(io.written_bytes);
        profile.syscalls = Some(io.calls);
        profile.credit(&["read_bytes", "written_bytes"], &Source::exact("/proc/PID/io"));
        profile.credit(&["syscalls"], &Source::at_least("/proc/PID/io"));
    }
}

pub fn add_calls(profile: &mut Profile, calls: Calls, from: &str) {
    profile.syscalls = Some(calls.syscalls);
    profile.futex_calls = Some(calls.futex_calls);
    profile.forks = Some(calls.forks);
    profile.credit(&["syscalls", "futex_calls", "forks"], &Source::exact(from));
}
