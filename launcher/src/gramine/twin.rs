//! Starting the twin of a job's first process, which is this program under another command.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use os_pipe::{PipeReader, PipeWriter};
use teesched_enclave::View;

use super::stage::Stage;
use super::trusted::Trusted;
use crate::job::Job;
use crate::process;

pub const TWIN: &str = "twin";

/// The fields of [`View`], and the two pipes.
#[derive(clap::Args)]
pub struct Twin {
    #[arg(long)]
    stage: PathBuf,
    #[arg(long)]
    trusted: Vec<PathBuf>,
    #[arg(long)]
    sgx: bool,
    #[arg(long)]
    log_fd: RawFd,
    #[arg(long)]
    invitation_fd: RawFd,
}

impl Twin {
    pub fn run(self) -> Result<ExitCode> {
        nix::sys::prctl::set_name(c"teesched-twin")?;
        let Self { stage, trusted, sgx, log_fd, invitation_fd } = self;
        let view = View { stage, trusted: trusted.into_iter().collect() };
        // SAFETY: `start` passed these for this purpose alone.
        let [log, invitation] =
            [log_fd, invitation_fd].map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        teesched_enclave::serve(view, &std::env::current_exe()?, sgx, log, invitation)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The twin has the job's streams, directory, umask and limits. Returns Gramine's standard input.
pub fn start(job: &Job, stage: &Stage, trusted: &Trusted, log: &PipeWriter) -> Result<PipeReader> {
    let (invitation, inviter) = os_pipe::pipe()?;
    let mut command = process::prepare(job, "/proc/self/exe");
    command.env_clear().arg0("teesched-twin").arg(TWIN);
    command.arg("--stage").arg(stage.root().canonicalize()?);
    for root in &trusted.roots {
        command.arg("--trusted").arg(root);
    }
    command.args((!job.platform.emulated).then_some("--sgx"));
    let [log_fd, invitation_fd] = [log.as_raw_fd(), inviter.as_raw_fd()];
    command.args([format!("--log-fd={log_fd}"), format!("--invitation-fd={invitation_fd}")]);
    process::inherit(&mut command, vec![log_fd, invitation_fd]);
    // The supervisor reaps every child.
    drop(command.spawn().context("cannot start the process that holds the job's files")?);
    Ok(invitation)
}
