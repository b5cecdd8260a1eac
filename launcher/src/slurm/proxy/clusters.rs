//! A guest changes jobs only on its own cluster. The plugin sees to that for sbatch, whose script can
//! name a cluster too.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, bail};
use teesched_common::slurm::options;
use teesched_protocol::slurm::Call;

const VARIABLES: [&str; 2] = ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"];
/// The short options of scancel and scontrol that take a value.
const VALUE_LETTERS: &str = "AMnpqRstuw";

/// Whether a variable only names the cluster that a command would use without it.
pub fn names_own(name: &OsStr, value: &OsStr, own: &str) -> bool {
    VARIABLES.iter().any(|known| name == *known)
        && (value.is_empty() || value.eq_ignore_ascii_case(own))
}

/// Refuses an scancel or scontrol that names another cluster.
pub fn check(call: &Call, own: &str) -> Result<()> {
    let is_other = |cluster: &String| !cluster.eq_ignore_ascii_case(own);
    let by_option = in_options(&call.arguments).into_iter().find(is_other);
    let by_variable = call
        .env
        .iter()
        .find(|(name, value)| name == VARIABLES[0] && !names_own(name, value, own))
        .map(|(_, value)| value.to_string_lossy().into_owned());
    if let Some(other) = by_option.or(by_variable) {
        bail!(
            "a TEE guest changes jobs only on its own cluster, {own}, and not on {other}; \
             leave out --clusters, and unset SLURM_CLUSTERS"
        );
    }
    Ok(())
}

/// Whatever getopt could take for a value of `-M`, `--clusters` or `--sibling`.
fn in_options(arguments: &[OsString]) -> Vec<String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let is_flag = |letter| !VALUE_LETTERS.contains(letter);
    let values = options::values(&words, "--cl[usters] --si[bling]", Some('M'), is_flag);
    values.into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cluster_is_found_however_the_option_is_spelt() {
        let of =
            |line: &str| super::in_options(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        for line in ["-M b", "-Mb", "-QvMb 7", "--cl b", "--cluster=b", "--sib=b", "-n -- -M b"] {
            assert_eq!(of(line), ["b"], "{line}");
        }
        assert_eq!(of("-nMine --signal=TERM --ctld -- 7"), [""; 0]);
    }
}
