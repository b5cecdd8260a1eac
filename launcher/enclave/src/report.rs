//! What twins tell the launcher. Their lines share one pipe with Gramine's log.

use std::fmt::Display;

use crate::descriptors::Own;

const RUNS: &str = "twin runs: ";
const STOPS: &str = "twin stops: ";
const NOTES: &str = "twin notes: ";
/// A longer write to a pipe could mix with another process's.
const MAX_CHARS: usize = libc::PIPE_BUF / 4 - 20;

pub enum Report<'a> {
    /// A process has started this program.
    Runs(&'a str),
    /// The job cannot go on, for this reason.
    Stops(&'a str),
    Notes(&'a str),
}

impl<'a> Report<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let runs = line.strip_prefix(RUNS).map(Self::Runs);
        let stops = || line.strip_prefix(STOPS).map(Self::Stops);
        runs.or_else(stops).or_else(|| line.strip_prefix(NOTES).map(Self::Notes))
    }
}

pub(crate) fn runs(program: impl Display) {
    send(RUNS, program);
}

pub(crate) fn note(message: impl Display) {
    send(NOTES, message);
}

/// Has the launcher end the job, and waits for that.
pub(crate) fn stop(reason: impl Display) -> ! {
    send(STOPS, reason);
    // The pipe reports an error once the launcher is gone.
    let mut log = [nix::poll::PollFd::new(Own::Log.fd(), nix::poll::PollFlags::empty())];
    while nix::poll::poll(&mut log, nix::poll::PollTimeout::NONE).is_err() {}
    std::process::exit(1)
}

fn send(kind: &str, message: impl Display) {
    let text = message.to_string();
    let plain = text.chars().take(MAX_CHARS).map(|c| if c.is_control() { '?' } else { c });
    let line = format!("{kind}{}\n", plain.collect::<String>());
    // With no launcher there is nobody to tell.
    let _ = nix::unistd::write(Own::Log.fd(), line.as_bytes());
}
