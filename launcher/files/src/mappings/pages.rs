//! What the guest's pages held when it read them. Only this tells which bytes the job has changed.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const PAGE_BYTES: usize = 4096;
pub type Page = [u8; PAGE_BYTES];
const ZEROS: Page = [0; PAGE_BYTES];

/// Every page has a digest, and this many have a copy too: 16 MiB in all, and 4 MiB for one file
/// until it proves to have other writers.
const MAX_COPIES: usize = 4096;
const MAX_COPIES_OF_A_FILE: usize = 1024;
static COPIES: AtomicUsize = AtomicUsize::new(0);
const GROUP: usize = 32;
// A real digest is odd.
const UNKNOWN: u64 = 0;
const OF_ZEROS: u64 = 2;

#[derive(Default)]
pub struct Pages {
    digests: HashMap<u64, [u64; GROUP]>,
    copies: HashMap<u64, Box<Page>>,
}

impl Pages {
    /// Returns the page's digest.
    pub fn remember(&mut self, index: u64, page: &Page, has_other_writers: bool) -> u64 {
        let (group, at, digest) = (index / GROUP as u64, index as usize % GROUP, digest(page));
        self.digests.entry(group).or_insert([UNKNOWN; GROUP])[at] = digest;
        let is_wanted = has_other_writers || self.copies.len() < MAX_COPIES_OF_A_FILE;
        let one_more = |count| (count < MAX_COPIES).then_some(count + 1);
        if let Some(copy) = self.copies.get_mut(&index) {
            **copy = *page;
        } else if digest != OF_ZEROS
            && is_wanted
            && COPIES.fetch_update(Relaxed, Relaxed, one_more).is_ok()
        {
            self.copies.insert(index, Box::new(*page));
        }
        digest
    }

    /// The page as it was remembered, given the guest's and the node's versions of it now.
    pub fn original(&self, index: u64, guests: &Page, nodes: &Page) -> Option<Page> {
        if let Some(copy) = self.copies.get(&index) {
            return Some(**copy);
        }
        let wanted = self.digests.get(&(index / GROUP as u64))?[index as usize % GROUP];
        let is_it = |page: &Page| digest(page) == wanted;
        if wanted == OF_ZEROS {
            return Some(ZEROS);
        }
        if is_it(nodes) {
            return Some(*nodes);
        }
        // Writers that share out a file in slices meet in one page, where each has left the other's
        // side as it was.
        let joined = |left: &Page, right: &Page, at: usize| {
            let mut page = *right;
            page[..at].copy_from_slice(&left[..at]);
            page
        };
        let cuts = (0..PAGE_BYTES).filter(|at| guests[*at] != nodes[*at]);
        cuts.flat_map(|at| [joined(guests, nodes, at), joined(nodes, guests, at)]).find(is_it)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        COPIES.fetch_sub(self.copies.len(), Relaxed);
    }
}

/// Up to `length` bytes, and fewer only at the file's end.
pub fn read(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; length], 0);
    while filled < length {
        match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

/// The page that starts these bytes. Beyond a file's end, a page holds zeros.
pub fn padded(bytes: &[u8]) -> Page {
    let (mut page, length) = (ZEROS, bytes.len().min(PAGE_BYTES));
    page[..length].copy_from_slice(&bytes[..length]);
    page
}

pub fn digest(page: &Page) -> u64 {
    if *page == ZEROS {
        return OF_ZEROS;
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(page);
    hasher.finish() | 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_without_a_copy_is_recovered_from_two_slices_and_never_guessed() {
        let (mut pages, original) = (Pages::default(), std::array::from_fn(|at| at as u8));
        let last = MAX_COPIES_OF_A_FILE as u64;
        for index in 0..=last {
            pages.remember(index, &original, false);
        }
        let changed = |ranges: &[std::ops::Range<usize>]| {
            let mut page = original;
            ranges.iter().cloned().flatten().for_each(|at| page[at] ^= 0x55);
            page
        };
        let (start, end) = (changed(&[0..9, 20..77]), changed(&[77..90, 4000..4096]));
        assert_eq!(pages.original(last, &start, &original), Some(original));
        assert_eq!(pages.original(last, &start, &end), Some(original));
        assert_eq!(pages.original(last, &end, &start), Some(original));
        let between = changed(&[10..12, 15..16]);
        assert_eq!(pages.original(last, &start, &between), None);
        assert_eq!(pages.original(0, &start, &between), Some(original));
        assert_eq!(pages.original(last + 1, &start, &original), None);
    }
}
