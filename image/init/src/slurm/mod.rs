//! Slurm's commands inside a guest. Those that start or concern steps go to the guests' own Slurm,
//! and the node runs the others.

mod inward;
mod sbatch;
mod srun;
mod syntax;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use teesched_common::process::end_like;
use teesched_protocol::{Nodes, SLURM_LIBRARY, Stream};

use self::inward::Own;
use crate::link::Place;
use crate::{originals, proxy, steps};

/// `program` is the command whose place this one has taken.
pub fn run(program: &Path) -> Result<ExitCode> {
    let name = &*program.file_name().unwrap_or_default().to_string_lossy();
    let mut arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let asks_version = matches!(&arguments[..], [word] if word == "--version" || word == "-V");
    let Place { nodes, job_id, in_array, .. } = Place::read()?;
    let names = job_id.map(|id| id.to_string()).into_iter().chain(in_array).collect();
    let own = Own { names, inner_id: steps::inner_job_id(job_id), has_steps: steps::have_run() };
    let inward = match name {
        _ if asks_version => None,
        "srun" => Some(srun::check(&arguments, job_id)?),
        _ => inward::words(name, &arguments, &own)?,
    };
    if let Some(words) = inward {
        return run_inside(program, words, &nodes, own.inner_id);
    }
    let mut script = None;
    if name == "sbatch" {
        arguments.splice(..0, sbatch::wrapped_levels(&arguments));
        script = sbatch::script(&mut arguments)?;
    }
    let call = proxy::call(name, arguments, script)?;
    // SAFETY: no handler is involved. Slurm's own commands end quietly when their reader does.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    end_like(proxy::run(&call, |stream, bytes| match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    })?)
}

fn run_inside(
    program: &Path,
    arguments: Vec<OsString>,
    nodes: &Nodes,
    id: u32,
) -> Result<ExitCode> {
    steps::gate::pass(|| steps::await_slurm(nodes, &program.with_file_name("srun")))?;
    let (mut command, id) = (originals::own_command(program), id.to_string());
    command.args(arguments).env("SLURM_CONF", steps::CONF);
    command.env("SLURM_JOB_ID", &id).env("SLURM_JOBID", &id);
    // The site has one cluster more than the guests, and devices that they lack.
    for name in ["SLURM_CLUSTERS", "SLURM_WORKING_CLUSTER", "SLURM_GRES", "SLURM_STEPMGR"] {
        command.env_remove(name);
    }
    if program.ends_with("srun") {
        let all = [SLURM_LIBRARY.into()].into_iter().chain(std::env::var_os("LD_PRELOAD"));
        command.env("LD_PRELOAD", all.collect::<Vec<OsString>>().join(":".as_ref()));
    }
    Err(command.exec()).context("cannot run it in the guest")
}
