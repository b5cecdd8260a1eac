//! `--tee-record`: one profile for a whole Slurm job or array. The SPANK plugin, or a guest's
//! launcher, starts this around the batch script, each task, and the Slurm inside a guest. Whatever
//! goes wrong here, the job runs.

mod ledger;
mod lock;
mod merge;
mod nodes;
mod report;

use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::unistd::gethostname;
use teesched_common::order::Origin;
use teesched_common::profile::{Guest, Profile, RecordedJob, label};

use self::ledger::{BATCH, Ledger, Store};
use self::lock::Turns;
use self::report::Report;
use crate::child::Command;
use crate::output::Output;
use crate::run::{Measured, Run};
use crate::signals::Relay;
use teesched_common::process::warn;

/// Thousands of an array's tasks may end together.
const PATIENCE: Duration = Duration::from_secs(60);
/// A checkpoint is skipped sooner than the command is left unwatched.
const CHECKPOINT_PATIENCE: Duration = Duration::from_millis(100);
const FIRST_TASK: &str = "0.0";
/// The step that stands for all of a script's steps in one guest.
const GUEST: &str = "guest";

struct Recorder {
    output: Output,
    turns: Turns,
    store: Store,
    job: String,
    part: String,
    node: String,
    /// How many the job has.
    nodes: u32,
    origin: Origin,
    guest: Option<Guest>,
}

/// Which process of which job this is.
#[derive(clap::Args)]
pub struct Part {
    /// With --record: the job, as ID.RESTARTCOUNT
    #[arg(long, hide = true, requires = "record")]
    job: Option<String>,
    /// With --record: `batch`, `guest`, or the step's number
    #[arg(long, hide = true, requires = "record")]
    step: Option<String>,
    /// With --record: the task's rank, or the guest's place among the nodes
    #[arg(long, hide = true, requires = "record")]
    task: Option<String>,
    /// With --record: the job's submission, as JSON
    #[arg(long, hide = true, requires = "record")]
    #[arg(value_parser = |json: &str| serde_json::from_str::<Origin>(json))]
    origin: Option<Origin>,
    /// With --record: the platform that this runs in, as JSON
    #[arg(long, hide = true, requires = "record")]
    #[arg(value_parser = |json: &str| serde_json::from_str::<Guest>(json))]
    guest: Option<Guest>,
}

pub fn record(target: &Path, part: &Part, command: &Command) -> Result<ExitStatus> {
    let mask = SigSet::thread_get_mask()?;
    let prepare = || -> Result<_> {
        let recorder = Recorder::new(target, part)?;
        let relay = Relay::start(true)?;
        let mut run = Run::prepare(command, &relay, recorder.nodes > 1)?;
        if part.step.as_deref() == Some(GUEST) {
            run.leave_slurm_out();
        }
        Ok((recorder, relay, run))
    };
    let (recorder, mut relay, run) = match prepare() {
        Ok(prepared) => prepared,
        Err(error) => {
            warn(format_args!("running without recording a profile: {error:#}"));
            return Err(command.exec(&mask).into());
        }
    };
    // What keeps a part from beginning is reported when it ends.
    let is_first = recorder.begin(run.so_far()).unwrap_or(false);
    let mut outcome =
        run.finish(&mut relay, |so_far| drop(recorder.report(so_far, CHECKPOINT_PATIENCE)))?;
    outcome.losses.traffic.clone_from(&outcome.measured.exchanged.uncounted);
    match recorder.report(outcome.measured, PATIENCE) {
        Err(error) => warn(format_args!("the profile was not recorded: {error:#}")),
        // No guest has counters, and its job cannot be probed.
        Ok(()) if is_first && part.guest.is_none() => outcome.losses.tell(),
        Ok(()) => {}
    }
    Ok(outcome.exit)
}

impl Recorder {
    fn new(target: &Path, part: &Part) -> Result<Self> {
        let output = Output::prepare(target)?;
        let (origin, guest) = (part.origin.unwrap_or_default(), part.guest.clone());
        let job = label(part.job.as_deref().unwrap_or_default());
        let variable = |name| std::env::var(name).ok();
        let host = || gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let node = label(&variable("SLURMD_NODENAME").unwrap_or_else(host));
        let nodes = variable("SLURM_JOB_NUM_NODES").and_then(|n| n.parse().ok()).unwrap_or(1);
        let part = match part.step.as_deref().unwrap_or(BATCH) {
            BATCH => BATCH.into(),
            step => format!("{step}.{}", part.task.as_deref().unwrap_or("0")),
        };
        let (turns, store) = (Turns::at(&output.path), Store::open(&job, &node, &output.path)?);
        Ok(Self { output, turns, store, job, part, node, nodes, origin, guest })
    }

    /// Announces this part, and returns whether it is the job's first.
    fn begin(&self, measured: Measured) -> Result<bool> {
        self.store.update(PATIENCE, |ledger| {
            // These start once in a job, so what is there is from a cluster that reused the id.
            if self.part == BATCH || (self.part == FIRST_TASK && ledger.has_first_task) {
                *ledger = Ledger::default();
            }
            if self.part == BATCH {
                ledger.origin = Some(self.origin);
            }
            let has_script = self.origin.submitted_ms.is_some();
            let leads = self.part == BATCH || (!has_script && self.part.ends_with(".0"));
            let is_first = ledger.is_empty() && (self.nodes == 1 || leads);
            ledger.has_first_task |= self.part == FIRST_TASK;
            self.enter(ledger, measured);
            is_first
        })
    }

    fn enter(&self, ledger: &mut Ledger, mut measured: Measured) {
        // That part's command is the guest's own.
        measured.profile.program.take_if(|_| self.part.starts_with(GUEST));
        ledger.enter(&self.part, measured);
    }

    fn report(&self, measured: Measured, patience: Duration) -> Result<()> {
        let ended = measured.profile.exit_code.is_some();
        let publish = |report: Report| report.publish(&self.output, &self.turns, patience);
        let of_array = self.store.update(patience, |ledger| {
            self.enter(ledger, measured);
            let (profile, started) = ledger.whole(self.nodes);
            let origin = ledger.origin.unwrap_or(self.origin);
            let job = RecordedJob {
                id: origin.array.map_or_else(|| self.job.clone(), |task| task.job_id.to_string()),
                host: self.node.clone(),
                started,
                submitted_ms: origin.submitted_ms,
            };
            let report = Report {
                profile: Profile { guest: self.guest.clone(), ..profile },
                job,
                task: origin.array,
                has_batch: ledger.has_batch(),
                is_final: ended && ledger.is_idle(),
                is_checkpoint: !ended,
            };
            // A job's reports must arrive in order. An array's need not hold up the node's other jobs.
            match report.task {
                None => publish(report).map(|()| None),
                Some(_) => Ok(Some(report)),
            }
        })??;
        of_array.map_or(Ok(()), publish)
    }
}
