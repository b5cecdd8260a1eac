//! The submit host's part: files are read there, as the user, never by a daemon.

use std::ffi::c_char;
use std::os::unix::ffi::OsStringExt;

use teesched_common::profile::{self, Profile};
use teesched_common::{Error, Result};

use super::{CRASHED, Text, give};
use crate::catch_panic;

fn answer(value: &mut *mut c_char, error: &mut *mut c_char, work: impl Fn() -> Result<Vec<u8>>) {
    match catch_panic(work).unwrap_or_else(|| Err(Error(CRASHED.into()))) {
        Ok(bytes) => *value = give(bytes),
        Err(Error(message)) => *error = give(message),
    }
}

/// Sets `json` to the profile as the controller needs it, or else sets `error`.
#[unsafe(no_mangle)]
extern "C" fn teesched_read_profile(name: Text, json: &mut *mut c_char, error: &mut *mut c_char) {
    answer(json, error, || {
        let mut profile = Profile::load(&name.path().unwrap_or_default())?;
        // Of the sources, only bounds change a prediction.
        profile.sources.retain(|_, source| source.lower_bound);
        serde_json::to_vec(&profile).map_err(|e| Error(e.to_string()))
    });
}

/// Sets `path` to the absolute path that --tee-record will write, or else sets `error`.
#[unsafe(no_mangle)]
extern "C" fn teesched_locate_record(name: Text, path: &mut *mut c_char, error: &mut *mut c_char) {
    answer(path, error, || {
        let found = std::path::absolute(profile::locate(&name.path().unwrap_or_default())?);
        Ok(found
            .map_err(|e| Error(format!("{e}; give a file or a name")))?
            .into_os_string()
            .into_vec())
    });
}

/// Whether this is `srun --jobid=N --overlap`. Slurm cannot say: it takes `SLURM_JOB_ID` for `--jobid`.
#[unsafe(no_mangle)]
extern "C" fn teesched_step_joins() -> bool {
    let has = |option: &[u8]| std::env::args_os().any(|word| word.into_vec().starts_with(option));
    has(b"--jobi") && (has(b"--overl") || std::env::var_os("SLURM_OVERLAP").is_some())
}

#[unsafe(no_mangle)]
extern "C" fn teesched_argument_count() -> usize {
    std::env::args_os().count()
}
