//! The memory and CPU time that a task uses.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::system;

const INTERVAL: Duration = Duration::from_millis(250);

/// A supervisor has one task.
static PEAK_KIB: AtomicU64 = AtomicU64::new(0);

/// Follows how much the guest holds beyond what it does now.
pub fn watch() {
    let before = held_kib();
    thread::spawn(move || {
        loop {
            thread::sleep(INTERVAL);
            PEAK_KIB.fetch_max(held_kib().saturating_sub(before), Relaxed);
        }
    });
}

/// What the kernel cannot drop: processes' own memory, with shared pages counted once, and files
/// in memory.
fn held_kib() -> u64 {
    ["AnonPages", "Shmem"].into_iter().filter_map(system::memory_kib).sum()
}

/// CPU milliseconds and peak KiB, once every process has been reaped. The kernel knows the peak of
/// the largest one, which looking from time to time can miss.
pub fn total() -> nix::Result<(u64, u64)> {
    let used = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let cpu_ms = (used.user_time() + used.system_time()).num_milliseconds();
    Ok((cpu_ms as u64, PEAK_KIB.load(Relaxed).max(used.max_rss() as u64)))
}
