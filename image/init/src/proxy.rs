//! Having the node run one of Slurm's commands, against the site's own Slurm.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, bail, ensure};
use teesched_common::process::umask;
use teesched_protocol::slurm::{Call, Reply, Script};
use teesched_protocol::{Limit, Stream, receive, send};

/// Init joins each connection to the node.
pub const SOCKET: &str = "/dev/teesched/slurm";

#[derive(Debug)]
struct OutsideSlurm;

impl std::fmt::Display for OutsideSlurm {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("`teesched launch` has no Slurm job to act for; run this command outside")
    }
}

/// A call with this process's directory and limits.
pub fn call(name: &str, arguments: Vec<OsString>, script: Option<Script>) -> Result<Call> {
    Ok(Call {
        name: name.into(),
        script,
        arguments,
        env: std::env::vars_os().collect(),
        cwd: std::env::current_dir().unwrap_or_default().into(),
        umask: umask(),
        limits: Limit::all()?,
    })
}

pub fn run(
    call: &Call,
    mut write: impl FnMut(Stream, &[u8]) -> io::Result<()>,
) -> Result<ExitStatus> {
    let node = UnixStream::connect(SOCKET).context("cannot reach the node")?;
    send(&node, call)?;
    loop {
        match receive(&node).context("the node did not answer")? {
            Reply::Output(stream, bytes) => write(stream, &bytes)?,
            Reply::Ended(status) => return Ok(ExitStatus::from_raw(status)),
            Reply::Refused(reason) => bail!(reason),
            Reply::OutsideSlurm => bail!(OutsideSlurm),
        }
    }
}

/// What a command prints when no variable changes it. `None` under `teesched launch`.
pub fn output(name: &str, words: &[&str]) -> Result<Option<String>> {
    let plain =
        Call { env: Vec::new(), ..call(name, words.iter().map(Into::into).collect(), None)? };
    let mut said = [Vec::new(), Vec::new()];
    let keep = |stream, bytes: &[u8]| io::Write::write_all(&mut said[stream as usize], bytes);
    let status = match run(&plain, keep) {
        Err(error) if error.is::<OutsideSlurm>() => return Ok(None),
        ended => ended?,
    };
    let [stdout, stderr] = said.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(status.success(), "{name} failed: {}", stderr.trim());
    Ok(Some(stdout))
}
