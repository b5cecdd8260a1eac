//! Slurm's own programs on this node.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::SigSet;
use teesched_common::order::Order;
use teesched_common::process::which;
use teesched_common::{files, slurm};

use crate::job::Job;
use crate::process::preload;
use crate::programs::SYSTEM_PATH;

const DEAF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/deaf.so"));

/// Slurm's own programs, wherever the job would find them. A wrapper script is left alone, since it
/// ends in one of these.
pub fn all(job: &Job, order: Option<&Order>) -> BTreeSet<PathBuf> {
    let path = std::env::split_paths(job.variable("PATH").unwrap_or_default());
    let path = path.chain(order.and_then(|order| order.slurm_bin.clone()));
    let folders =
        path.chain(SYSTEM_PATH.map(PathBuf::from)).filter(|dir| dir.join("srun").exists());
    let is_binary = |path: &Path| {
        let mut magic = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && &magic == b"\x7fELF"
    };
    folders
        .flat_map(|folder| {
            slurm::COMMANDS.split_whitespace().filter_map(move |name| {
                folder.join(name).canonicalize().ok().filter(|real| real.ends_with(name))
            })
        })
        .filter(|path| is_binary(path))
        .collect()
}

/// The programs that the launcher may run for a job: the node's own, talking to the node's cluster.
#[derive(Clone)]
pub struct Commands {
    pub programs: BTreeSet<PathBuf>,
    slurm_conf: PathBuf,
}

impl Commands {
    pub fn of(job: &Job, order: &Order) -> Self {
        Self { programs: all(job, Some(order)), slurm_conf: order.slurm_conf.clone() }
    }

    /// One that only root can change, with nothing of the job's.
    pub fn get(&self, name: &str) -> Option<Command> {
        let is_it = |path: &&PathBuf| path.ends_with(name) && files::check_trusted(path, 0).is_ok();
        let mut command = Command::new(self.programs.iter().find(is_it)?);
        command.arg0(name).env_clear().env("SLURM_CONF", &self.slurm_conf).current_dir("/");
        Some(command)
    }

    pub fn need(&self, name: &str) -> Result<Command> {
        self.get(name).with_context(|| {
            format!("the node has no {name} that only root can change; run it outside")
        })
    }

    /// What it prints.
    pub fn scontrol(&self, words: &[&str]) -> Result<Vec<u8>> {
        let done = self.need("scontrol")?.args(words).stdin(Stdio::null()).output()?;
        let said = String::from_utf8_lossy(&done.stderr);
        ensure!(done.status.success(), "`scontrol {}` failed: {}", words.join(" "), said.trim());
        Ok(done.stdout)
    }

    /// One of the controller's.
    pub fn setting(&self, key: &str) -> Result<Option<String>> {
        let value =
            |line: &str| Some(line.strip_prefix(key)?.trim().strip_prefix('=')?.trim().into());
        Ok(String::from_utf8_lossy(&self.scontrol(&["show", "config"])?).lines().find_map(value))
    }

    /// The `srun` of a step of the launcher's own, with a task on each of `nodes`. It takes nothing
    /// from the job's other steps, and no signal but SIGKILL ends it.
    pub fn own_step(&self, job_id: u32, name: &str, nodes: usize) -> Result<Command> {
        let mut srun = self.need("srun")?;
        srun.args([format!("--jobid={job_id}"), format!("--job-name={name}")])
            .args([format!("--nodes={nodes}"), format!("--ntasks={nodes}")])
            .args(["--overlap", "--mem=0", "--gres=none", "--mpi=none"])
            .process_group(0);
        // It stays open in this process, for the command's sake.
        std::mem::forget(preload(&mut srun, DEAF)?);
        // SAFETY: the closure makes one system call.
        unsafe { srun.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        Ok(srun)
    }
}

/// Whether a task is this very program with that word, as in a step of the launcher's own.
pub fn is_own_step(argv: &[OsString], word: &str) -> bool {
    matches!(argv, [program, given] if given == word
        && std::env::current_exe().is_ok_and(|own| own.as_os_str() == program))
}

/// What this node lacks for the Slurm that runs inside its guests.
pub fn missing_daemons() -> Vec<anyhow::Error> {
    let path = std::env::var_os("PATH");
    let srun =
        which("srun".as_ref(), path.as_deref(), "/".as_ref()).and_then(|at| at.canonicalize().ok());
    let Some(srun) = srun else {
        return vec![anyhow!(
            "srun is not on PATH, so its daemons cannot be checked; add Slurm's bin"
        )];
    };
    slurm::DAEMONS
        .iter()
        .filter_map(|name| Some(slurm::daemon(name, &srun).err()?.into()))
        .collect()
}
