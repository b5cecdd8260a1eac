//! The audit log: one JSON line for each decision, written by a thread of its own so that a slow
//! or full disk never holds up the controller.

use std::fs::{File, Metadata, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::Duration;

use serde::Serialize;
use teesched_common::decision::Decision;
use teesched_common::refusal::Code;

use crate::daemon::{Daemon, Logger};

pub const FORMAT: u32 = 1;
/// About 4 MiB of lines. Past that they go to slurmctld's own log instead.
const QUEUE: usize = 4096;
const FLUSH_WAIT: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct Entry<'a> {
    pub format: u32,
    pub id: &'a str,
    pub time: u64,
    pub uid: u32,
    pub account: Option<&'a str>,
    pub level: &'a str,
    /// Empty unless the job was refused.
    pub reasons: &'a [Code],
    pub message: &'a str,
    pub decision: Option<&'a Decision>,
}

enum Work {
    Append(PathBuf, String),
    Flush(Sender<()>),
}

#[derive(Default)]
pub struct Audit {
    writer: Option<SyncSender<Work>>,
}

impl Audit {
    pub fn append(&mut self, daemon: &Daemon, path: &Path, entry: &Entry) {
        let Ok(line) = serde_json::to_string(entry) else { return };
        if self.writer.is_none() {
            let (work, queue) = mpsc::sync_channel(QUEUE);
            let log = daemon.services.logger();
            let thread = std::thread::Builder::new().name("teesched-audit".into());
            self.writer = thread.spawn(move || write_all(&queue, &log)).ok().map(|_| work);
        }
        let queued = self
            .writer
            .as_ref()
            .is_some_and(|work| work.try_send(Work::Append(path.into(), line.clone())).is_ok());
        if !queued {
            daemon.log(&format!("{} is not keeping up; unwritten: {line}", path.display()));
        }
    }

    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        if self.writer.as_ref().is_some_and(|work| work.try_send(Work::Flush(done)).is_ok()) {
            let _ = wait.recv_timeout(FLUSH_WAIT);
        }
    }
}

fn write_all(queue: &Receiver<Work>, log: &Logger) {
    for work in queue {
        match work {
            // Opened for each line, so that logrotate needs no signal.
            Work::Append(path, line) => {
                let file = OpenOptions::new()
                    .append(true)
                    .create(true)
                    .mode(0o640)
                    .custom_flags(libc::O_NOFOLLOW)
                    .open(&path);
                let text =
                    format!("{}{line}\n", if ends_in_a_torn_line(&path) { "\n" } else { "" });
                if let Err(error) = file.and_then(|mut file| file.write_all(text.as_bytes())) {
                    log(&format!("cannot write {}: {error}; unwritten: {line}", path.display()));
                }
            }
            Work::Flush(done) => drop(done),
        }
    }
}

/// A full disk or a crash can leave half a line, which the next must not be joined to.
fn ends_in_a_torn_line(path: &Path) -> bool {
    let last_byte = || {
        let last = path.metadata().ok().filter(Metadata::is_file)?.len().checked_sub(1)?;
        let mut byte = [0];
        File::open(path).ok()?.read_exact_at(&mut byte, last).ok()?;
        Some(byte[0])
    };
    last_byte().is_some_and(|byte| byte != b'\n')
}
