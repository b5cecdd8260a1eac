//! Running Slurm's commands on the node, for a job in a guest.

mod clusters;
mod rules;
mod scontrol;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use teesched_common::{comment, files, held, tmpdir};
use teesched_protocol::slurm::{Call, Reply, Script};
use teesched_protocol::{CHUNK_BYTES, Limit, Stream, receive, send};
use tempfile::TempDir;

use super::commands::Commands;
use crate::process::{limit, read_only_copy, readable};
use crate::programs::SYSTEM_PATH;

pub struct Proxy {
    pub commands: Commands,
    /// The job's, which the jobs that it submits inherit.
    pub level: String,
    pub cluster: String,
}

pub fn refuse_outside_slurm(guest: &UnixStream) {
    if receive::<Call>(guest).is_ok() {
        let _ = send(guest, &Reply::OutsideSlurm);
    }
}

impl Proxy {
    pub fn answer(&self, guest: &UnixStream) {
        let Ok(call) = receive(guest) else { return };
        let reply = match self.run(call, guest) {
            Ok(status) => Reply::Ended(status.into_raw()),
            Err(error) => Reply::Refused(format!("{error:#}")),
        };
        let _ = send(guest, &reply);
    }

    fn run(&self, mut call: Call, guest: &UnixStream) -> Result<ExitStatus> {
        let changed = rules::check(&call.name, &mut call.arguments)?;
        if call.name == "scancel" || !changed.is_empty() {
            clusters::check(&call, &self.cluster)?;
        }
        for jobs in &changed {
            self.check_tagged(jobs)?;
        }
        let mut command = self.commands.need(&call.name)?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A directory may be the guest's alone, and only sbatch needs it.
        if call.name == "sbatch" || Path::new(&call.cwd).is_dir() {
            command.current_dir(&call.cwd);
        }
        let (passed, others): (Vec<_>, Vec<_>) = call.env.iter().partition(|(name, value)| {
            rules::is_harmless(name) && !clusters::names_own(name, value, &self.cluster)
        });
        command.envs(passed.into_iter().cloned());
        let mut _script_folder = None;
        if call.name == "sbatch" {
            let hold = |name: &OsString| OsStr::from_bytes(&held::hold(name.as_bytes())).to_owned();
            command.envs(others.into_iter().map(|(name, value)| (hold(name), value)));
            // sbatch complains if it has none. The plugin keeps this one from the job.
            command.env("PATH", SYSTEM_PATH.join(":"));
            // An sbatch that lacks our plugin does not know this option, and so submits nothing.
            command.env(held::FROM_GUEST, &self.cluster).arg(format!("--tee={}", self.level));
            if let Some(script) = &call.script {
                _script_folder = place(script, &mut call.arguments, &mut command)?;
            }
        }
        command.args(&call.arguments);
        imitate(&mut command, &call);
        let mut child = command.spawn().with_context(|| {
            format!("cannot run it in {} on the node; change directory", call.cwd.to_string_lossy())
        })?;
        if copy_output(&mut child, guest).is_err() {
            let _ = child.kill();
        }
        Ok(child.wait()?)
    }

    /// A guest must not start or redirect a job that runs outside a TEE.
    fn check_tagged(&self, jobs: &str) -> Result<()> {
        let options = ["--noheader", "--local", "--all", "--states=all", "--Format=admin_comment:"];
        let listed =
            self.commands.need("squeue")?.args(options).arg(format!("--jobs={jobs}")).output()?;
        let comments = String::from_utf8_lossy(&listed.stdout);
        ensure!(
            !comments.is_empty() && comments.lines().all(|line| line.contains(comment::MARK)),
            "{jobs} is not a tagged job in the queue, and a guest may change no other; run this outside"
        );
        Ok(())
    }
}

/// Gives sbatch a script that it cannot read by itself. Keep the result until sbatch has ended.
fn place(
    script: &Script,
    arguments: &mut [OsString],
    sbatch: &mut Command,
) -> Result<Option<TempDir>> {
    let Some(argument) = script.argument.and_then(|at| arguments.get_mut(at)) else {
        sbatch.stdin(read_only_copy("script", &script.content)?);
        return Ok(None);
    };
    let folder = files::private_tempdir(tmpdir::PARENT, ".tmp")?;
    // The job is named after it.
    let path = folder.path().join(Path::new(argument).file_name().unwrap_or("script".as_ref()));
    fs::write(&path, &script.content)?;
    *argument = path.into();
    Ok(Some(folder))
}

/// sbatch passes its umask and soft limits on to the job.
fn imitate(command: &mut Command, call: &Call) {
    let within_own = |wanted: &Limit| {
        let own = Limit::get(wanted.resource).ok()?;
        Some(Limit { soft: wanted.soft.min(own.hard), ..own })
    };
    limit(command, call.limits.iter().filter_map(within_own).collect());
    let mask = Mode::from_bits_truncate(call.umask);
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(move || {
            umask(mask);
            Ok(())
        })
    };
}

/// Fails if the guest's command has gone.
fn copy_output(child: &mut Child, guest: &UnixStream) -> Result<()> {
    let (mut stdout, mut stderr) = (child.stdout.take(), child.stderr.take());
    while stdout.is_some() || stderr.is_some() {
        let (out, err) = (stdout.as_ref().map(AsFd::as_fd), stderr.as_ref().map(AsFd::as_fd));
        let [has_out, has_err, has_gone] = readable([out, err, Some(guest.as_fd())], None)?;
        ensure!(!has_gone);
        if has_out {
            copy_chunk(&mut stdout, Stream::Stdout, guest)?;
        }
        if has_err {
            copy_chunk(&mut stderr, Stream::Stderr, guest)?;
        }
    }
    Ok(())
}

/// Takes the pipe away at its end.
fn copy_chunk(pipe: &mut Option<impl Read>, stream: Stream, guest: &UnixStream) -> Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut chunk))? {
        0 => *pipe = None,
        count => send(guest, &Reply::Output(stream, chunk[..count].into()))?,
    }
    Ok(())
}
