//! The submit host's part: files are read there, as the user, never by a daemon.

use std::path::{Path, PathBuf};

use teesched_common::profile::{self, Profile};
use teesched_common::{Error, Result};

/// The profile as the controller needs it. Of the sources, only bounds change a prediction.
pub fn compact_profile(file_or_name: &Path) -> Result<String> {
    let mut profile = Profile::load(file_or_name)?;
    profile.sources.retain(|_, source| source.lower_bound);
    serde_json::to_string(&profile).map_err(|e| Error(e.to_string()))
}

pub fn record_path(file_or_name: &Path) -> Result<PathBuf> {
    std::path::absolute(profile::locate(file_or_name)?)
        .map_err(|e| Error(format!("{e}; give a file or a name")))
}
