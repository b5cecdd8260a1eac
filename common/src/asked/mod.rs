//! The ways of asking for a level that Slurm itself does not read. The submit host's plugin, the
//! controller, a node and a guest's `srun` all apply them.

pub mod command;
pub mod script;
mod shell;

use command::Program;

use crate::site::{Site, is_tag, split_levels};

/// Each of these tags a job or a step as `--tee` does, whichever command it is named after.
pub const VARIABLES: [&str; 5] =
    ["TEESCHED_LEVEL", "SBATCH_TEE", "SRUN_TEE", "SALLOC_TEE", "SLURM_TEE"];
/// What people call a TEE, and may take for a level.
const KINDS: [&str; 4] = ["sev", "snp", "tdx", "sgx"];

/// What a command of Slurm's is asked for, beside its `--tee` options.
#[derive(Debug, Default)]
pub struct Asked {
    /// From variables, and from the `#SBATCH` lines of the scripts that it would run.
    pub levels: Vec<String>,
    /// The value of each `--tee` among the programs' own arguments.
    pub misplaced: Vec<String>,
}

impl Asked {
    /// Reads this process's environment too. `given` are the `--tee` options of its command line,
    /// and `export` is its `--export`.
    pub fn of(programs: &[Program], given: &[String], export: Option<&str>) -> Self {
        let inherited = VARIABLES.iter().filter_map(std::env::var_os);
        let exported = export.into_iter().flat_map(|list| list.split(',')).filter_map(level_in);
        let mut levels: Vec<String> =
            inherited.map(|value| value.to_string_lossy().into()).collect();
        levels.extend(exported.map(String::from));
        levels.retain(|level| !level.trim().is_empty());
        for text in programs.iter().filter_map(Program::text) {
            let directives = script::scan(&text);
            // Any program may be given to srun, and its comments may describe a --tee of its own.
            let is_for_slurm = || text.to_ascii_uppercase().contains("SBATCH");
            let is_meant =
                |value: &String| is_for_slurm() || Site::reference().level_meant(value).is_some();
            levels.extend(directives.levels);
            levels.extend(directives.unread.into_keys().filter(is_meant));
        }
        let others = programs.iter().filter(|program| !program.takes_levels());
        let misplaced = others.flat_map(|program| values_among(&program.arguments));
        Self { levels, misplaced: misplaced.filter(|_| !keeps_arguments(given)).collect() }
    }
}

/// The value of a `NAME=VALUE` entry, if it is one of [`VARIABLES`].
pub fn level_in(entry: &str) -> Option<&str> {
    entry.split_once('=').filter(|(name, _)| VARIABLES.contains(name)).map(|(_, value)| value)
}

/// Whether a command line's own `--tee` options say that any later one is its program's.
pub fn keeps_arguments(given: &[String]) -> bool {
    given.iter().flat_map(|value| split_levels(value)).any(|level| !is_tag(level))
}

/// The value of each argument that reads like `--tee=LEVEL` or `--tee LEVEL`.
pub fn values_among(arguments: &[impl AsRef<str>]) -> Vec<String> {
    let value = |at: usize| {
        let word = arguments[at].as_ref().strip_prefix(script::is_dash)?;
        let (option, rest) = word.trim_start_matches(script::is_dash).split_at_checked(3)?;
        let next = arguments.get(at + 1).map(AsRef::as_ref).filter(|_| rest.is_empty());
        let value = next.or(rest.strip_prefix(['=', ':', ' ']))?;
        option.eq_ignore_ascii_case("tee").then(|| value.chars().take(200).collect())
    };
    (0..arguments.len()).filter_map(value).collect()
}

/// Refuses a job or step with the levels `own`, if one of the `misplaced` values asks for more.
/// A program may have a `--tee` of its own, so only what is close to a level's name counts.
pub fn objection(site: &Site, misplaced: &[String], own: &[String]) -> Option<String> {
    let is_lost = |word: &&str| {
        let word = word.to_lowercase();
        let names_a_tee = KINDS.contains(&&*word) || site.platforms.contains_key(&word);
        site.level_meant(&word).map_or_else(
            || names_a_tee && !own.iter().any(|level| is_tag(level)),
            |level| !site.covers(own, level),
        )
    };
    let word = misplaced.iter().flat_map(|value| split_levels(value)).find(is_lost)?;
    let spelling = match site.level_meant(word) {
        Some(level) if level.eq_ignore_ascii_case(word) => String::new(),
        level => format!(", as --tee={}", level.unwrap_or("LEVEL")),
    };
    Some(format!(
        "--tee={word} comes after the script's name, where it is the script's argument; put it before{spelling}, or add --tee=none there if it is the script's own option"
    ))
}
