//! What the steps in one guest share: their numbers, and the wait for the relay of their signals.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::thread;

/// Belongs to the job's user. It also holds a lock file for each CPU.
pub const STATE: &str = "/dev/teesched/steps";
const GATE: &str = "/dev/teesched/steps/gate";

/// Holds every step back until the returned sender is used, and calls `announce` for the first.
pub fn listen(uid: u32, announce: impl FnOnce() + Send + 'static) -> io::Result<Sender<()>> {
    let listener = UnixListener::bind(GATE)?;
    chown(GATE, Some(uid), None)?;
    let (sender, go_ahead) = mpsc::channel();
    thread::spawn(move || {
        let _first = listener.accept();
        announce();
        let _ = go_ahead.recv();
    });
    Ok(sender)
}

/// Waits until a step may start, and returns its number.
pub fn begin() -> io::Result<u32> {
    if let Ok(mut gate) = UnixStream::connect(GATE) {
        let _closed = gate.read(&mut [0]);
    }
    // Each step adds a byte, and its offset is then its own.
    let mut count =
        File::options().create(true).append(true).open(Path::new(STATE).join("count"))?;
    count.write_all(b".")?;
    Ok(io::Seek::stream_position(&mut count)? as u32 - 1)
}
