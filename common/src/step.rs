//! What a step of a tagged job may ask for. A node's plugin and a guest's `srun` both apply this.

use serde::{Deserialize, Serialize};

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
}

/// The protection that a job has.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Protection {
    platform: String,
    label: String,
    meets: Vec<String>,
}

impl Protection {
    /// `meets` names the levels that the platform meets.
    pub fn new(platform: &Platform, meets: &[String]) -> Self {
        Self { platform: platform.name.clone(), label: platform.label(), meets: meets.into() }
    }

    /// A step never reaches the controller's plugin, so it can ask for no more than its job has.
    pub fn objection(&self, step: &StepOptions) -> Option<String> {
        let Self { platform, label, meets } = self;
        let is_met = |level: &str| meets.iter().any(|met| met.eq_ignore_ascii_case(level));
        if let Some(level) = step.tags().find(|level| !is_met(level)) {
            Some(format!(
                "this step asks for --tee={level}, but its allocation on {label} meets only: {}; a step cannot change that, so give that level to sbatch or salloc",
                meets.join(", ")
            ))
        } else if let Some(other) = step.platform.as_ref().filter(|name| *name != platform) {
            Some(format!(
                "this step asks for platform {other}, but its allocation is on {label}; give --tee-platform to sbatch or salloc"
            ))
        } else {
            step.record.as_ref().map(|_| {
                "--tee-record is refused in a tagged job; record an untagged job on sample data"
                    .into()
            })
        }
    }
}
