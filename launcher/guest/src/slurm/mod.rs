//! Slurm's commands inside a guest, which can reach neither the controller nor munge.

mod srun;
pub mod steps;

use std::process::ExitCode;

use anyhow::{Result, bail};
use teesched_protocol::SLURM_VERSION_FILE;

pub fn run(name: &str) -> ExitCode {
    let asks_version = std::env::args_os().nth(1).is_some_and(|w| w == "--version" || w == "-V");
    if let (true, Ok(version)) = (asks_version, std::fs::read_to_string(SLURM_VERSION_FILE)) {
        print!("{version}");
        return ExitCode::SUCCESS;
    }
    let result = match name {
        "srun" => srun::run(),
        "teesched-init" | "init" => Err(anyhow::anyhow!("this program only runs in a guest")),
        _ => answer(name),
    };
    result.unwrap_or_else(|error| {
        eprintln!("teesched: {name}: {error:#}");
        ExitCode::FAILURE
    })
}

fn answer(name: &str) -> Result<ExitCode> {
    let words: Vec<_> =
        std::env::args_os().skip(1).map(|w| w.to_string_lossy().into_owned()).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let own_node = std::env::var("SLURM_JOB_NODELIST").ok();
    // Scripts often ask this for a host file, and it needs no controller.
    if let ("scontrol", ["show", "hostname" | "hostnames", list @ ..], Some(node)) =
        (name, words.as_slice(), &own_node)
    {
        if list.iter().all(|asked| asked == node) {
            println!("{node}");
            return Ok(ExitCode::SUCCESS);
        }
    }
    let remedy = if matches!(name, "sbatch" | "salloc") {
        "submit the other job from outside, with --dependency if it must wait for this one"
    } else {
        "run it outside the job"
    };
    bail!("this job runs in a TEE guest, which cannot reach Slurm's controller; {remedy}")
}
