//! Finding Gramine on this node.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::command::system_program;
use crate::job::{Job, is_executable};

pub struct Installation {
    /// `gramine-direct` or `gramine-sgx`. Its tools are beside it.
    pub runner: PathBuf,
    /// Holds the library OS and the patched C library.
    pub lib_dir: PathBuf,
}

impl Installation {
    pub fn find(job: &Job) -> Result<Self> {
        let name = Path::new(if job.platform.emulated { "gramine-direct" } else { "gramine-sgx" });
        let runner = match &job.platform.gramine.bin_dir {
            Some(folder) => Some(folder.join(name)).filter(|p| p.is_absolute() && is_executable(p)),
            // Under Slurm the job's own PATH must not choose its launcher.
            None if job.order.is_some() => system_program(name).ok(),
            None => job.which(name).or_else(|| system_program(name).ok()),
        };
        let runner = runner.with_context(|| {
            format!(
                "{} was not found on this node; install Gramine, or set `bin_dir` in \
                 [platform.{}.gramine] to the full path of its directory",
                name.display(),
                job.platform.name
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
