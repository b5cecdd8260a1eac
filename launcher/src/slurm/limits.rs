//! The resource limits that Slurm carries over from the submit host.

use std::ffi::OsStr;

use teesched_protocol::Limit;

use crate::job::Environment;

/// The limits that Slurm propagates, by the ending of their `SLURM_RLIMIT_` variable.
const PROPAGATED: [(&str, u32); 10] = [
    ("AS", libc::RLIMIT_AS),
    ("CORE", libc::RLIMIT_CORE),
    ("CPU", libc::RLIMIT_CPU),
    ("DATA", libc::RLIMIT_DATA),
    ("FSIZE", libc::RLIMIT_FSIZE),
    ("MEMLOCK", libc::RLIMIT_MEMLOCK),
    ("NOFILE", libc::RLIMIT_NOFILE),
    ("NPROC", libc::RLIMIT_NPROC),
    ("RSS", libc::RLIMIT_RSS),
    ("STACK", libc::RLIMIT_STACK),
];

/// Moves `SLURM_RLIMIT_*` from the environment into the soft limits, up to the node's hard ones.
pub fn apply_propagated(limits: &mut [Limit], env: &mut Environment) {
    for (name, resource) in PROPAGATED {
        let value = env.remove(OsStr::new(&format!("SLURM_RLIMIT_{name}")));
        // A leading U marks a limit that the user named in --propagate.
        let wanted = value.and_then(|v| v.to_str()?.trim_start_matches('U').parse::<u64>().ok());
        let limit = limits.iter_mut().find(|limit| limit.resource == resource);
        if let (Some(wanted), Some(limit)) = (wanted, limit) {
            limit.soft = wanted.min(limit.hard);
        }
    }
}
