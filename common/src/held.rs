//! The environment of a job that is submitted from a guest.
//!
//! A variable such as `LD_PRELOAD` would run the job's code on the node: in `sbatch`, or in the new
//! job's launcher. So variables are *held* under other names until they reach the new guest.

use std::collections::BTreeMap;

/// Set for an `sbatch` that runs on a guest's behalf, to the name of the guest's cluster.
pub const FROM_GUEST: &str = "TEESCHED_FROM_GUEST";
/// Slurm's request to start from the user's login environment.
pub const LOGIN: &str = "SLURM_GET_USER_ENV";
/// sbatch sends every variable that starts with SLURM_, whatever `--export` says.
const PREFIX: &[u8] = b"SLURM_TEESCHED_HELD_";
const SPANK_OPTION: &str = "_SLURM_SPANK_OPTION_";

pub fn hold(name: &[u8]) -> Vec<u8> {
    [PREFIX, name].concat()
}

/// The real name of a held variable.
pub fn release(name: &[u8]) -> Option<&[u8]> {
    name.strip_prefix(PREFIX)
}

/// The plugin and option, as in `tee_tee_port`, if a variable of this name sets a SPANK option.
pub fn spank_option(name: &str) -> Option<&str> {
    Some(name.split_once(SPANK_OPTION)?.1)
}

/// The `NAME=VALUE` entries that a submitted environment becomes. Only Slurm's own are not held.
pub fn for_node<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
    let split = |entry: &'a [u8]| {
        entry.iter().position(|byte| *byte == b'=').map(|at| (&entry[..at], &entry[at + 1..]))
    };
    let sent: BTreeMap<_, _> = entries.into_iter().filter_map(split).collect();
    let export = sent.get(&b"SLURM_EXPORT_ENV"[..]).copied().unwrap_or(b"ALL");
    let is_exported = |name: &[u8]| {
        let mut items = export.split(|byte| *byte == b',');
        name.starts_with(b"SLURM_")
            || items.any(|item| item == name || item.eq_ignore_ascii_case(b"ALL"))
    };
    let inherited = sent.iter().filter(|(name, _)| release(name).is_some_and(is_exported));
    let mut env: BTreeMap<_, _> = inherited.map(|(name, value)| (name.to_vec(), *value)).collect();
    for (name, value) in &sent {
        if release(name).is_none() && *name != FROM_GUEST.as_bytes() {
            env.insert(if is_for_slurm(name) { name.to_vec() } else { hold(name) }, value);
        }
    }
    env.into_iter().map(|(name, value)| [&name, &b"="[..], value].concat()).collect()
}

/// Whether the node's Slurm may see a variable: it is Slurm's, and chooses no code to run.
fn is_for_slurm(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name);
    let is_another_plugins = name.starts_with("SLURM_SPANK_")
        && !spank_option(&name).is_some_and(|option| option.starts_with("tee_"));
    name.starts_with("SLURM_")
        && !(name.starts_with("SLURM_CONF") || name == LOGIN || is_another_plugins)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `+` stands for the prefix.
    fn on_node(sent: &str) -> String {
        let prefix = std::str::from_utf8(PREFIX).unwrap();
        let entries = for_node(sent.replace('+', prefix).split(' ').map(str::as_bytes));
        String::from_utf8(entries.join(&b' ')).unwrap().replace(prefix, "+")
    }

    #[test]
    fn nothing_that_chooses_code_keeps_its_name() {
        assert_eq!(
            on_node("LD_PRELOAD=x SLURM_CONF=y SLURM_GET_USER_ENV=1 SLURM_SPANK_A=z SLURM_UMASK=7"),
            "+LD_PRELOAD=x +SLURM_CONF=y +SLURM_GET_USER_ENV=1 +SLURM_SPANK_A=z SLURM_UMASK=7"
        );
    }

    #[test]
    fn export_chooses_among_held_variables() {
        assert_eq!(on_node("+A=1 +B=2 B=3"), "+A=1 +B=3");
        assert_eq!(on_node("+A=1 +B=2 SLURM_EXPORT_ENV=B"), "SLURM_EXPORT_ENV=B +B=2");
        assert_eq!(on_node("+A=1 SLURM_EXPORT_ENV=NONE"), "SLURM_EXPORT_ENV=NONE");
    }
}
