//! The places in the device's queue. A request holds one for as long as it waits, and whatever it
//! waits for needs a place too.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub struct Places {
    total: usize,
    taken: AtomicUsize,
}

pub struct Place<'a>(&'a AtomicUsize);

impl Places {
    pub fn new(queue_size: u16) -> Self {
        Self { total: queue_size.into(), taken: 0.into() }
    }

    /// A place to wait in, if that leaves this many for other requests.
    pub fn take(&self, left_free: usize) -> Option<Place<'_>> {
        let one_more = |taken| (taken + left_free < self.total).then_some(taken + 1);
        self.taken.fetch_update(SeqCst, SeqCst, one_more).ok().map(|_| Place(&self.taken))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
