//! Starting the command as if the profiler were not there.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, execvp, fork, pipe2};
use teesched_common::process::which;

use crate::signals;

#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}: {}; check its name, its permissions and PATH", errno.desc())]
pub struct CannotRun {
    program: String,
    errno: Errno,
}

impl CannotRun {
    /// The codes that shells use.
    pub fn exit_code(&self) -> i32 {
        if self.errno == Errno::ENOENT { 127 } else { 126 }
    }
}

pub struct Command(Vec<CString>);

impl Command {
    pub fn new(words: &[OsString]) -> Result<Self> {
        anyhow::ensure!(!words.is_empty(), "no command to run; give one after `--`");
        Ok(Self(words.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?))
    }

    /// Slurm also looks for a program in the working directory, after PATH.
    pub fn as_slurm_finds_it(words: &[OsString]) -> Result<Self> {
        let mut words = words.to_vec();
        if let Some(program) = words.first_mut().filter(|word| !word.as_bytes().contains(&b'/')) {
            let on_path =
                which(program.as_ref(), std::env::var_os("PATH").as_deref(), "".as_ref()).is_some();
            if !on_path && Path::new(program).is_file() {
                *program = Path::new(".").join(&*program).into();
            }
        }
        Self::new(&words)
    }

    /// The command as the last arguments of another.
    pub fn under(&self, words: &[OsString]) -> Result<Self> {
        Ok(Self([Self::new(words)?.0, self.0.clone()].concat()))
    }

    /// The base name only: arguments and directories may be sensitive.
    pub fn program(&self) -> Option<String> {
        let path = self.0[0].to_string_lossy();
        Some(teesched_common::profile::label(Path::new(&*path).file_name()?.to_str()?))
    }

    fn cannot_run(&self, errno: Errno) -> CannotRun {
        CannotRun { program: self.0[0].to_string_lossy().into_owned(), errno }
    }

    /// Replaces this process with the command.
    pub fn exec(&self, mask: &SigSet) -> CannotRun {
        signals::restore(mask);
        let Err(errno) = execvp(&self.0[0], &self.0);
        self.cannot_run(errno)
    }

    /// Forks a process that waits to become the command, so that counters can attach first.
    /// `prepare` runs in it just before it does.
    pub fn hold(&self, mask: &SigSet, prepare: impl Fn() -> nix::Result<()>) -> Result<Held<'_>> {
        let (gate_out, gate) = pipe2(OFlag::O_CLOEXEC)?;
        let (failure, failure_in) = pipe2(OFlag::O_CLOEXEC)?;
        // SAFETY: the profiler has one thread.
        match unsafe { fork() }.context("cannot start a process; check `ulimit -u`")? {
            ForkResult::Parent { child } => {
                Ok(Held { pid: child, command: self, gate: gate.into(), failure: failure.into() })
            }
            ForkResult::Child => {
                drop(gate);
                // SIGKILL cannot be forwarded, but whoever sends it means the command.
                let _ = prctl::set_pdeathsig(Signal::SIGKILL);
                if File::from(gate_out).read_exact(&mut [0]).is_ok() {
                    let errno = prepare().err().unwrap_or_else(|| self.exec(mask).errno);
                    let _ = File::from(failure_in).write_all(&(errno as i32).to_ne_bytes());
                }
                // SAFETY: leaves without running the parent's destructors.
                unsafe { libc::_exit(127) }
            }
        }
    }
}

/// Dropping it unreleased ends the waiting process.
pub struct Held<'a> {
    pub pid: Pid,
    command: &'a Command,
    gate: File,
    failure: File,
}

impl Held<'_> {
    /// Lets the process go on, without waiting for it.
    pub fn open_gate(&mut self) {
        let _ = self.gate.write_all(&[1]);
    }

    /// Waits until the process has become the command, or gives the reason that it could not.
    pub fn failure(&mut self) -> Option<Errno> {
        let mut errno = [0; 4];
        self.failure.read_exact(&mut errno).ok()?;
        Some(Errno::from_raw(i32::from_ne_bytes(errno)))
    }

    /// Lets the process go on, and waits until it has become the command.
    pub fn release(mut self) -> Result<(), CannotRun> {
        self.open_gate();
        self.failure().map_or(Ok(()), |errno| Err(self.command.cannot_run(errno)))
    }
}
