//! Running the script to its end.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::chown;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::wait;
use nix::unistd::Pid;
use teesched_bundle::job::{Job, Status, USER};
use teesched_common::process::shell_code;
use teesched_guest::system;

use crate::{SCRATCH, container};

/// Returns once the script and all that it started have ended.
pub fn script(job: &Job) -> Result<Status> {
    container::furnish()?;
    let stream = |name| -> Result<File> {
        let path = Path::new(SCRATCH).join(name);
        let file = File::options().append(true).create_new(true).open(&path)?;
        Ok(chown(path, Some(USER), Some(USER)).map(|()| file)?)
    };
    let (stdout, mut stderr) = (stream("stdout")?, stream("stderr")?);
    let mut command = container::command(job);
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr.try_clone()?);
    let exit_code = match command.spawn() {
        Ok(child) => shell_code(ExitStatus::from_raw(system::wait_for(child.id() as i32)?)) as u8,
        Err(error) => {
            let remedy = "check that the root has its interpreter, and that one's libraries";
            writeln!(stderr, "teesched: cannot start {}: {error}; {remedy}", job.name)?;
            127
        }
    };
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    while wait() != Err(Errno::ECHILD) {}

    let mut warnings = Vec::new();
    if let kills @ 1.. = system::oom_kills() {
        warnings.push(format!("out of memory: the guest killed {kills} processes; raise --mem"));
    }
    if nix::sys::statvfs::statvfs(SCRATCH)?.blocks_available() == 0 {
        let remedy = "raise --mem, or seal the job with a larger --scratch";
        warnings.push(format!("the job's files filled the guest, so some may be cut; {remedy}"));
    }
    Ok(Status { name: job.name.clone(), exit_code, warnings })
}
