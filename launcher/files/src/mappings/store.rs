//! Storing the pages that the guest writes back.
//!
//! The guest sends whole pages, and writing those would erase what others have put in them since.
//! So the server stores only the bytes that the job has changed, through a mapping of its own, as
//! the job would have done on the node.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::cached::Cached;
use super::pages::{PAGE_BYTES, Page, Pages, padded, read};
use crate::end_job;
use crate::node::Node;

const WORDS: usize = PAGE_BYTES / 8;

thread_local! {
    static STORING: RefCell<Option<Arc<Node>>> = const { RefCell::new(None) };
}

/// Call it before starting any thread that stores.
pub fn catch_faults() -> nix::Result<()> {
    /// It interrupts a plain store, with no lock of the allocator's or a node's held.
    extern "C" fn on_fault(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a live structure. A code above 0 means that no process sent it.
        if unsafe { (*info).si_code } > 0 {
            match STORING.take() {
                Some(node) => lost(&node, "the disk or the quota is full, or the disk has failed"),
                None => end_job("the node has no memory left for the guest"),
            }
        }
    }
    let action =
        SigAction::new(SigHandler::SigAction(on_fault), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: see `on_fault`.
    unsafe { sigaction(Signal::SIGBUS, &action) }?;
    SigSet::from(Signal::SIGBUS).thread_unblock()
}

/// The job's store succeeded long ago, so there is no call left to fail.
pub fn lost(node: &Node, why: impl Display) -> ! {
    end_job(format!("a write through mmap cannot be stored ({why}): {}", node.name().display()))
}

/// Stores the job's changes to the pages from `offset`.
pub fn store(
    node: &Arc<Node>,
    file: &File,
    offset: u64,
    bytes: &[u8],
    pages: &mut Pages,
    cached: &mut Cached,
) -> io::Result<()> {
    let Some(length) = NonZero::new(bytes.len().next_multiple_of(PAGE_BYTES)) else {
        return Ok(());
    };
    let on_node = read(file, offset, length.get())?;
    // SAFETY: it is a new mapping, whose words are only used atomically, and until it is unmapped.
    let (start, words) = unsafe {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let start = mmap(None, length, access, MapFlags::MAP_SHARED, file, offset as i64)?;
        (start, std::slice::from_raw_parts(start.as_ptr().cast::<AtomicU64>(), length.get() / 8))
    };
    STORING.set(Some(Arc::clone(node)));
    for (count, (sent, words)) in bytes.chunks(PAGE_BYTES).zip(words.chunks(WORDS)).enumerate() {
        let rest = on_node.get(count * PAGE_BYTES..).unwrap_or_default();
        let (index, nodes) = (offset / PAGE_BYTES as u64 + count as u64, padded(rest));
        let original = pages.original(index, &padded(sent), &nodes).unwrap_or_else(|| {
            lost(node, "another writer has changed the same page; let one write it at a time")
        });
        let mut guests = original;
        guests[..sent.len()].copy_from_slice(sent);
        let inside = rest.len().min(PAGE_BYTES);
        if guests[inside..] != original[inside..] {
            lost(node, "another writer has shortened the file");
        }
        if inside > 0 && !merge(words, &original, &guests, &nodes) {
            lost(node, "another writer has changed the same bytes; hold a lock to write them");
        }
        if nodes != original {
            cached.doubt();
        }
        let digest = pages.remember(index, &guests, nodes != original);
        cached.add(index, || digest);
    }
    STORING.set(None);
    // SAFETY: see above.
    Ok(unsafe { munmap(start, length.get()) }?)
}

/// Fails at a byte that both sides have changed. `seen` is what `target` held a moment ago.
fn merge(target: &[AtomicU64], original: &Page, guests: &Page, seen: &Page) -> bool {
    let word =
        |page: &Page, at: usize| u64::from_ne_bytes(std::array::from_fn(|i| page[8 * at + i]));
    target.iter().enumerate().all(|(at, target)| {
        let (old, new, mut current) = (word(original, at), word(guests, at), word(seen, at));
        let changed = (old ^ new).to_ne_bytes().map(|byte| if byte == 0 { 0 } else { 0xff });
        let changed = u64::from_ne_bytes(changed);
        // One store is always made: a page that was written takes up room and moves the file's time.
        if changed == 0 && at > 0 {
            return true;
        }
        while (current ^ old) & changed == 0 {
            match target.compare_exchange(current, current ^ old ^ new, SeqCst, SeqCst) {
                Ok(_) => return true,
                Err(now) => current = now,
            }
        }
        false
    })
}
