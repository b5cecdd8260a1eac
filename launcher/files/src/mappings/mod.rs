//! Files of which the guest has pages in its memory, as it has of any file that the job maps.
//!
//! Two kernels cannot share a page. So the job's stores are fetched before anything that depends on
//! them, and the guest's pages are dropped once others have changed the file.

mod pages;
mod store;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};
use teesched_protocol::ioctl::Errand;

use self::pages::{PAGE_BYTES, Pages, padded};
use self::store::{lost, read};
use crate::attributes::changed_at;
use crate::errands::Errands;
use crate::handles::{Handle, Handles};
use crate::node::Node;
use crate::places::Place;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A file's times miss stores to a page that is already dirty on the node, and changes within one
/// tick. So this much of a file that may serve as shared memory is dropped without asking.
const CHEAP_TO_DROP: usize = 1 << 20;

/// A file's time of change, and its size.
type Stamp = Option<((i64, u32), u64)>;

struct Mapped {
    node: Arc<Node>,
    /// A program or a library. A job has hundreds, and no lock protects them.
    is_code: bool,
    may_be_dirty: AtomicBool,
    state: Mutex<State>,
    refreshing: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// As it was when the guest's pages were last known to be current.
    stamp: Stamp,
    /// Since the guest last dropped its pages.
    bytes_read: usize,
    pages: Pages,
}

pub struct Mappings {
    /// By node, while the guest has it open.
    files: Mutex<HashMap<u64, Arc<Mapped>>>,
    errands: Arc<Errands>,
    handles: Arc<Handles>,
}

impl Mappings {
    pub fn start(errands: Arc<Errands>, handles: Arc<Handles>) -> io::Result<Arc<Self>> {
        store::catch_faults()?;
        let mappings = Arc::new(Self { files: Mutex::default(), errands, handles });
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
                state: Mutex::new(State { stamp: stamp(node), ..State::default() }),
                refreshing: Mutex::default(),
            };
            Arc::clone(self.files.lock().entry(node.id).or_insert(new.into()))
        });
        let bytes = read(&file, offset, length)?;
        let mut state = mapped.state.lock();
        state.bytes_read += length;
        // The guest drops a file's pages when it is mapped, so no page from before can be dirty.
        if node.is_open_both_ways() {
            mapped.may_be_dirty.store(true, Relaxed);
            for at in (0..length).step_by(PAGE_BYTES) {
                let page = padded(bytes.get(at..).unwrap_or_default());
                state.pages.remember((offset + at as u64) / PAGE_BYTES as u64, &page, false);
            }
        }
        Ok(bytes)
    }

    pub fn write_back(&self, handle: &Handle, offset: u64, bytes: &[u8]) {
        let node = &handle.node;
        let mapped = self.of(node).unwrap_or_else(|| lost(node, "the guest never read its page"));
        mapped.changing(|state| {
            match store::store(node, &handle.file.lend(), offset, bytes, &mut state.pages) {
                Ok(true) => state.stamp = None,
                Ok(false) => {}
                Err(error) => lost(node, error),
            }
        });
        *handle.is_unsettled.lock() = true;
    }

    /// Makes a change that the guest knows of, and that leaves its pages current.
    pub fn changing<T>(&self, node: &Node, change: impl FnOnce() -> T) -> T {
        match self.of(node) {
            Some(mapped) => mapped.changing(|_| change()),
            None => change(),
        }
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
            mapped.may_be_dirty.store(false, Relaxed);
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
        if self.dirty().iter().any(|mapped| !mapped.node.locks.keep_others_out()) {
            self.errands.ask(&self.errands.needed_place(), Errand::Flush);
        }
    }

    /// Has the guest drop its pages of every file of data that others may have changed.
    pub fn refresh_data(&self) {
        for mapped in self.those(|mapped| !mapped.is_code && !mapped.node.locks.keep_others_out()) {
            self.refresh(&mapped, &self.errands.needed_place());
        }
    }

    fn refresh(&self, mapped: &Mapped, place: &Place) {
        let (_one_at_a_time, mut state) = (mapped.refreshing.lock(), mapped.state.lock());
        let now = stamp(&mapped.node);
        let has_changed = std::mem::replace(&mut state.stamp, now) != now;
        let is_cheap = !mapped.is_code && state.bytes_read <= CHEAP_TO_DROP;
        if state.bytes_read > 0 && (has_changed || is_cheap) {
            state.bytes_read = 0;
            drop(state);
            self.errands.ask(place, Errand::Refresh(mapped.node.name().into()));
        }
    }

    fn watch(&self) {
        loop {
            std::thread::sleep(CHECK_EVERY);
            let Some(place) = self.errands.place() else { continue };
            for mapped in self.those(|mapped| !mapped.node.locks.keep_others_out()) {
                self.refresh(&mapped, &place);
            }
            // The guest keeps a trusted file's pages from one open to the next, unseen.
            for node in self.handles.nodes(|n| n.is_trusted() && n.kind == FileType::RegularFile) {
                if node.status().is_ok_and(|status| node.betrays_trust(&status)) {
                    self.errands.ask(&place, Errand::Refresh(node.name().into()));
                }
            }
        }
    }
}

impl Mapped {
    fn changing<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        if state.stamp != stamp(&self.node) {
            state.stamp = None;
        }
        let outcome = change(&mut state);
        state.stamp = state.stamp.and_then(|_| stamp(&self.node));
        outcome
    }
}

fn stamp(node: &Node) -> Stamp {
    node.status().ok().map(|status| (changed_at(&status), status.stx_size))
}
