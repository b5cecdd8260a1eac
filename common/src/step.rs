//! What a step of a tagged job may ask for. A node's plugin and a guest's `srun` both apply this.

use std::collections::BTreeSet;

use crate::site::{Platform, is_tag, split_levels};
use crate::{Error, Result, fail};

const MAX_PORTS: usize = 16;
pub const NO_CONTAINER: &str = "--container and --container-image would start outside the TEE; \
    start the container from the script instead";
/// How the refusal of a GPU goes on.
pub const NO_GPU: &str = "whose memory is outside the TEE; remove that request";
pub const PLATFORM_ALONE: &str = "--tee-platform alone protects nothing; add --tee=LEVEL";
pub const TOO_MANY_TASKS: &str = "the TEE's memory takes more CPUs under MaxMemPerCPU, and srun \
    would run the command on those too; add --ntasks=1";

/// A step's own `--tee` options, which it may have inherited.
#[derive(Debug, Clone, Default)]
pub struct StepOptions {
    /// Every `--tee`, joined by commas.
    pub levels: Option<String>,
    pub platform: Option<String>,
    pub record: Option<String>,
    /// Every `--tee-port`, joined by commas.
    pub ports: Option<String>,
}

/// Reads `--tee-port`'s values, which commas separate.
pub fn ports(list: &str) -> Result<Vec<u16>> {
    let port = |word: &str| {
        word.trim().parse().ok().filter(|port| *port > 0).ok_or_else(|| {
            let shown: String = word.chars().take(32).collect();
            Error(format!("--tee-port={shown:?} is not a port; give a number such as 8888"))
        })
    };
    let ports = list.split(',').map(port).collect::<Result<BTreeSet<u16>>>()?;
    if ports.len() > MAX_PORTS {
        fail!("--tee-port names {} ports; give at most {MAX_PORTS}", ports.len());
    }
    Ok(Vec::from_iter(ports))
}

impl StepOptions {
    /// The levels that ask for protection.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.levels.iter().flat_map(|levels| split_levels(levels)).filter(|level| is_tag(level))
    }

    /// A step never reaches the controller's plugin, so it can ask for no more than its job has:
    /// this platform, which `meets` these levels, and the ports that are `served`.
    pub fn objection(
        &self,
        platform: &Platform,
        meets: &[String],
        served: &[u16],
    ) -> Option<String> {
        let label = platform.label();
        let is_met = |level: &str| meets.iter().any(|met| met.eq_ignore_ascii_case(level));
        let are_served = |list: &&String| {
            ports(list).is_ok_and(|asked| asked.iter().all(|port| served.contains(port)))
        };
        if let Some(level) = self.tags().find(|level| !is_met(level)) {
            Some(format!(
                "this step asks for --tee={level}, but its allocation on {label} meets only: {}; a step cannot change that, so give that level to sbatch or salloc",
                meets.join(", ")
            ))
        } else if let Some(other) = self.platform.as_ref().filter(|name| **name != platform.name) {
            Some(format!(
                "this step asks for platform {other}, but its allocation is on {label}; give --tee-platform to sbatch or salloc"
            ))
        } else if let Some(list) = self.ports.as_ref().filter(|list| !are_served(list)) {
            // Slurm may report one option twice.
            let list = Vec::from_iter(list.split(',').collect::<BTreeSet<_>>()).join(",");
            Some(format!(
                "this step asks for --tee-port={list}, which its allocation lacks; give it to sbatch or salloc"
            ))
        } else {
            self.record
                .as_ref()
                .map(|_| "a tagged job is recorded as a whole; give --tee-record to sbatch".into())
        }
    }
}
