//! The time that sealing adds before a job's script starts.
//!
//! The constants are judgements. No sealed job has been timed in a TEE.

use teesched_common::site::Requirement;

use super::Request;

/// Two reports from the hardware, and a call to the broker.
const RELEASE_S: f64 = 2.0;
/// Checking the root and decrypting the inputs. It is well below what bench/sealing.py measures
/// natively, since a guest also copies every block through its bounce buffers.
const MIB_PER_S: f64 = 200.0;
/// The inputs of a job that gives neither a bundle nor its memory.
const USUAL_MIB: f64 = 1024.0;

/// Without a bundle, the inputs are taken to be as large as the job's memory.
pub(super) fn startup_s(requirement: &Requirement, request: &Request) -> f64 {
    if !requirement.is_sealed() {
        return 0.0;
    }
    let known = request.bundle.map(|b| f64::from(b.root_mib) + f64::from(b.input_mib));
    RELEASE_S + known.or(request.workload().mem_mib).unwrap_or(USUAL_MIB) / MIB_PER_S
}
