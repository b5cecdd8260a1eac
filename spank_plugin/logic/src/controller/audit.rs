//! The audit log: one JSON line for each decision, written by a thread of its own so that a slow
//! or full disk never holds up the controller.

use std::fs::{File, Metadata, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;
use teesched_common::decision::Decision;
use teesched_common::refusal::Code;
use teesched_predictor::model::Signals;

use crate::daemon::{Daemon, Logger};

pub const FORMAT: u32 = 1;
/// About 4 MiB of lines. Past that they go to slurmctld's own log instead.
const QUEUE: usize = 4096;
/// Once the writer has been busy for so long, they go to both.
const BEHIND: Duration = Duration::from_millis(500);
const FLUSH_WAIT: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct Entry<'a> {
    pub format: u32,
    pub id: &'a str,
    pub time: u64,
    pub uid: u32,
    pub account: Option<&'a str>,
    pub level: &'a str,
    /// What the submitting command said of itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub test_only: bool,
    /// Empty unless the job was refused.
    pub reasons: &'a [Code],
    pub message: &'a str,
    pub decision: Option<&'a Decision>,
    /// What the chosen platform's prediction was made from.
    pub features: Option<Value>,
}

/// The signals that are known.
pub fn features(signals: &Signals) -> Value {
    let mut value = serde_json::to_value(signals).unwrap_or_default();
    if let Some(columns) = value.as_object_mut() {
        columns.retain(|_, figure| !figure.is_null());
    }
    value
}

enum Work {
    Append(PathBuf, String),
    Flush(Sender<()>),
}

#[derive(Default)]
pub struct Audit {
    writer: Option<SyncSender<Work>>,
    /// How many lines the writer has, and since when it has had any.
    unwritten: Arc<AtomicUsize>,
    busy_since: Option<Instant>,
}

impl Audit {
    pub fn append(&mut self, daemon: &Daemon, path: &Path, entry: &Entry) {
        let Ok(line) = serde_json::to_string(entry) else { return };
        if self.writer.is_none() {
            let (work, queue) = mpsc::sync_channel(QUEUE);
            let log = daemon.services.logger();
            let unwritten = Arc::clone(&self.unwritten);
            let thread = std::thread::Builder::new().name("teesched-audit".into());
            self.writer =
                thread.spawn(move || write_all(&queue, &unwritten, &log)).ok().map(|_| work);
        }
        if self.unwritten.fetch_add(1, Relaxed) == 0 {
            self.busy_since = Some(Instant::now());
        }
        let queued = self
            .writer
            .as_ref()
            .is_some_and(|work| work.try_send(Work::Append(path.into(), line.clone())).is_ok());
        if !queued {
            self.unwritten.fetch_sub(1, Relaxed);
        }
        // From Slurm 23.11, a reconfigure ends slurmctld without a flush.
        if !queued || self.busy_since.is_some_and(|since| since.elapsed() > BEHIND) {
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

fn write_all(queue: &Receiver<Work>, unwritten: &AtomicUsize, log: &Logger) {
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
                unwritten.fetch_sub(1, Relaxed);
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
