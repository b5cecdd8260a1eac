//! A task's environment, one value of which is known only once its process exists.

use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::str::FromStr;

const OWN_PID: &str = "SLURM_TASK_PID";

pub type Variables = Vec<(OsString, OsString)>;

/// Sets these variables, in place of any of the same name.
pub fn set(
    env: &mut Variables,
    new: impl IntoIterator<Item = (&'static str, impl Into<OsString>)>,
) {
    for (name, value) in new {
        env.retain(|(old, _)| old != name);
        env.push((name.into(), value.into()));
    }
}

/// One of this process's own.
pub fn variable<T: FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// Gives `command` exactly these variables. Do not use its own methods for them as well.
pub fn give(command: &mut Command, env: Variables) {
    let set_all = move || -> io::Result<()> {
        // SAFETY: the forked child has one thread, and glibc's allocator survives a fork.
        unsafe { libc::clearenv() };
        for (name, value) in &env {
            let pid = (name == OWN_PID).then(|| OsString::from(std::process::id().to_string()));
            let value = pid.as_ref().unwrap_or(value);
            let entry = [name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat();
            // SAFETY: as above, and the string is never freed.
            nix::Error::result(unsafe { libc::putenv(CString::new(entry)?.into_raw()) })?;
        }
        Ok(())
    };
    // SAFETY: see within.
    unsafe { command.pre_exec(set_all) };
}
