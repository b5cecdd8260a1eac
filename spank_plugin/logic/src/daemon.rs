//! The Slurm daemon that a plugin is loaded into.

use std::path::PathBuf;

use teesched_common::load::MemoryRules;
use teesched_common::site::Site;

pub type Logger = Box<dyn Fn(&str) + Send>;
/// Takes munged's socket and a payload.
pub type Sign = Box<dyn Fn(Option<&str>, &str) -> Result<String, String> + Send>;

/// Logging, munge and Slurm's lists of hosts, which the C side provides.
pub trait Services {
    /// The daemon's error log, for use from any thread.
    fn logger(&self) -> Logger;
    fn signer(&self) -> Sign;
    /// The names in a list such as `n[1-3],big`, joined by commas. Empty if it is no such list.
    fn hosts(&self, list: &str) -> String;
    /// Returns the payload and the uid that signed it.
    fn verify(&self, socket: Option<&str>, credential: &str) -> Result<(String, u32), String>;
}

pub struct Daemon<'a> {
    pub config: PathBuf,
    /// Where the daemon keeps last good files and verdicts.
    pub state_dir: PathBuf,
    pub cluster: String,
    pub auth_info: String,
    /// `gres:` or `gres/`, by Slurm release.
    pub gres_prefix: String,
    pub slurm_uid: u32,
    pub settings: Settings,
    pub services: &'a dyn Services,
}

/// What slurm.conf says that bears on a tagged job.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
#[allow(clippy::struct_excessive_bools)]
pub struct Settings {
    /// In MiB; 0 where not set.
    pub default_mem_per_cpu: u64,
    pub default_mem_per_node: u64,
    pub max_mem_per_cpu: u64,
    pub max_array_size: u32,
    pub prolog_at_alloc: bool,
    /// With this, slurmstepd runs the prolog and leaves out the plugins' part of it.
    pub prolog_in_job: bool,
    pub burst_buffers: bool,
    /// A bare salloc's shell is a step.
    pub interactive_step: bool,
}

impl Settings {
    pub fn memory(&self) -> MemoryRules {
        let set = |mib: u64| Some(mib).filter(|mib| *mib > 0);
        MemoryRules {
            default_per_cpu_mib: set(self.default_mem_per_cpu),
            default_per_node_mib: set(self.default_mem_per_node),
            max_per_cpu_mib: set(self.max_mem_per_cpu),
        }
    }
}

impl Daemon<'_> {
    pub fn log(&self, message: &str) {
        self.services.logger()(message);
    }

    /// The site's munge socket, else Slurm's.
    pub fn munge_socket<'s>(&'s self, site: &'s Site) -> Option<&'s str> {
        let own = site.munge_socket.as_ref().and_then(|path| path.to_str());
        own.or_else(|| teesched_common::slurm::munge_socket(&self.auth_info))
    }
}
