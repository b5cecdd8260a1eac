//! Running other programs, such as those that unpack and pack a root.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use teesched_common::process::which;

/// Keeps an error to a few lines.
const MAX_QUOTED_WORDS: usize = 80;

pub fn tool(name: &str, package: &str) -> Result<Command> {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/bin:/bin:/usr/sbin:/sbin");
    let found = which(Path::new(name), Some(&path), &std::env::current_dir()?);
    Ok(command(&found.with_context(|| format!("{name} is missing; install {package}"))?))
}

/// It has no signal blocked, and dies with this thread.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("LC_ALL", "C").stdin(Stdio::null());
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            SigSet::empty().thread_set_mask().map_err(|_| ErrorKind::Other.into())
        });
    }
    command
}

/// Returns its output.
pub fn run(command: &mut Command) -> Result<String> {
    run_unless(command, |_| false)
}

/// Also succeeds after a failure that is `harmless`.
pub fn run_unless(command: &mut Command, harmless: fn(&Output) -> bool) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.split_whitespace().take(MAX_QUOTED_WORDS).collect::<Vec<_>>().join(" ");
    ensure!(
        output.status.success() || harmless(&output),
        "{name} failed: {said}; check that the root is whole and readable, and the free space"
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
