//! Holding a job's first step back until the launcher relays the signals that are meant for it.

use std::io::{self, Read};
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Sender};
use std::thread;

const GATE: &str = "/dev/teesched/gate";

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

/// Announces a step, does `meanwhile`, and returns once the step may start.
pub fn pass<T>(meanwhile: impl FnOnce() -> T) -> T {
    let (gate, result) = (UnixStream::connect(GATE), meanwhile());
    let _closed = gate.map(|mut gate| gate.read(&mut [0]));
    result
}
