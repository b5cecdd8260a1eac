//! The rate of the CPU's time-stamp counter.

use std::arch::x86_64::_rdtsc;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

pub static TSC_KHZ: LazyLock<u64> = LazyLock::new(|| {
    let (began, first) = reading();
    thread::sleep(Duration::from_millis(2));
    let (ended, last) = reading();
    (last.wrapping_sub(first) as f64 / (ended - began).as_secs_f64() / 1000.0) as u64
});

/// The time and the counter, from the attempt that was least interrupted.
fn reading() -> (Instant, u64) {
    // SAFETY: every x86-64 processor has the counter.
    let attempt = |_| (Instant::now(), unsafe { _rdtsc() }, Instant::now());
    let mut attempts: [_; 8] = std::array::from_fn(attempt);
    attempts.sort_by_key(|(before, _, after)| *after - *before);
    (attempts[0].0, attempts[0].1)
}
