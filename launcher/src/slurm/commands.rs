//! Slurm's own programs on this node.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use teesched_common::{files, slurm};

use crate::job::Job;
use crate::programs::SYSTEM_PATH;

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
    pub slurm_conf: PathBuf,
}

impl Commands {
    /// One that only root can change, with nothing of the job's.
    pub fn get(&self, name: &str) -> Option<Command> {
        let is_it = |path: &&PathBuf| path.ends_with(name) && files::check_trusted(path, 0).is_ok();
        let mut command = Command::new(self.programs.iter().find(is_it)?);
        command.arg0(name).env_clear().env("SLURM_CONF", &self.slurm_conf).current_dir("/");
        Some(command)
    }
}
