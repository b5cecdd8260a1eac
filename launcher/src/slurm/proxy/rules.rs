//! What a guest may ask the node to run. Nothing here lets it choose code that runs outside a TEE.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, bail};
use teesched_common::asked::{self, command::has};

use super::scontrol;

/// These only read or cancel, except for sbatch, whose job the controller sends to a guest.
const ANY_ARGUMENTS: &str = "sacct sbatch scancel sdiag sinfo sprio squeue sreport sshare sstat";
/// Variables that only set options and formats.
const PREFIXES: &str = "SACCT_ SBATCH_ SCANCEL_ SCONTROL_ SINFO_ SPRIO_ SQUEUE_ SREPORT_ SSHARE_ \
    SSTAT_ SLURM_SPANK__SLURM_SPANK_OPTION_tee_";
const NAMES: &str = "HOME LOGNAME SLURM_BITSTR_LEN SLURM_CLUSTERS SLURM_EXIT_ERROR SLURM_HINT \
    SLURM_JOB_NODELIST SLURM_NODELIST SLURM_TIME_FORMAT SLURM_UMASK TZ USER XDG_DATA_HOME";

/// Whether the node's command may see this variable of the guest's.
pub fn is_harmless(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    has(NAMES, &name)
        || asked::VARIABLES.contains(&&*name)
        || PREFIXES.split_whitespace().any(|prefix| name.starts_with(prefix))
}

/// Refuses a command, or returns the lists of jobs that it would change. It may respell `arguments`.
pub fn check(name: &str, arguments: &mut Vec<OsString>) -> Result<Vec<String>> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let (options, words): (Vec<&str>, Vec<&str>) =
        words.iter().map(AsRef::as_ref).partition(|word: &&str| word.starts_with('-'));
    let verb = words.first().map(|verb| verb.to_lowercase());
    match (name, verb.as_deref()) {
        _ if has(ANY_ARGUMENTS, name) => {}
        (_, None) if matches!(options[..], ["--version" | "-V" | "--help"]) => {}
        ("sacctmgr", Some("list" | "show")) => {}
        ("scontrol", Some(_)) => return scontrol::check(arguments),
        _ => bail!(
            "this cannot be done from a TEE guest; run it outside, or use sbatch or srun in the guest"
        ),
    }
    Ok(Vec::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_could_run_something_on_a_node_is_refused() {
        for line in [
            "salloc id",
            "srun id",
            "srun -V id",
            "strigger --set --program=/bin/id",
            "scrontab",
            "sbcast a b",
            "scontrol",
            "scontrol -M show",
            "scontrol -M show reconfigure",
            "scontrol -u show reconfigure",
            "scontrol rec",
            "scontrol update JobId=7 StdOut=/x",
            "scontrol update job 7 wo /x",
            "scontrol update job 7 nice stdout=/x",
            "scontrol update Name=x",
            "scontrol update comment job=7",
            "scontrol release jobname=x",
            "scontrol release 1[0-5]2",
            "sacctmgr -i archive dump script=/x",
        ] {
            let mut words = line.split(' ');
            let name = words.next().unwrap();
            assert!(check(name, &mut words.map(Into::into).collect()).is_err(), "{line}");
        }
    }
}
