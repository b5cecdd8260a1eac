//! Finding Gramine on this node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use teesched_common::process::is_executable;
use teesched_common::site::Platform;

use crate::job::Job;
use crate::programs::system_program;

pub struct Installation {
    /// `gramine-direct` or `gramine-sgx`. Its tools are beside it.
    pub runner: PathBuf,
    /// Holds the library OS.
    pub lib_dir: PathBuf,
}

impl Installation {
    pub fn find(platform: &Platform, job: Option<&Job>) -> Result<Self> {
        let name = Path::new(if platform.emulated { "gramine-direct" } else { "gramine-sgx" });
        let runner = match &platform.gramine.bin_dir {
            Some(folder) => Some(folder.join(name)).filter(|p| p.is_absolute() && is_executable(p)),
            None => job
                .filter(|job| job.is_standalone)
                .and_then(|job| job.which(name))
                .or_else(|| system_program(name).ok()),
        };
        let runner = runner.with_context(|| {
            format!(
                "{} was not found on this node; install Gramine, or set `bin_dir` in \
                 [platform.{}.gramine] to the full path of its directory",
                name.display(),
                platform.name
            )
        })?;
        // The runner is a shell script, and the only place short of Python that names this path.
        let script = fs::read_to_string(&runner).unwrap_or_default();
        let pal = script.lines().find_map(|line| line.strip_prefix("HOST_PAL_PATH="));
        let lib_dir = pal.and_then(|pal| Path::new(pal.trim_matches(['"', '\''])).parent());
        let lib_dir = lib_dir.with_context(|| {
            format!("{} is not Gramine's own script; install Gramine 1.9", runner.display())
        })?;
        Ok(Self { lib_dir: lib_dir.into(), runner })
    }

    /// Where Gramine's Debian packages put it, for showing a manifest on a machine without it.
    pub fn usual() -> Self {
        Self {
            runner: "/usr/bin/gramine-sgx".into(),
            lib_dir: "/usr/lib/x86_64-linux-gnu/gramine".into(),
        }
    }
}

/// The version of the Gramine in the system's directories. `--version` prints `Gramine 1.9 (commit)`.
pub fn usual_version() -> Option<String> {
    let found = |name| system_program(Path::new(name)).ok();
    let program = found("gramine-sgx").or_else(|| found("gramine-direct"))?;
    let output = Command::new(program).arg("--version").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    let mut words = text.lines().next()?.split_whitespace();
    words.find(|word| word.starts_with(|c: char| c.is_ascii_digit())).map(Into::into)
}
