//! The `--tee` options as they travel in a job's SPANK environment. Users control all of it.

use teesched_common::held;
use teesched_common::site::split_levels;

/// Slurm's own copy of the last `--tee`.
const LAST_LEVEL: &str = "_SLURM_SPANK_OPTION_tee_tee";

#[derive(Debug, Clone, Default, PartialEq)]
#[allow(clippy::struct_excessive_bools)]
pub struct Options<'a> {
    pub levels: Vec<&'a str>,
    pub profile: Option<&'a str>,
    /// Why sbatch could not read the profile.
    pub profile_error: Option<&'a str>,
    pub record: Option<&'a str>,
    /// When sbatch was given `record`.
    pub submitted_ms: Option<u64>,
    pub max_slowdown: Option<&'a str>,
    pub platform: Option<&'a str>,
    pub keep_time: bool,
    pub ports: Option<&'a str>,
    /// The launcher sets this for a guest's `sbatch`, and the guest cannot take it away.
    pub from_guest: bool,
    pub test_only: bool,
    /// An salloc with no command.
    pub shell: bool,
    /// An salloc that runs nothing outside a step.
    pub steps_only: bool,
    /// The first program that salloc would run, if it would start no step.
    pub native: Option<&'a str>,
    /// The values of `--tee` among the arguments of srun's or salloc's command, or of `--wrap`.
    pub misplaced: Option<&'a str>,
    /// Any `--tee` among the script's arguments is its own.
    pub keeps_arguments: bool,
    /// The names, with commas, of the options that cannot reach a sealed script.
    pub feeding: Option<&'a str>,
    /// An option of pyxis, which starts a container.
    pub pyxis: bool,
    /// Slurm's own copy of an option other than `--tee`.
    pub other: Option<&'a str>,
    /// An option of another SPANK plugin.
    pub foreign: Option<&'a str>,
    /// Believed only in the prolog: the controller removes any that a client sends.
    pub decision: Option<&'a str>,
}

impl<'a> Options<'a> {
    /// Reads `NAME=VALUE` entries. Slurm treats `NAME` and `SPANK_NAME` as one.
    pub fn read(entries: impl IntoIterator<Item = &'a str>) -> Self {
        let mut options = Self::default();
        for (name, value) in entries.into_iter().filter_map(|entry| entry.split_once('=')) {
            match name.strip_prefix("SPANK_").unwrap_or(name) {
                // An earlier release sent the variable's level apart, and its jobs may still be queued.
                "TEESCHED_LEVELS" | "TEESCHED_INHERITED" | LAST_LEVEL => {
                    options.levels.extend(split_levels(value));
                }
                "TEESCHED_PROFILE" => options.profile = Some(value),
                "TEESCHED_PROFILE_ERROR" => options.profile_error = Some(value),
                "TEESCHED_RECORD" => options.record = Some(value),
                "TEESCHED_SUBMITTED_MS" => options.submitted_ms = value.parse().ok(),
                "TEESCHED_MAX_SLOWDOWN" => options.max_slowdown = Some(value),
                "TEESCHED_ON_PLATFORM" => options.platform = Some(value),
                "TEESCHED_KEEP_TIME" => options.keep_time = true,
                "TEESCHED_SHELL" => options.shell = true,
                "TEESCHED_STEPS_ONLY" => options.steps_only = true,
                "TEESCHED_NATIVE" => options.native = Some(value),
                "TEESCHED_MISPLACED" => options.misplaced = Some(value),
                "TEESCHED_KEEPS_ARGUMENTS" => options.keeps_arguments = true,
                "TEESCHED_FEEDING" => options.feeding = Some(value),
                "TEESCHED_TEST_ONLY" => options.test_only = true,
                "TEESCHED_DECISION" => options.decision = Some(value),
                "TEESCHED_PORTS" => options.ports = Some(value),
                held::FROM_GUEST => options.from_guest = true,
                name => {
                    let Some(option) = held::spank_option(name) else { continue };
                    options.pyxis |= option.starts_with("pyxis_");
                    match option.strip_prefix("tee_") {
                        Some(own) => options.other = Some(own),
                        None => options.foreign = options.foreign.or(Some(option)),
                    }
                }
            }
        }
        options
    }

    /// Whether any is given that does nothing for a job without a level.
    pub fn affect_routing(&self) -> bool {
        self.profile.or(self.profile_error).or(self.max_slowdown).or(self.ports).is_some()
            || self.keep_time
    }
}
