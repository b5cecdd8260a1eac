//! What a step of a tagged job may ask for. A node's plugin and a guest's `srun` both apply this.

use crate::site::{Platform, is_tag, split_levels};

/// A step's own `--tee` options, which it may have inherited.
#[derive(Debug, Clone, Default)]
pub struct StepOptions {
    /// Every `--tee`, joined by commas.
    pub levels: Option<String>,
    pub platform: Option<String>,
    pub record: Option<String>,
}

impl StepOptions {
    /// The levels that ask for protection.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.levels.iter().flat_map(|levels| split_levels(levels)).filter(|level| is_tag(level))
    }

    /// A step never reaches the controller's plugin, so it can ask for no more than its job has:
    /// this platform, which `meets` these levels.
    pub fn objection(&self, platform: &Platform, meets: &[String]) -> Option<String> {
        let label = platform.label();
        let is_met = |level: &str| meets.iter().any(|met| met.eq_ignore_ascii_case(level));
        if let Some(level) = self.tags().find(|level| !is_met(level)) {
            Some(format!(
                "this step asks for --tee={level}, but its allocation on {label} meets only: {}; a step cannot change that, so give that level to sbatch or salloc",
                meets.join(", ")
            ))
        } else if let Some(other) = self.platform.as_ref().filter(|name| **name != platform.name) {
            Some(format!(
                "this step asks for platform {other}, but its allocation is on {label}; give --tee-platform to sbatch or salloc"
            ))
        } else {
            self.record.as_ref().map(|_| {
                "--tee-record is refused in a tagged job; record an untagged job on sample data"
                    .into()
            })
        }
    }
}
