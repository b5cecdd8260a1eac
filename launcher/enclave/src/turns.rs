//! Whose turn it is on each end of the job's pipes. `shim/pipes.c` says why that matters.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

/// Ids are used again after this many. Only the part in use takes memory.
const ENDS: usize = 1 << 24;

/// Memory that all of a job's twins share: a count of the pipes, and each end's next turn.
pub struct Turns(&'static [AtomicU32]);

impl Turns {
    pub fn new() -> nix::Result<Self> {
        const BYTES: NonZeroUsize = NonZeroUsize::new(ENDS * size_of::<AtomicU32>()).unwrap();
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the mapping is new, zeroed and never removed, and only atomics touch it.
        unsafe {
            let start = mmap_anonymous(
                None,
                BYTES,
                rights,
                MapFlags::MAP_SHARED | MapFlags::MAP_NORESERVE,
            )?;
            Ok(Self(std::slice::from_raw_parts(start.as_ptr().cast(), ENDS)))
        }
    }

    /// The id of a new pipe's first end. The second has the next.
    pub fn add_pipe(&self) -> usize {
        let id = 2 + 2 * (self.0[0].fetch_add(1, SeqCst) as usize % (ENDS / 2 - 1));
        for end in &self.0[id..id + 2] {
            end.store(0, SeqCst);
        }
        id
    }

    /// False if another process has had this turn.
    pub fn take(&self, id: usize, turn: u16) -> bool {
        let next = turn.wrapping_add(1).into();
        self.0[id].compare_exchange(turn.into(), next, SeqCst, SeqCst).is_ok()
    }
}
