//! Finding the programs that the site file names. The job's own PATH must not choose its launcher.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use teesched_common::process::is_executable;

pub const SYSTEM_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// Finds a program that the site file names, by its absolute path or in the system's directories.
pub fn system_program(name: &Path) -> Result<PathBuf> {
    let mut candidates = SYSTEM_PATH.iter().map(|folder| Path::new(folder).join(name));
    candidates.find(|path| is_executable(path)).with_context(|| {
        format!(
            "{} is not installed on this node; install it, or give its full path in teesched.toml",
            name.display()
        )
    })
}
