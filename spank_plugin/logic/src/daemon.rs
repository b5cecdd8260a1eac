//! The Slurm daemon that a plugin is loaded into.

use std::path::PathBuf;

use teesched_common::site::Site;

pub type Logger = Box<dyn Fn(&str) + Send>;

/// Logging and munge, which the C side provides.
pub trait Services {
    /// The daemon's error log, for use from any thread.
    fn logger(&self) -> Logger;
    fn sign(&self, socket: Option<&str>, payload: &str) -> Result<String, String>;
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
    pub prolog_at_alloc: bool,
    pub services: &'a dyn Services,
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
