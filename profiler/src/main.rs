//! `teesched-profile`: measure a native run.

mod child;
mod curve;
mod footprint;
mod import;
mod machine;
mod marking;
mod output;
mod perf;
mod probe;
mod procfs;
mod record;
mod run;
mod signals;
mod timeline;
mod tracepoints;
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

/// Run a command and measure what would make it slow in a TEE.
#[derive(Parser)]
#[command(name = "teesched-profile", version)]
struct Options {
    /// A file, or a name in your data directory [default: profile.json]
    #[arg(short, long, value_name = "FILE|NAME")]
    output: Option<PathBuf>,
    /// Run the command again, to time it with speculative store bypass disabled and to count its
    /// system calls exactly
    #[arg(long)]
    probe: bool,
    /// Read and merge the saved output of perf stat, GNU time, sacct and seff, and run nothing
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "probe")]
    import: Vec<PathBuf>,
    /// Measure one part of a Slurm job, as the SPANK plugin does for --tee-record
    #[arg(long, value_name = "FILE|NAME", allow_hyphen_values = true, requires_all = ["job", "step"])]
    #[arg(conflicts_with_all = ["output", "probe", "import"])]
    record: Option<OsString>,
    #[command(flatten)]
    part: record::Part,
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
    let profile = import::read(&options.import)?;
    output.save(&profile)?;
    options.confirm(&output, &profile);
    Ok(exited(0))
}

fn profile(options: &Options) -> Result<ExitStatus> {
    let command = Command::new(&options.command)?;
    let output = options.output()?;
    let mut relay = Relay::start(false)?;
    let run = Run::prepare(&command, &relay)?;
    let plan = options.probe.then(|| probe::Plan::new(run.counts_calls()));
    if let Some(plan) = &plan {
        warn(plan.announcement());
    }
    let mut outcome = run.finish(&mut relay, |so_far| output.checkpoint(&so_far.profile))?;
    let profile = &mut outcome.measured.profile;
    if let Some(plan) = plan {
        output.checkpoint(profile);
        plan.carry_out(&command, &mut relay, profile, &mut outcome.losses);
        if let Some(signal) = relay.interrupted.filter(|_| !profile.partial) {
            outcome.exit = ExitStatus::from_raw(signal);
        }
    }
    outcome.losses.tell();
    match output.save(profile) {
        Ok(()) => options.confirm(&output, profile),
        Err(error) => {
            warn(format_args!("{error:#}{}", output::rescue(profile)));
            if outcome.exit == exited(0) {
                outcome.exit = exited(1);
            }
        }
    }
    Ok(outcome.exit)
}

fn main() {
    let options = Options::parse();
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
