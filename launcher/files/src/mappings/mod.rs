//! Files of which the guest has pages in its memory, as it has of any file that the job maps.
//!
//! Two kernels cannot share a page. So the job's stores are fetched before anything that depends on
//! them, and the guest's pages are dropped once others have changed the file.

mod cached;
mod pages;
mod store;

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};
use teesched_protocol::ioctl::Errand;

use self::cached::{Cached, Occasion};
use self::pages::{PAGE_BYTES, Pages, digest, padded, read};
use self::store::lost;
use crate::errands::Errands;
use crate::handles::{Handle, Handles};
use crate::node::Node;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const MAX_PLAIN_READS: usize = 4096;

struct Mapped {
    node: Arc<Node>,
    /// A program or a library. A job has hundreds, and no lock protects them.
    is_code: bool,
    may_be_dirty: AtomicBool,
    state: Mutex<State>,
    refreshing: Mutex<()>,
}

struct State {
    cached: Cached,
    pages: Pages,
}

pub struct Mappings {
    /// By node, while the guest has it open.
    files: Mutex<HashMap<u64, Arc<Mapped>>>,
    /// How many of them may be dirty.
    dirty: AtomicUsize,
    /// The handle, thread and length of reads that went to no mapping, since the last write-back.
    plain_reads: Mutex<HashSet<(u64, u32, u32)>>,
    errands: Arc<Errands>,
    handles: Arc<Handles>,
}

impl Mappings {
    pub fn start(errands: Arc<Errands>, handles: Arc<Handles>) -> io::Result<Arc<Self>> {
        store::catch_faults()?;
        let mappings = Arc::new(Self {
            files: Mutex::default(),
            dirty: 0.into(),
            plain_reads: Mutex::default(),
            errands,
            handles,
        });
        let watching = Arc::clone(&mappings);
        std::thread::Builder::new().spawn(move || watching.watch())?;
        Ok(mappings)
    }

    fn of(&self, node: &Node) -> Option<Arc<Mapped>> {
        self.files.lock().get(&node.id).cloned()
    }

    fn those(&self, wanted: impl Fn(&Mapped) -> bool) -> Vec<Arc<Mapped>> {
        self.files.lock().values().filter(|mapped| wanted(mapped)).cloned().collect()
    }

    /// Reads pages that the guest will keep.
    pub fn read(&self, handle: &Handle, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let (node, file) = (&handle.node, handle.file.lend());
        let mapped = self.of(node).unwrap_or_else(|| {
            let mut magic = [0; 4];
            let new = Mapped {
                node: Arc::clone(node),
                is_code: file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF",
                may_be_dirty: false.into(),
                state: Mutex::new(State { cached: Cached::new(node), pages: Pages::default() }),
                refreshing: Mutex::default(),
            };
            Arc::clone(self.files.lock().entry(node.id).or_insert(new.into()))
        });
        let bytes = read(&file, offset, length)?;
        let State { cached, pages } = &mut *mapped.state.lock();
        // The guest drops a file's pages when it is mapped, so no page from before can be dirty.
        let may_be_dirty = node.is_open_both_ways();
        if may_be_dirty && !mapped.may_be_dirty.swap(true, Relaxed) {
            self.dirty.fetch_add(1, Relaxed);
        }
        for at in (0..length).step_by(PAGE_BYTES) {
            let page = || padded(bytes.get(at..).unwrap_or_default());
            let index = (offset + at as u64) / PAGE_BYTES as u64;
            let known = may_be_dirty.then(|| pages.remember(index, &page(), false));
            cached.add(index, || known.unwrap_or_else(|| digest(&page())));
        }
        Ok(bytes)
    }

    /// The guest reads straight into a process's pages. If those are a mapped file's, and it drops
    /// them meanwhile, as it does whenever the file is opened, the bytes are lost. So init puts them
    /// there by itself. A page cannot be dropped before it has been written back.
    pub fn before_reading(&self, handle: u64, thread: u32, offset: u64, length: u32) {
        let read = (handle, thread, length);
        if self.dirty.load(Relaxed) == 0 || self.plain_reads.lock().contains(&read) {
            return;
        }
        let Some(place) = self.errands.place().filter(|_| self.has_dirty_data()) else { return };
        if self.errands.ask(&place, Errand::ReadIntoMapping { thread, offset, length }) == 0 {
            let mut plain = self.plain_reads.lock();
            if plain.len() >= MAX_PLAIN_READS {
                plain.clear();
            }
            plain.insert(read);
        }
    }

    pub fn write_back(&self, handle: &Handle, offset: u64, bytes: &[u8]) {
        let node = &handle.node;
        let mapped = self.of(node).unwrap_or_else(|| lost(node, "the guest never read its page"));
        self.plain_reads.lock().clear();
        let stored = mapped.changing(|State { cached, pages }| {
            store::store(node, &handle.file.lend(), offset, bytes, pages, cached)
        });
        stored.unwrap_or_else(|error| lost(node, error));
        *handle.is_unsettled.lock() = true;
    }

    /// Makes a write, for which the guest has dropped the pages in its way.
    pub fn writing<T>(&self, node: &Node, range: Range<u64>, write: impl FnOnce() -> T) -> T {
        let Some(mapped) = self.of(node) else { return write() };
        mapped.changing(|state| {
            state.cached.remove(range);
            write()
        })
    }

    /// The same for a change that zeroes a range, as the guest then does in the pages at its ends.
    pub fn zeroing(
        &self,
        node: &Node,
        range: Range<u64>,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(mapped) = self.of(node).filter(|mapped| mapped.may_be_dirty.load(Relaxed)) else {
            return change();
        };
        mapped.changing(|state| {
            let (file, size) = (node.open(OFlags::RDONLY), PAGE_BYTES as u64);
            let ends = [range.start, range.end].map(|end| {
                let now = padded(&read(file.as_ref().ok()?, end / size * size, PAGE_BYTES).ok()?);
                Some((end / size, state.pages.original(end / size, &now, &now)?))
            });
            change()?;
            for (index, mut page) in ends.into_iter().flatten() {
                let inside = |end: u64| end.saturating_sub(index * size).min(size) as usize;
                page[inside(range.start)..inside(range.end)].fill(0);
                state.pages.remember(index, &page, false);
            }
            Ok(())
        })
    }

    /// Runs a call by which a network file system may report that it has lost earlier writes.
    pub fn settling(handle: &Handle, call: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut is_unsettled = handle.is_unsettled.lock();
        if !std::mem::take(&mut *is_unsettled) {
            drop(is_unsettled);
            return call();
        }
        call().map_err(|error| lost(&handle.node, error))
    }

    /// Makes sure that the node has accepted the pages that were stored through this handle.
    pub fn settle(handle: &Handle) {
        if *handle.is_unsettled.lock() {
            let _ = Self::settling(handle, || handle.file.flush());
        }
    }

    pub fn settle_all(&self) {
        let dirty: Vec<_> = self.dirty().iter().map(|mapped| mapped.node.id).collect();
        for handle in self.handles.those(|handle| dirty.contains(&handle.node.id)) {
            Self::settle(&handle);
        }
    }

    /// One of the guest's open files has gone.
    pub fn closed(&self, node: &Node) {
        let Some(mapped) = self.of(node) else { return };
        let mut state = mapped.state.lock();
        if !node.is_open_both_ways() {
            self.dirty.fetch_sub(mapped.may_be_dirty.swap(false, Relaxed).into(), Relaxed);
            state.pages = Pages::default();
        }
        let mut files = self.files.lock();
        if !node.is_open() {
            files.remove(&node.id);
        }
    }

    fn dirty(&self) -> Vec<Arc<Mapped>> {
        self.those(|mapped| mapped.may_be_dirty.load(Relaxed))
    }

    fn has_dirty_data(&self) -> bool {
        self.dirty().iter().any(|mapped| !mapped.node.locks.keep_others_out())
    }

    /// Fetches what the job has stored to this file so far. Says whether there could be anything.
    pub fn fetch(&self, node: &Node) -> bool {
        let may_be_dirty = self.of(node).is_some_and(|mapped| mapped.may_be_dirty.load(Relaxed));
        if may_be_dirty {
            self.errands.ask(&self.errands.needed_place(), Errand::Flush);
        }
        may_be_dirty
    }

    /// Whoever takes the lock next must see the job's stores, to any file.
    pub fn before_unlocking(&self) {
        if self.has_dirty_data() {
            self.errands.ask(&self.errands.needed_place(), Errand::Flush);
        }
    }

    /// Has the guest drop its pages of every file of data that others may have changed.
    pub fn refresh_data(&self) {
        for mapped in self.those(|mapped| !mapped.is_code && !mapped.node.locks.keep_others_out()) {
            // Another thread may have noticed the change, and be waiting for init.
            let busy = mapped.refreshing.is_locked().then(|| self.errands.needed_place());
            let _one_at_a_time = mapped.refreshing.lock();
            if mapped.is_stale(Occasion::Lock) {
                let place = busy.unwrap_or_else(|| self.errands.needed_place());
                self.errands.refresh(&place, &mapped.node);
            }
        }
    }

    fn watch(&self) {
        loop {
            std::thread::sleep(CHECK_EVERY);
            let Some(place) = self.errands.place() else { continue };
            for mapped in self.those(|mapped| !mapped.node.locks.keep_others_out()) {
                let _one_at_a_time = mapped.refreshing.lock();
                if mapped.is_stale(if mapped.is_code { Occasion::Code } else { Occasion::Time }) {
                    self.errands.refresh(&place, &mapped.node);
                }
            }
            // The guest keeps a trusted file's pages from one open to the next, unseen.
            for node in self.handles.nodes(|n| n.is_trusted() && n.kind == FileType::RegularFile) {
                if node.status().is_ok_and(|status| node.betrays_trust(&status)) {
                    self.errands.refresh(&place, &node);
                }
            }
        }
    }
}

impl Mapped {
    /// The caller must then have the guest drop its pages.
    fn is_stale(&self, occasion: Occasion) -> bool {
        let cached = &mut self.state.lock().cached;
        let is_stale = cached.is_stale(&self.node, occasion);
        if is_stale {
            *cached = Cached::new(&self.node);
        }
        is_stale
    }

    /// Makes a change that the guest knows of.
    fn changing<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.cached.before_own_change(&self.node);
        let outcome = change(&mut state);
        state.cached.after_own_change(&self.node);
        outcome
    }
}
