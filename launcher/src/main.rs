//! `teesched-launch`: run a command inside a platform, and end as the command ended.

mod backend;
mod command;
mod detect;
mod gramine;
mod host;
mod job;
mod limits;
mod numa;
mod process;
mod qemu;
mod receipt;
mod signals;
mod task;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use teesched_core::EXIT_REFUSED;
use teesched_core::profile::Profile;
use teesched_core::receipt::report_data;
use teesched_core::site::{Launcher, Site};

use crate::backend::Backend;
use crate::job::Job;
use crate::signals::Signals;

#[derive(Parser)]
#[command(name = "teesched-launch", version, about)]
enum Cli {
    /// Run one task of a Slurm job, as ordered by spank_tee.so
    Task {
        /// The descriptor that holds the order
        #[arg(long, value_name = "N")]
        order_fd: i32,
        #[arg(last = true, required = true)]
        argv: Vec<OsString>,
    },
    /// Run a command in a platform, outside Slurm
    Run(Standalone),
    /// Start a job from inside its Gramine enclave
    #[command(hide = true)]
    Enter(gramine::Entry),
    /// Print this node's TEEs, and the Slurm configuration for them, as JSON
    Detect {
        /// Read proc/, sys/ and dev/ under this directory instead of /
        #[arg(long, value_name = "ROOT")]
        sysfs: Option<PathBuf>,
    },
    /// Print the signals that Slurm sends to a job's steps, for that job's guest
    #[command(name = qemu::steps::RELAY, hide = true)]
    Relay,
}

#[derive(Args)]
struct Standalone {
    /// The site file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long, value_name = "NAME")]
    platform: String,
    /// Size the guest or the enclave from this profile
    #[arg(long, value_name = "FILE|NAME")]
    profile: Option<PathBuf>,
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    cpus: Option<u32>,
    /// The command's own memory, without the platform's overhead
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(1..=1 << 32))]
    mem: Option<u64>,
    /// Print the QEMU command line or the Gramine manifest, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(last = true, required = true)]
    argv: Vec<OsString>,
}

fn main() -> ExitCode {
    dispatch(Cli::parse()).unwrap_or_else(|error| {
        // Nothing more can be done about a closed stderr.
        let _ = writeln!(std::io::stderr(), "teesched: {error:#}");
        ExitCode::from(EXIT_REFUSED)
    })
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    match cli {
        Cli::Relay => qemu::steps::relay(),
        Cli::Task { argv, .. } if qemu::steps::is_relay(&argv) => qemu::steps::relay(),
        Cli::Detect { sysfs } => {
            writeln!(std::io::stdout(), "{:#}", detect::report(sysfs.as_deref())?)?;
            Ok(ExitCode::SUCCESS)
        }
        Cli::Task { order_fd, argv } => launch(&task::job(order_fd, argv)?),
        Cli::Enter(entry) => entry.run(),
        Cli::Run(run) => {
            let platform = Site::discover(run.config.as_deref())?.platform(&run.platform)?.clone();
            let profile = run.profile.as_deref().map(Profile::load).transpose()?;
            let job = Job::standalone(platform, run.argv, profile.as_ref(), run.cpus, run.mem)?;
            if !run.dry_run {
                return launch(&job);
            }
            let text = backend(&job).describe(&job).with_context(|| about(&job))?;
            writeln!(std::io::stdout(), "{}", text.trim_end())?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn backend(job: &Job) -> &'static dyn Backend {
    match job.platform.launcher() {
        Launcher::Command => &command::Wrapper,
        Launcher::Gramine => &gramine::Gramine,
        Launcher::Qemu => &qemu::Guest,
    }
}

fn about(job: &Job) -> String {
    format!("platform {}", job.platform.label())
}

fn launch(job: &Job) -> Result<ExitCode> {
    let mut signals = Signals::catch().context("cannot watch for signals")?;
    let started = Instant::now();
    let report_data = job.order.as_ref().map_or([0; 64], report_data);
    let outcome = backend(job).run(job, &report_data, &mut signals).with_context(|| about(job));
    drop(signals);
    if let Some(order) = &job.order {
        receipt::write(order, &outcome, started.elapsed());
    }
    let outcome = outcome?;
    if let Some(failure) = outcome.failure() {
        backend::warn(failure);
    }
    Ok(process::end_like(outcome.final_status()))
}
