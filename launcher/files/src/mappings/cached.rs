//! Whether the pages that the guest has of a file are still the node's.
//!
//! A file's time of change tells of most writes. It misses one in the same tick as the last, and any
//! store to a page that is already dirty on the node. Only a file that has just changed can have those.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, Statx};

use super::pages::{PAGE_BYTES, digest, padded, read};
use crate::attributes::{age, changed_at};
use crate::node::Node;

/// Linux writes a dirty page out after about 35 seconds, and the next store moves the time.
const DIRTY_FOR: Duration = Duration::from_secs(120);
/// This many pages are quicker to compare than to drop.
const MAX_COMPARED: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The job has taken a lock, and must see every earlier write.
    Lock,
    /// A second has passed.
    Time,
    /// The same for a program, which nobody changes through a mapping.
    Code,
}

/// A file's time of change, and its size.
type Stamp = ((i64, u32), u64);

pub struct Cached {
    /// As it was when the pages were last known to be current.
    stamp: Option<Stamp>,
    /// The digest of each page, by its index. None if there are too many.
    pages: Option<HashMap<u64, u64>>,
    since: Instant,
    /// Whether a write that moves no time could have come since then.
    may_have_missed: bool,
}

impl Cached {
    /// For a guest that has no pages.
    pub fn new(node: &Node) -> Self {
        let status = node.status().ok();
        Self {
            stamp: status.as_ref().map(stamp),
            pages: Some(HashMap::new()),
            since: Instant::now(),
            may_have_missed: status.is_some_and(|status| may_miss(node, &status)),
        }
    }

    pub fn add(&mut self, index: u64, digest: impl FnOnce() -> u64) {
        self.pages.take_if(|pages| pages.len() > MAX_COMPARED);
        self.pages.as_mut().map(|pages| pages.insert(index, digest()));
    }

    pub fn remove(&mut self, bytes: Range<u64>) {
        let size = PAGE_BYTES as u64;
        for index in bytes.start / size..bytes.end.div_ceil(size) {
            self.pages.as_mut().map(|pages| pages.remove(&index));
        }
    }

    pub fn doubt(&mut self) {
        self.stamp = None;
    }

    pub fn before_own_change(&mut self, node: &Node) {
        self.stamp.take_if(|known| node.status().ok().as_ref().map(stamp) != Some(*known));
    }

    pub fn after_own_change(&mut self, node: &Node) {
        self.stamp = self.stamp.and_then(|_| node.status().ok().as_ref().map(stamp));
        self.may_have_missed = true;
    }

    pub fn is_stale(&mut self, node: &Node, occasion: Occasion) -> bool {
        let Ok(status) = node.status() else { return false };
        if self.pages.as_ref().is_some_and(HashMap::is_empty) {
            // Whatever is being read this moment is compared next time.
            self.may_have_missed |= self.stamp.replace(stamp(&status)) != Some(stamp(&status));
            return false;
        }
        if self.stamp != Some(stamp(&status)) {
            return true;
        }
        if !self.may_have_missed || occasion == Occasion::Code {
            return false;
        }
        match &self.pages {
            Some(pages) => {
                self.may_have_missed = may_miss(node, &status);
                !are_current(node, pages)
            }
            // Nobody else can open a deleted file.
            None if status.stx_nlink == 0 => false,
            None => occasion == Occasion::Lock || self.since.elapsed() > DIRTY_FOR,
        }
    }
}

fn may_miss(node: &Node, status: &Statx) -> bool {
    age(status) < DIRTY_FOR || node.volume().is_in_memory()
}

fn are_current(node: &Node, pages: &HashMap<u64, u64>) -> bool {
    let Ok(file) = node.open(OFlags::RDONLY) else { return false };
    pages.iter().all(|(index, known)| {
        let now = read(&file, index * PAGE_BYTES as u64, PAGE_BYTES);
        now.is_ok_and(|now| digest(&padded(&now)) == *known)
    })
}

fn stamp(status: &Statx) -> Stamp {
    (changed_at(status), status.stx_size)
}
