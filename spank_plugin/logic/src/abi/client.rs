use std::ffi::c_char;
use std::os::unix::ffi::OsStringExt;

use teesched_common::{Error, Result};

use super::{CRASHED, Text, give};
use crate::{catch_panic, client};

fn answer(
    work: impl FnOnce() -> Result<Vec<u8>>,
    value: &mut *mut c_char,
    error: &mut *mut c_char,
) {
    match catch_panic(work).unwrap_or_else(|| Err(Error(CRASHED.into()))) {
        Ok(bytes) => *value = give(bytes),
        Err(Error(message)) => *error = give(message),
    }
}

/// Sets `json` to the compact profile, or else `error`.
#[unsafe(no_mangle)]
extern "C" fn teesched_read_profile(name: Text, json: &mut *mut c_char, error: &mut *mut c_char) {
    answer(|| Ok(client::compact_profile(&name.path().unwrap_or_default())?.into()), json, error);
}

/// Sets `path` to the absolute path that --tee-record will write, or else `error`.
#[unsafe(no_mangle)]
extern "C" fn teesched_locate_record(name: Text, path: &mut *mut c_char, error: &mut *mut c_char) {
    answer(
        || Ok(client::record_path(&name.path().unwrap_or_default())?.into_os_string().into_vec()),
        path,
        error,
    );
}
