//! How large an enclave a job needs.
//!
//! Three figures are easily confused. The *enclave size* is the address space of one process.
//! The *memory* is what all of a job's enclaves take from the node. The *EPC* is the part of it
//! that is in use, and so should stay in encrypted memory instead of being paged.

use crate::decision::Enclave;
use crate::profile::Profile;
use crate::site::{GramineSettings, Platform};
use crate::workload::Workload;

/// Gramine's IPC, asynchronous-event and TLS-handshake threads each take a slot.
pub const HELPER_THREADS: u32 = 3;
/// The library OS, its bookkeeping and the C library, in each enclave.
const RUNTIME_MIB: f64 = 64.0;
/// Address space for the runtime and for libraries that are mapped but hardly touched.
const MAPPINGS_MIB: f64 = 192.0;
/// glibc reserves an 8 MiB stack and a 64 MiB malloc arena for each thread.
const THREAD_MIB: f64 = 72.0;
/// Allowance for fragmentation, and for peaks between the profiler's samples.
const HEADROOM: f64 = 1.25;
/// With EDMM, address space costs nothing until it is used. Every SGX2 CPU allows this much.
const EDMM_FLOOR_MIB: u64 = 64 << 10;
/// A shell and a pipeline of three.
const USUAL_PROCESSES: f64 = 4.0;
/// Figures are clamped to these, which no node reaches, so that no product of them overflows.
const MAX_MIB: f64 = (1u64 << 26) as f64;
const MAX_COUNT: f64 = 65_536.0;

/// Sizes one task's enclaves, or gives `None` on a platform that has none.
///
/// A profile usually comes from a small sample, so the request counts too: memory beyond the
/// sample's may all go to one process, and each CPU may get one more thread.
pub fn enclave(platform: &Platform, workload: &Workload) -> Option<Enclave> {
    if !platform.tee.is_enclave() {
        return None;
    }
    let unmeasured = Profile::default();
    let profile = workload.profile.unwrap_or(&unmeasured);
    let sample_cpus = count(profile.machine.cpus.map(u64::from));
    let cpus = count(workload.cpus.map(u64::from)).or(sample_cpus).unwrap_or(1.0);
    let sample_cpus = sample_cpus.unwrap_or(cpus);

    let resident = mib(profile.peak_resident_mib);
    let job_mib = mib(workload.mem_mib)
        .or(resident.map(|mib| mib * HEADROOM))
        .unwrap_or((platform.default_mem_mib() as f64).min(MAX_MIB))
        .max(resident.unwrap_or(0.0));

    // A runtime without fork keeps the whole job in one enclave.
    let (processes, measured_space) = if platform.can_fork() {
        let largest = mib(profile.peak_process_virtual_mib).or(mib(profile.peak_virtual_mib));
        (processes(profile, cpus, sample_cpus), largest)
    } else {
        (1.0, mib(profile.peak_virtual_mib))
    };

    let others = count(profile.peak_processes).filter(|_| platform.can_fork()).unwrap_or(1.0) - 1.0;
    let sample_threads = (count(profile.peak_threads).unwrap_or(1.0) - others).max(1.0);
    let threads = (sample_threads * cpus / sample_cpus).max(sample_threads + cpus);
    // Slots are cheap, and running out of them is fatal.
    let slots = threads.max(2.0 * cpus).min(MAX_COUNT).ceil() as u32 + 4 + HELPER_THREADS;

    let space = match (measured_space, resident) {
        (Some(space), Some(resident)) => space * HEADROOM + (job_mib - resident),
        (space, _) => job_mib.max(space.unwrap_or(0.0) * HEADROOM),
    } + (threads - sample_threads) * THREAD_MIB
        + MAPPINGS_MIB;
    let needed_mib = (space.min(MAX_MIB).ceil() as u64).next_power_of_two();

    let in_use_mib = (job_mib + processes * RUNTIME_MIB).ceil() as u64;
    let (size_mib, memory_mib) = if platform.edmm {
        let roomy = (4 * needed_mib).max(EDMM_FLOOR_MIB);
        (roomy.min(largest_mib(platform)).max(needed_mib), in_use_mib)
    } else {
        // Every process commits its whole enclave when it starts.
        (needed_mib, in_use_mib.max(needed_mib * processes as u64))
    };
    Some(Enclave {
        size_mib,
        threads: if is_gramine(platform) { slots.min(GramineSettings::MAX_THREADS) } else { slots },
        edmm: platform.edmm,
        processes: processes as u32,
        memory_mib,
        epc_mib: in_use_mib.min(platform.epc_mib()?),
    })
}

/// The largest enclave that the platform can start. A job may need more, and is then refused.
pub fn largest_mib(platform: &Platform) -> u64 {
    if is_gramine(platform) { GramineSettings::MAX_ENCLAVE_MIB } else { u64::MAX }
}

fn is_gramine(platform: &Platform) -> bool {
    platform.runtime() == "gramine"
}

/// The processes alive at once, with the shell that runs the job's script.
fn processes(profile: &Profile, cpus: f64, sample_cpus: f64) -> f64 {
    let Some(seen) = count(profile.peak_processes) else { return USUAL_PROCESSES };
    // Sampling misses short-lived children.
    let forked = (profile.forks.unwrap_or(0) as f64 + 1.0).min(USUAL_PROCESSES - 1.0);
    // Single-threaded processes that kept several CPUs busy are a pool, which grows with the CPUs.
    let parallel = profile.cpu_s.zip(profile.quiet_s()).is_some_and(|(cpu, wall)| cpu > 1.5 * wall);
    let pool = parallel && count(profile.peak_threads).is_some_and(|threads| threads <= seen);
    let workers = if pool { (cpus - sample_cpus.min(seen)).max(0.0) } else { 0.0 };
    (seen.max(forked) + workers + 1.0).min(MAX_COUNT)
}

fn mib(value: Option<f64>) -> Option<f64> {
    value.filter(|mib| *mib > 0.0).map(|mib| mib.min(MAX_MIB))
}

fn count(value: Option<u64>) -> Option<f64> {
    value.filter(|n| *n > 0).map(|n| (n as f64).min(MAX_COUNT))
}
