//! `teesched-launch`: run a command inside a platform, and end as the command ended.

mod backend;
mod bundle;
mod command;
mod gramine;
mod job;
mod link;
mod node;
mod options;
mod process;
mod programs;
mod qemu;
mod signals;
mod slurm;
mod trial;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use teesched_common::EXIT_REFUSED;
use teesched_common::order::Order;
use teesched_common::process::{end_like, warn};
use teesched_common::profile::Profile;
use teesched_common::receipt::report_data;
use teesched_common::site::{Launcher, Platform, Site};
use teesched_common::tmpdir;

use crate::backend::Backend;
use crate::job::Job;
use crate::options::Standalone;
use crate::signals::SignalWatcher;
use crate::slurm::{commands, relay};

#[derive(Parser)]
#[command(name = "teesched-launch", about)]
enum Cli {
    /// Run one task of a Slurm job, as ordered by spank_tee.so
    Task {
        /// The descriptor that holds the order
        #[arg(long, value_name = "N")]
        order_fd: i32,
        #[arg(last = true, required = true)]
        argv: Vec<OsString>,
    },
    #[command(alias = "launch")]
    Run(Standalone),
    /// Start a job from inside its Gramine enclave
    #[command(hide = true)]
    Enter(gramine::Entry),
    /// Hold the files of a job's processes in enclaves
    #[command(name = gramine::TWIN, hide = true)]
    Twin(gramine::Twin),
    /// Print this node's TEEs, and the Slurm configuration for them, as JSON
    Detect {
        /// Read proc/, sys/ and dev/ under this directory instead of /
        #[arg(long, value_name = "ROOT")]
        sysfs: Option<PathBuf>,
    },
    /// Print the programs and files that each platform lacks on this node, as JSON
    Check {
        /// The site file
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Print how each platform could do better on this node, and its longest teardown, as JSON
    Advise {
        /// The site file
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Print the signals that Slurm sends to a job's steps, for that job's guest
    #[command(name = relay::RELAY, hide = true)]
    Relay,
    /// Serve the node's files to a guest
    #[command(name = qemu::SERVE_FILES, hide = true)]
    ServeFiles(teesched_files::Export),
}

fn main() -> ExitCode {
    dispatch(teesched_options::parse()).unwrap_or_else(|error| {
        warn(format_args!("{error:#}"));
        ExitCode::from(EXIT_REFUSED)
    })
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    match cli {
        Cli::Relay => relay::relay(),
        Cli::Task { argv, .. } if commands::is_own_step(&argv, relay::RELAY) => relay::relay(),
        Cli::Detect { sysfs } => {
            // This machine's programs say nothing about a copy of another node's files.
            let versions = [qemu::usual_version, gramine::usual_version];
            let [qemu, gramine] = versions.map(|version| sysfs.is_none().then(version).flatten());
            let tree = sysfs.as_deref().unwrap_or(Path::new("/"));
            let report = node::detect::report(tree, qemu.as_deref(), gramine.as_deref())?;
            print(&format!("{report:#}"))
        }
        Cli::Check { config } => {
            let missing = |(name, platform): (String, Platform)| {
                let mut faults = backend(&platform).missing(&platform);
                if platform.launcher() == Launcher::Qemu {
                    faults.extend(commands::missing_daemons());
                }
                (name, faults.iter().map(|fault| format!("{fault:#}")).collect::<Vec<_>>())
            };
            let platforms = Site::discover(config.as_deref())?.platforms.into_iter();
            print(&serde_json::to_string(&platforms.map(missing).collect::<BTreeMap<_, _>>())?)
        }
        Cli::Advise { config } => {
            let node_mib = nix::sys::sysinfo::sysinfo()?.ram_total() >> 20;
            let advise = |(name, platform): (String, Platform)| {
                let teardown_s = platform.teardown_s(platform.max_mem_mib.unwrap_or(node_mib));
                let advice = backend(&platform).advice(&platform);
                (name, serde_json::json!({"advice": advice, "teardown_s": teardown_s}))
            };
            let platforms = Site::discover(config.as_deref())?.platforms.into_iter();
            print(&serde_json::to_string(&platforms.map(advise).collect::<BTreeMap<_, _>>())?)
        }
        Cli::Task { order_fd, argv } => match slurm::task::job(order_fd, argv)? {
            Some((job, order)) => launch(&job, Some(&order)),
            None => Ok(ExitCode::SUCCESS),
        },
        Cli::ServeFiles(export) => qemu::serve_files(&export),
        Cli::Enter(entry) => entry.run(),
        Cli::Twin(twin) => twin.run(),
        Cli::Run(options) => run(options),
    }
}

fn run(options: Standalone) -> Result<ExitCode> {
    let Standalone { config, platform, profile, bundle, task, cpus, mem, dry_run, receipt, argv } =
        options;
    let site = Site::discover(config.as_deref())?;
    let platform = site.platform(&platform)?.clone();
    let meets = site.levels_met(&platform);
    let profile = profile.as_deref().map(Profile::load).transpose()?;
    let mut job = match bundle {
        Some(folder) => Job::of_bundle(platform, &folder, task, cpus, mem)?,
        None => Job::standalone(platform, argv, profile.as_ref(), cpus, mem)?,
    };
    job.scheduler = slurm::guest::scheduler(&job, &meets, None)?;
    if dry_run {
        return print(
            backend(&job.platform).describe(&job).with_context(|| about(&job))?.trim_end(),
        );
    }
    give_tmpdir(&mut job)?;
    let order = receipt.then(|| trial::order(&job)).transpose()?;
    job.report_data = order.as_ref().map(report_data);
    launch(&job, order.as_ref())
}

fn give_tmpdir(job: &mut Job) -> Result<()> {
    if job.gets_tmpdir() && job.users_tmpdir().is_none() {
        let folder = tmpdir::make(0)
            .context("cannot make a temporary directory; set TMPDIR to one of your own")?;
        job.env.insert("TMPDIR".into(), folder.clone().into());
        job.own_tmpdir = Some(folder);
    }
    Ok(())
}

fn print(text: &str) -> Result<ExitCode> {
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

fn backend(platform: &Platform) -> Box<dyn Backend> {
    match platform.launcher() {
        Launcher::Command => Box::new(command::Wrapper),
        Launcher::Gramine => Box::new(gramine::Gramine),
        Launcher::Qemu => Box::<qemu::Guest>::default(),
    }
}

fn about(job: &Job) -> String {
    format!("platform {}", job.platform.label())
}

fn launch(job: &Job, order: Option<&Order>) -> Result<ExitCode> {
    let mut signals = SignalWatcher::catch().context("cannot watch for signals")?;
    let started = Instant::now();
    let backend = backend(&job.platform);
    let outcome = backend.run(job, &mut signals).with_context(|| about(job));
    // The job's time may run out during the teardown.
    if let Some(order) = order {
        slurm::receipt::write(job, order, &outcome, started.elapsed());
    }
    backend.finish();
    drop(signals);
    if let Some(Err(error)) = job.own_tmpdir.as_deref().map(tmpdir::remove) {
        warn(format_args!("warning: the job's TMPDIR could not be removed: {error}"));
    }
    if let Some(order) = order {
        slurm::sealed::requeue_if_due(job, order, &outcome);
    }
    let outcome = outcome?;
    if let Some(failure) = outcome.failure() {
        warn(failure);
    }
    if job.holds {
        // The script's node tells of the job's failures. One here would kill the other guests.
        return Ok(ExitCode::SUCCESS);
    }
    end_like(outcome.final_status())
}
