//! Slurm's commands inside a guest. `srun` starts its tasks here, and the node runs the others.

mod sbatch;
mod srun;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result, bail};
use teesched_common::process::{end_like, umask};
use teesched_protocol::slurm::{Call, Reply};
use teesched_protocol::{Limit, Stream, receive, send};

/// Init joins each connection to the node.
pub const SOCKET: &str = "/dev/teesched/slurm";

pub fn run(name: &str) -> Result<ExitCode> {
    let mut arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let asks_version = matches!(&arguments[..], [word] if word == "--version" || word == "-V");
    if name == "srun" && !asks_version {
        return srun::run();
    }
    if name == "sbatch" {
        arguments.splice(..0, sbatch::wrapped_levels(&arguments));
    }
    let call = Call {
        name: name.into(),
        script: if name == "sbatch" { sbatch::script(&mut arguments)? } else { None },
        arguments,
        env: std::env::vars_os().collect(),
        cwd: std::env::current_dir().unwrap_or_default().into(),
        umask: umask(),
        limits: Limit::all()?,
    };
    let node = UnixStream::connect(SOCKET).context("cannot reach the node")?;
    send(&node, &call)?;
    // SAFETY: no handler is involved. Slurm's own commands end quietly when their reader does.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    loop {
        match receive(&node).context("the node did not answer")? {
            Reply::Output(Stream::Stdout, bytes) => {
                io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?;
            }
            Reply::Output(Stream::Stderr, bytes) => io::stderr().write_all(&bytes)?,
            Reply::Ended(status) => end_like(ExitStatus::from_raw(status)),
            Reply::Refused(reason) => bail!(reason),
        }
    }
}
