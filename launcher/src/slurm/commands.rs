//! Slurm's own programs on this node.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use teesched_common::files;

use crate::job::Job;
use crate::programs::SYSTEM_PATH;

const SLURM_COMMANDS: &str = "sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol \
    scrontab sdiag sinfo sprio squeue sreport srun sshare sstat strigger";

/// Slurm's own programs, wherever the job would find them. A wrapper script is left alone, since it
/// ends in one of these.
pub fn all(job: &Job) -> BTreeSet<PathBuf> {
    let path = std::env::split_paths(job.variable("PATH").unwrap_or_default());
    let folders =
        path.chain(SYSTEM_PATH.map(PathBuf::from)).filter(|dir| dir.join("srun").exists());
    let is_binary = |path: &Path| {
        let mut magic = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && &magic == b"\x7fELF"
    };
    folders
        .flat_map(|folder| {
            SLURM_COMMANDS.split_whitespace().filter_map(move |name| {
                folder.join(name).canonicalize().ok().filter(|real| real.ends_with(name))
            })
        })
        .filter(|path| is_binary(path))
        .collect()
}

/// The node's own srun among `commands`, with nothing of the job's but where to find the controller.
pub fn srun(job: &Job, commands: &[OsString]) -> Option<Command> {
    let mut paths = commands.iter().map(Path::new);
    let srun = paths.find(|p| p.ends_with("srun") && files::check_trusted(p, 0).is_ok())?;
    let settings = ["SLURM_CONF", "SLURM_CONF_SERVER"];
    let mut command = Command::new(srun);
    command
        .env_clear()
        .envs(settings.iter().filter_map(|name| Some((name, job.variable(name)?))))
        .current_dir("/");
    Some(command)
}
