//! What a guest may ask the node to run. Nothing here lets it choose code that runs outside a TEE.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, bail, ensure};

/// These only read or cancel, except for sbatch, whose job the controller sends to a guest.
const ANY_ARGUMENTS: &str = "sacct sbatch scancel sdiag sinfo sprio squeue sreport sshare sstat";
/// scontrol's options that take no value, so that the first other word is its command.
const SCONTROL_FLAGS: &str = "--all --details --future --help --hide --json --local --oneliner \
    --quiet --verbose --version --yaml";
const SCONTROL_LETTERS: &str = "adFhoQvV";
const JOB_COMMANDS: &str = "hold release requeue requeuehold uhold";
const UPDATABLE: &str = "arraytaskthrottle comment deadline dependency jobname name nice requeue \
    starttime timelimit timemin";
/// Variables that only set options and formats.
const PREFIXES: &str = "SACCT_ SBATCH_ SCANCEL_ SCONTROL_ SINFO_ SPRIO_ SQUEUE_ SREPORT_ SSHARE_ \
    SSTAT_ SLURM_SPANK__SLURM_SPANK_OPTION_tee_";
const NAMES: &str = "HOME LOGNAME SLURM_BITSTR_LEN SLURM_CLUSTERS SLURM_EXIT_ERROR SLURM_HINT \
    SLURM_JOB_NODELIST SLURM_NODELIST SLURM_TIME_FORMAT SLURM_UMASK TZ USER XDG_DATA_HOME";

fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|item| item == word)
}

/// Whether the node's command may see this variable of the guest's.
pub fn is_harmless(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    has(NAMES, &name) || PREFIXES.split_whitespace().any(|prefix| name.starts_with(prefix))
}

/// Refuses a command, or returns the lists of jobs that it would change.
pub fn check(name: &str, arguments: &[OsString]) -> Result<Vec<String>> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let (options, words): (Vec<&str>, Vec<&str>) =
        words.iter().map(AsRef::as_ref).partition(|word: &&str| word.starts_with('-'));
    let verb = words.first().map(|verb| verb.to_lowercase());
    match (name, verb.as_deref()) {
        _ if has(ANY_ARGUMENTS, name) => {}
        (_, None) if matches!(options[..], ["--version" | "-V" | "--help"]) => {}
        ("sacctmgr", Some("list" | "show")) => {}
        ("scontrol", Some(verb)) => return scontrol(&options, verb, &words[1..]),
        _ => bail!(
            "this cannot be done from a TEE guest; run it outside, or use sbatch or srun in the guest"
        ),
    }
    Ok(Vec::new())
}

fn scontrol(options: &[&str], verb: &str, words: &[&str]) -> Result<Vec<String>> {
    let is_flag = |option: &&&str| {
        has(SCONTROL_FLAGS, option) || option[1..].chars().all(|c| SCONTROL_LETTERS.contains(c))
    };
    if let Some(option) = options.iter().find(|option| !is_flag(option)) {
        bail!("{option} cannot be used in a TEE guest; leave it out, or run this outside");
    }
    if has("ping sho show version", verb) {
        return Ok(Vec::new());
    }
    ensure!(
        verb == "update" || has(JOB_COMMANDS, verb),
        "`{verb}` cannot be used in a TEE guest, which has show, update and {}; run it outside",
        JOB_COMMANDS.replace(' ', ", ")
    );
    let mut jobs = Vec::new();
    for word in words.iter().map(|word| word.to_lowercase()) {
        let (key, value) = word.split_once('=').unwrap_or(("jobid", &word));
        let is_list = !value.is_empty() && value.chars().all(|c| "0123456789_,[]-".contains(c));
        match (verb, key) {
            (_, "job" | "jobid") if is_list => jobs.push(value.into()),
            ("update", _) if has(UPDATABLE, key.trim_end_matches(['+', '-'])) => {}
            ("requeue" | "requeuehold", _) if has("incomplete state=specialexit", &word) => {}
            _ => bail!(
                "`{word}` cannot be used in a TEE guest; name jobs by their ids, or run this outside"
            ),
        }
    }
    ensure!(!jobs.is_empty(), "in a TEE guest, `{verb}` needs the id of a job");
    Ok(jobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(line: &str) -> Option<Vec<String>> {
        let mut words = line.split(' ');
        check(words.next().unwrap(), &words.map(Into::into).collect::<Vec<_>>()).ok()
    }

    #[test]
    fn the_jobs_that_a_command_changes_are_found() {
        assert_eq!(of("scontrol -dd show job 7").unwrap(), [""; 0]);
        assert_eq!(of("scontrol requeue 7_2,8 9").unwrap(), ["7_2,8", "9"]);
        assert_eq!(of("scontrol update TimeLimit+=5 JobId=7").unwrap(), ["7"]);
    }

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
            "scontrol -M show reconfigure",
            "scontrol update JobId=7 StdOut=/x",
            "scontrol update Name=x",
            "scontrol release jobname=x",
            "sacctmgr -i archive dump script=/x",
        ] {
            assert_eq!(of(line), None, "{line}");
        }
    }
}
