//! The job's steps, which run under a Slurm of the guests' own. It starts with the first of them.
//!
//! Init listens for that moment, and then starts this program again as the job's owner. In the
//! first guest it writes the settings and starts the others' slurmds, over the link.

mod daemons;
pub mod gate;
mod on_demand;
pub mod prolog;
mod server;
mod settings;
mod state;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use nix::unistd::{Pid, getpgid};
pub use on_demand::OnDemand;
pub use server::{await_slurm, serve};
pub use settings::inner_job_id;
pub use state::CONF;

use crate::processes;

/// The task of a guest that runs nothing but steps.
pub fn hold() -> Result<ExitCode> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(ExitCode::SUCCESS)
}

pub fn have_run() -> bool {
    Path::new(state::PID).exists()
}

/// The process groups of the steps' tasks in this guest.
pub fn task_groups() -> BTreeSet<i32> {
    let is_stepd = |pid: &i32| {
        let program = processes::program(*pid);
        program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"slurmstepd"))
    };
    let server = std::fs::read_to_string(state::PID).ok().and_then(|pid| pid.parse().ok());
    let stepds = server.into_iter().flat_map(processes::descendants).filter(is_stepd);
    let tasks = stepds.flat_map(processes::children).filter(|pid| !is_stepd(pid));
    tasks.filter_map(|pid| getpgid(Some(Pid::from_raw(pid))).ok()).map(Pid::as_raw).collect()
}
