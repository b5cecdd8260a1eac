//! Learning which files were opened (inotify(7)).

use std::fs;
use std::path::Path;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

pub struct Opens(Inotify);

/// Lifts one of inotify's limits for init's own call, and not for the job.
fn unlimited<T>(limit: &str, call: impl FnOnce() -> nix::Result<T>) -> Result<T> {
    let path = Path::new("/proc/sys/fs/inotify").join(limit);
    let usual = fs::read(&path)?;
    fs::write(&path, i32::MAX.to_string())?;
    let result = call();
    fs::write(&path, usual)?;
    Ok(result?)
}

impl Opens {
    pub fn new() -> Result<Self> {
        let flags = InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC;
        unlimited("max_queued_events", || Inotify::init(flags)).map(Self)
    }

    /// Watches a file, or those in a directory.
    pub fn watch(&self, path: &Path, events: AddWatchFlags) -> Result<WatchDescriptor> {
        unlimited("max_user_watches", || self.0.add_watch(path, events))
    }

    /// The events since the last call.
    pub fn take(&self) -> Result<Vec<InotifyEvent>> {
        let mut events = Vec::new();
        loop {
            match self.0.read_events() {
                Err(Errno::EAGAIN) => return Ok(events),
                more => events.extend(more?),
            }
        }
    }
}
