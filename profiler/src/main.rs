//! `teesched-profile`: measure a native run.

mod array;
mod child;
mod count;
mod curve;
mod demand;
mod footprint;
mod import;
mod listening;
mod machine;
mod marking;
mod output;
mod perf;
mod probe;
mod procfs;
mod record;
mod repeat;
mod run;
mod signals;
mod smaller;
mod timeline;
mod tracepoints;
mod traffic;
mod tree;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Result, ensure};
use clap::Parser;
use teesched_common::process::{end_like, exited, warn};
use teesched_common::profile::Profile;

use crate::child::{CannotRun, Command};
use crate::output::Output;
use crate::run::Run;
use crate::signals::Relay;

const USAGE: &str = "teesched profile [OPTIONS] -- CMD...    (`--` ends the options)
       teesched profile --import FILE... [-o FILE|NAME]";
const EXAMPLES: &str = "examples:
  teesched profile -o align.json -- ./align.sh sample.fq
  teesched profile -o align --probe -- ./align.sh sample.fq    # for --tee-profile=align
  teesched profile -o large --smaller align -- ./align.sh larger.fq
  teesched profile --import perf.txt time.txt -o align.json";

/// Run a command natively, on sample data, and measure what would make it slow in a TEE. The
/// command keeps its own streams, signals and exit code.
#[derive(Parser)]
#[command(name = "teesched", override_usage = USAGE, after_help = EXAMPLES)]
struct Options {
    /// A file, or a name in your data directory [default: profile.json]
    #[arg(short, long, value_name = "FILE|NAME")]
    output: Option<PathBuf>,
    /// Run the command again, to see whether it works in an enclave, to count its page misses,
    /// system calls and MPI messages, and to time it with speculative store bypass disabled
    #[arg(long)]
    probe: bool,
    /// With --probe: give up the counting run after this long; 0 leaves it out
    #[arg(long, value_name = "SECONDS", default_value_t = 600, requires = "probe")]
    count_budget: u32,
    /// With --probe: leave out the runs with speculative store bypass disabled
    #[arg(long, requires = "probe")]
    no_ssbd: bool,
    /// A profile of the same command on a smaller sample or with fewer threads, which shows how
    /// the job grows and scales
    #[arg(long, value_name = "FILE|NAME")]
    smaller: Option<PathBuf>,
    /// Read and merge the saved output of perf stat, GNU time, sacct and seff, and run nothing
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "probe")]
    import: Vec<PathBuf>,
    /// Measure one part of a Slurm job, as the SPANK plugin does for --tee-record
    #[arg(long, value_name = "FILE|NAME", allow_hyphen_values = true, requires_all = ["job", "step"])]
    #[arg(hide = true, conflicts_with_all = ["output", "probe", "import", "smaller"])]
    record: Option<OsString>,
    #[command(flatten)]
    part: record::Part,
    /// The command and its arguments
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Options {
    fn output(&self) -> Result<Output> {
        Output::prepare(self.output.as_deref().unwrap_or(Path::new("profile.json")))
    }

    /// Scripts that chose the file hear nothing.
    fn confirm(&self, output: &Output, profile: &Profile) {
        if self.output.is_none() || io::stderr().is_terminal() {
            let kind = if profile.partial { "a partial profile" } else { "the profile" };
            warn(format_args!("saved {kind} in {}", output.path.display()));
        }
    }
}

fn import(options: &Options) -> Result<ExitStatus> {
    ensure!(options.command.is_empty(), "--import runs no command; leave out what follows `--`");
    let output = options.output()?;
    let mut profile = import::read(&options.import)?;
    if let Some(path) = &options.smaller {
        smaller::attach(&mut profile, &smaller::load(path)?)?;
    }
    output.save(&profile)?;
    options.confirm(&output, &profile);
    Ok(exited(0))
}

fn profile(options: &Options) -> Result<ExitStatus> {
    let command = Command::new(&options.command)?;
    let output = options.output()?;
    let smaller = options.smaller.as_deref().map(smaller::load).transpose()?;
    let mut relay = Relay::start(false)?;
    let run = Run::prepare(&command, &relay, false)?;
    let plan = options
        .probe
        .then(|| probe::Plan::new(run.counts_calls(), !options.no_ssbd, options.count_budget))
        .transpose()?;
    if let Some(plan) = &plan {
        warn(plan.announcement());
    }
    let mut outcome = run.finish(&mut relay, |so_far| output.checkpoint(&so_far.profile))?;
    let profile = &mut outcome.measured.profile;
    let mut shortfall = Ok(());
    if plan.is_none() && command.program().is_some_and(|name| traffic::starts_ranks(&name)) {
        outcome.losses.traffic = Some("`teesched profile --probe` counts them".into());
    }
    if let Some(plan) = plan {
        output.checkpoint(profile);
        shortfall = plan.carry_out(
            &command,
            &mut relay,
            profile,
            outcome.largest_resident_mib,
            &mut outcome.losses,
        );
        if let Some(signal) = relay.interrupted.filter(|_| !profile.partial) {
            outcome.exit = ExitStatus::from_raw(signal);
        }
    }
    outcome.losses.tell();
    if let Some(Err(why)) = smaller.map(|smaller| smaller::attach(profile, &smaller)) {
        warn(format_args!("{why}; the profile holds this run alone"));
    }
    if !profile.lacks().is_empty() {
        let lacks: Vec<_> = profile.lacks().iter().map(ToString::to_string).collect();
        warn(format_args!("this job cannot run in an enclave, which lacks {}", lacks.join(", ")));
    }
    match output.save(profile) {
        Ok(()) => options.confirm(&output, profile),
        Err(error) => {
            warn(format_args!("{error:#}{}", output::rescue(profile)));
            if outcome.exit == exited(0) {
                outcome.exit = exited(1);
            }
        }
    }
    if outcome.exit == exited(0) {
        shortfall?;
    }
    Ok(outcome.exit)
}

fn main() {
    let options: Options = teesched_options::parse();
    let result = match &options.record {
        Some(target) => Command::as_slurm_finds_it(&options.command)
            .and_then(|command| record::record(Path::new(target), &options.part, &command)),
        None if options.import.is_empty() => profile(&options),
        None => import(&options),
    };
    let exit = result.unwrap_or_else(|error| {
        warn(format_args!("{error:#}"));
        exited(error.downcast_ref().map_or(1, CannotRun::exit_code))
    });
    end_like(exit)
}
