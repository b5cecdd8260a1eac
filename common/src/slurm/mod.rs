//! Slurm's commands and their syntax, where it keeps its configuration, and which munged it uses.

pub mod array;
pub mod gres;
pub mod hostlist;
pub mod layout;
pub mod options;
pub mod sbatch;

use std::path::{Path, PathBuf};

/// Slurm's default for the largest batch script.
pub const MAX_SCRIPT_BYTES: u64 = 4 << 20;
pub const COMMANDS: &str = "sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol \
    scrontab sdiag sinfo sprio squeue sreport srun sshare sstat strigger";

/// What a node needs for the Slurm that runs inside its guests.
pub const DAEMONS: [&str; 3] = ["munged", "slurmctld", "slurmd"];

/// The daemon that goes with this `srun`: the one that was installed with it, else the system's.
pub fn daemon(name: &str, srun: &Path) -> crate::Result<PathBuf> {
    let prefixes = srun.ancestors().nth(2).into_iter().chain(["/usr/local", "/usr"].map(Path::new));
    let mut paths = prefixes.map(|prefix| prefix.join("sbin").join(name));
    paths.find(|path| crate::process::is_executable(path)).ok_or_else(|| {
        crate::Error(format!(
            "srun in a guest needs {name}, which is not in this node's /usr/sbin or beside its Slurm; have teesched-guests installed, or a link made there"
        ))
    })
}

/// slurm.conf, where Slurm's own commands look for it. The second is a configless node's copy.
pub fn conf_path() -> PathBuf {
    let usual = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"].map(Path::new);
    let found = || usual.into_iter().find(|path| path.exists()).unwrap_or(usual[0]).into();
    crate::files::path_variable("SLURM_CONF").unwrap_or_else(found)
}

/// The socket in `AuthInfo=socket=PATH,...`, or in plain `AuthInfo=PATH`.
pub fn munge_socket(auth_info: &str) -> Option<&str> {
    let mut items = auth_info.split(',');
    items.find_map(|item| item.strip_prefix("socket=").or(item.starts_with('/').then_some(item)))
}
