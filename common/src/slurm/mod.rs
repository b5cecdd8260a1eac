//! Slurm's commands and their syntax, where it keeps its configuration, and which munged it uses.

pub mod array;
pub mod gres;
pub mod options;
pub mod sbatch;

use std::path::{Path, PathBuf};

pub const COMMANDS: &str = "sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol \
    scrontab sdiag sinfo sprio squeue sreport srun sshare sstat strigger";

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
