//! What prediction and enclave sizing know of a job.

use teesched_common::profile::Profile;

/// The native job, as far as it is known. `None` means that the request does not say.
#[derive(Debug, Clone, Copy, Default)]
pub struct Workload<'a> {
    pub mem_mib: Option<f64>,
    pub cpus: Option<u32>,
    pub time_s: Option<f64>,
    pub profile: Option<&'a Profile>,
}
