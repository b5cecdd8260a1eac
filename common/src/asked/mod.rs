//! The ways of asking for a level that Slurm itself does not read. The submit host's plugin, the
//! controller, a node and a guest's `srun` all apply them.

pub mod command;
pub mod lines;
pub mod script;
pub mod shell;

use std::cell::LazyCell;

use command::{Program, has};

use crate::site::{Site, is_tag, split_levels};

/// Each of these tags a job or a step as `--tee` does, whichever command it is named after.
pub const VARIABLES: [&str; 5] =
    ["TEESCHED_LEVEL", "SBATCH_TEE", "SRUN_TEE", "SALLOC_TEE", "SLURM_TEE"];
/// What people call a TEE, alone or as in `sev-snp`, and may take for a level.
const KINDS: &str = "sev snp sevsnp tdx sgx sgx1 sgx2";
const QUALIFIERS: &str = "amd intel es";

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
        let site = LazyCell::new(site);
        for program in programs {
            let Some(text) = program.text() else { continue };
            // Only a shell's quotes can be followed.
            let text = if program.is_shell(&text) { &text } else { script::header_of(&text) };
            let directives = script::scan(text);
            let lines = LazyCell::new(|| text.lines().collect::<Vec<_>>());
            // Any program may be given to srun, and its comments may describe a --tee of its own.
            let is_meant = |(value, line): &(String, usize)| {
                let mark = lines.get(line - 1).and_then(|line| line.split_whitespace().next());
                mark.is_some_and(|mark| mark.eq_ignore_ascii_case("#SBATCH"))
                    || site.level_meant(value).is_some()
            };
            levels.extend(directives.levels);
            levels.extend(directives.unread.into_iter().filter(is_meant).map(|(value, _)| value));
        }
        let others = programs.iter().filter(|program| !program.takes_levels());
        let misplaced = others.flat_map(|program| values_among(&program.arguments));
        Self { levels, misplaced: misplaced.filter(|_| !keeps_arguments(given)).collect() }
    }
}

/// The site as a user's command sees it. Not every submit host has its file.
pub fn site() -> Site {
    Site::discover(None).unwrap_or_else(|_| Site::reference())
}

/// The value of a `NAME=VALUE` entry, if it is one of [`VARIABLES`].
pub fn level_in(entry: &str) -> Option<&str> {
    entry.split_once('=').filter(|(name, _)| VARIABLES.contains(name)).map(|(_, value)| value)
}

/// Whether a command line's own `--tee` options say that any later one is its program's.
pub fn keeps_arguments(given: &[String]) -> bool {
    given.iter().flat_map(|value| split_levels(value)).any(|level| !is_tag(level))
}

/// The value of each argument that reads like `--tee=LEVEL`, `--tee LEVEL`, `--tee-level=LEVEL` or
/// `--tee-platform=NAME`.
pub fn values_among(arguments: &[impl AsRef<str>]) -> Vec<String> {
    let value = |at: usize| {
        let word = arguments[at].as_ref().strip_prefix(script::is_dash)?;
        let (option, rest) = word.trim_start_matches(script::is_dash).split_at_checked(3)?;
        let ending =
            ["-level", "_level", "-platform"].iter().find_map(|end| rest.strip_prefix(end));
        let rest = ending.unwrap_or(rest);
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
        let mut parts = word.split(['-', '_']).filter(|part| !has(QUALIFIERS, part)).peekable();
        let is_kind = parts.peek().is_some() && parts.all(|part| has(KINDS, part));
        let names_a_tee = is_kind || site.platforms.contains_key(&word);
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
