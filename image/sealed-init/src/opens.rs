//! Learning which files were opened (inotify(7)).

use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use nix::errno::Errno;

const HEADER_BYTES: usize = size_of::<libc::inotify_event>();

pub struct Opens(File);

/// Lifts one of inotify's limits for init's own call, and not for the job.
fn unlimited(limit: &str, call: impl FnOnce() -> i32) -> Result<i32> {
    let path = Path::new("/proc/sys/fs/inotify").join(limit);
    let usual = fs::read(&path)?;
    fs::write(&path, i32::MAX.to_string())?;
    let result = Errno::result(call());
    fs::write(&path, usual)?;
    Ok(result?)
}

impl Opens {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no address.
        let start = || unsafe { libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC) };
        let descriptor = unlimited("max_queued_events", start)?;
        // SAFETY: the descriptor is new.
        Ok(Self(unsafe { File::from_raw_fd(descriptor) }))
    }

    /// Watches a file, or those in a directory. Returns the number that its events have.
    pub fn watch(&self, path: &Path, events: u32) -> Result<i32> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call.
        let add = || unsafe { libc::inotify_add_watch(self.0.as_raw_fd(), path.as_ptr(), events) };
        unlimited("max_user_watches", add)
    }

    /// The events since the last call: each one's watch, and the name in that directory.
    pub fn take(&self) -> Result<Vec<(i32, OsString)>> {
        let (mut events, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            let mut rest = match (&self.0).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(events),
                count => &buffer[..count?],
            };
            while let Some((header, after)) = rest.split_at_checked(HEADER_BYTES) {
                let field = |at: usize| header[at..at + 4].try_into().map(i32::from_ne_bytes);
                let (padded, next) = after.split_at(field(12)? as usize);
                let name = padded.split(|byte| *byte == 0).next().unwrap_or_default();
                events.push((field(0)?, OsStr::from_bytes(name).into()));
                rest = next;
            }
        }
    }
}
