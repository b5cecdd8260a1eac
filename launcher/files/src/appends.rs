//! Keeping a long append whole.
//!
//! The guest cuts a long `write` into requests, and another writer could come between them. So
//! the server asks init how long the write is, gathers it, and appends it in one call.

use std::io::{self, Read, Seek, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::OFlags;
use teesched_protocol::ioctl::Errand;

use crate::errands::Errands;
use crate::handles::{Handle, Handles, Unfinished};
use crate::node::Node;
use crate::request::Request;
use crate::{attributes, end_job};

/// For all appends together. The server's memory counts against the job's.
const MAX_GATHERED: usize = 32 << 20;
static GATHERED: AtomicUsize = AtomicUsize::new(0);

/// Appends one request's bytes, and says how many it has taken.
pub fn append(
    request: &Request,
    offset: u64,
    handle: &Handle,
    errands: &Errands,
) -> io::Result<usize> {
    let (thread, mut data, is_full) = (request.header.pid, request.data(), request.is_full());
    let (size, mut slot) = (data.available_bytes(), handle.long_append.lock());
    handle.known_end.store(offset + size as u64, Relaxed);
    // The guest lets one thread append at a time, so a write that does not go on was cut short.
    if let Some(cut) = slot.take_if(|last| (last.thread, last.next_offset) != (thread, offset)) {
        cut.finish(handle);
    }
    if slot.is_none() && !is_full {
        return handle.appending(true, |file| data.write_to_file_at(file, size, offset, None));
    }
    let mut append = slot.take().unwrap_or_else(|| {
        let length = errands.place().map(|place| errands.ask(&place, Errand::WriteLength(thread)));
        let bytes_left = length.map(|length| length as usize).filter(|length| *length >= size);
        Unfinished { thread, next_offset: offset, bytes_left, gathered: Vec::new(), end: None }
    });
    let promised = append.gathered.len();
    data.read_to_end(&mut append.gathered)?;
    let has_room = GATHERED.fetch_add(size, Relaxed) + size <= MAX_GATHERED;
    append.next_offset += size as u64;
    append.bytes_left = append.bytes_left.map(|left| left.saturating_sub(size));
    let goes_on = is_full && append.bytes_left != Some(0);
    let may_wait = goes_on && has_room && append.bytes_left.is_some();
    let taken = if may_wait { size } else { append.store(handle, promised)? };
    *slot = Some(append).filter(|_| goes_on && taken == size);
    Ok(taken)
}

/// Tells the guest where the files that it appends to end now. It counts a file's offset from there.
pub fn catch_up(locked: &Node, handles: &Handles, errands: &Errands) {
    for handle in handles.those(|handle| handle.flags.contains(OFlags::APPEND)) {
        // NFS asks its server about the locked file alone, and a stalled one would hold up the lock.
        let is_locked = handle.node.id == locked.id;
        let Ok(size) = handle.node.fd().and_then(|fd| attributes::size(fd, is_locked)) else {
            continue;
        };
        if handle.known_end.swap(size, Relaxed) != size {
            errands.refresh(&errands.needed_place(), &handle.node);
        }
    }
}

impl Unfinished {
    /// Stores what there is of an append that will not go on.
    pub fn finish(mut self, handle: &Handle) {
        if !self.gathered.is_empty() {
            let _ = self.store(handle, self.gathered.len());
        }
    }

    /// The job has been told that the first `promised` bytes are written. Says how many more are.
    fn store(&mut self, handle: &Handle, promised: usize) -> io::Result<usize> {
        let bytes = std::mem::take(&mut self.gathered);
        let outcome =
            handle.appending(true, |mut file| Ok((file.write(&bytes)?, file.stream_position()?)));
        GATHERED.fetch_sub(bytes.len(), Relaxed);
        let name = || handle.node.name().display().to_string();
        if outcome.as_ref().map_or(0, |(written, _)| *written) < promised {
            let why = outcome.err().map_or("no room is left".into(), |error| error.to_string());
            end_job(format!("a long append could not be stored ({why}): {}", name()));
        }
        let (written, end) = outcome?;
        if self.end.replace(end).is_some_and(|last| last + written as u64 != end) {
            end_job(format!(
                "another writer came inside a long append; hold a lock for it, or append under {} \
                 MiB at a time: {}",
                MAX_GATHERED >> 20,
                name()
            ));
        }
        Ok(written - promised)
    }
}
