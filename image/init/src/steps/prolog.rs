//! The task prolog of the guests' Slurm. It sets what that Slurm has wrong, or `--export` has dropped.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::state::FOLDER;
use crate::environment::{Variables, variable};
use crate::link::Place;
use crate::mpi;

/// This program under another name.
pub const PROLOG: &str = "/dev/teesched/teesched-prolog";
/// Holds [`of_real_job`].
pub const FILE: &str = "variables";
const REAL: &str = "SLURM_JOB_ID SLURM_JOBID SLURM_JOB_START_TIME SLURM_JOB_END_TIME";

pub fn of_real_job() -> String {
    let line = |name| Some(format!("export {name}={}\n", variable::<u64>(name)?));
    REAL.split_whitespace().filter_map(line).collect()
}

pub fn run() -> Result<ExitCode> {
    let mut out = io::stdout().lock();
    out.write_all(&std::fs::read(format!("{FOLDER}/{FILE}"))?)?;
    if Place::read()?.nodes.are_linked() {
        let given: Variables = std::env::vars_os().collect();
        let mut wanted = given.clone();
        mpi::set_for_link(&mut wanted);
        for (name, _) in given.iter().filter(|old| !wanted.contains(old)) {
            writeln!(out, "unset {}", name.to_string_lossy())?;
        }
        for (name, value) in wanted.iter().filter(|new| !given.contains(new)) {
            writeln!(out, "export {}={}", name.to_string_lossy(), value.to_string_lossy())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
