//! What a program pays, on this machine, when the CPU sets its referenced bits again.
//!
//! A page whose bit is clear cannot be prefetched, so the cost is mostly a wait for memory. On Zen 5
//! it is 17 us a MiB for data in the cache and 300 for data outside it, which is therefore timed.

use std::time::Instant;

use nix::unistd::Pid;

use crate::procfs;

/// The cost moves with the machine's load, so it is timed at each of the first samples.
const TIMINGS: usize = 5;
const PASSES: usize = 3;
const MIB: usize = 1 << 20;
/// A program that outruns the timed pass reads less of each page, and pays less. On Zen 5, marking
/// took 0.64 to 0.73 of the time of passes that were bound by memory.
const LARGEST_SHARE: f64 = 2.0 / 3.0;

#[derive(Default)]
pub struct Marking {
    /// Seconds for each MiB, in order of size.
    timings: Vec<f64>,
}

impl Marking {
    pub fn refine(&mut self) {
        if self.timings.len() < TIMINGS * PASSES {
            self.timings.extend(time_one_mib().unwrap_or([0.0; PASSES]));
            self.timings.sort_by(f64::total_cmp);
        }
    }

    /// How much of the `cpu_s` that it took to touch `mib` went on marking.
    pub fn seconds(&self, mib: f64, cpu_s: f64) -> f64 {
        let middle = self.timings.len().saturating_sub(1) / 2;
        let per_mib = self.timings.get(middle).map_or(0.0, |median| median.max(0.0));
        (mib * per_mib).min(cpu_s * LARGEST_SHARE)
    }
}

/// Times passes over a buffer of our own, with its bits cleared and with them set.
fn time_one_mib() -> Option<[f64; PASSES]> {
    let writable = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    // SAFETY: the mapping is new and ours, every access is inside it, and it is unmapped last.
    unsafe {
        let buffer = libc::mmap(std::ptr::null_mut(), MIB, writable, flags, -1, 0);
        if buffer == libc::MAP_FAILED {
            return None;
        }
        let pass = |cleared: bool| {
            let words =
                std::slice::from_raw_parts_mut(buffer.cast::<i64>(), MIB / size_of::<i64>());
            evict(words);
            if cleared {
                procfs::clear_referenced(Pid::this());
            }
            // Changing the protection empties the TLB, which would hide the pages from the CPU.
            libc::mprotect(buffer, MIB, libc::PROT_NONE);
            libc::mprotect(buffer, MIB, writable);
            let start = Instant::now();
            for word in words {
                std::ptr::read_volatile(word);
            }
            start.elapsed().as_secs_f64()
        };
        let timings = [(); PASSES].map(|()| pass(true) - pass(false));
        libc::munmap(buffer, MIB);
        Some(timings)
    }
}

/// Puts memory out of the caches, by writing past them.
fn evict(words: &mut [i64]) {
    use std::arch::x86_64::{_mm_sfence, _mm_stream_si64};
    // SAFETY: every x86-64 has SSE2, and the fence comes before any other use of the words.
    unsafe {
        for word in words {
            _mm_stream_si64(word, 1);
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_pays_the_median_cost_unless_it_was_too_quick_for_that() {
        let marking = Marking { timings: vec![-1e-5, 3e-4, 9e-3] };
        assert!((marking.seconds(1000.0, 2.0) - 0.3).abs() < 1e-9);
        assert!((marking.seconds(1000.0, 0.15) - 0.1).abs() < 1e-9);
        assert!(Marking { timings: vec![-1e-5] }.seconds(1000.0, 2.0).abs() < 1e-9);
    }
}
