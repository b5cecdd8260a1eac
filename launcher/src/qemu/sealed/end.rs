//! How a sealed job ends: the signals that reach it, the result that is stored, and its status.

use std::io::Write;
use std::mem;
use std::num::NonZeroU8;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use teesched_bundle::disk::Disk;
use teesched_common::process::{exited, warn};
use teesched_protocol::sealed::Notice;
use tempfile::NamedTempFile;

use crate::backend::Outcome;
use crate::bundle::Bundle;
use crate::signals::{ENDINGS, Event};

/// What the launcher keeps of `KillWait`, to clear up and write the receipt.
const MARGIN: Duration = Duration::from_secs(2);
const FAILED: &str = "the script failed, or some of its output was lost; the exit code is sealed, \
    and `teesched unseal` shows it";
const CUT_SHORT: &str = "the job was cut short; the exit code is sealed, and `teesched unseal` \
    gives the output so far";

#[derive(PartialEq)]
enum Stage {
    /// The guest has no key yet, or is too old for notices.
    Deaf,
    Listening,
    /// Its script has ended, and it takes no more notices.
    Committing,
}

pub struct End<'a> {
    bundle: &'a Bundle,
    /// The guest's word, which alone says whether a whole result is a failure's.
    pub has_failed: bool,
    stage: Stage,
    /// Whether the script's own signal has come.
    is_signalled: bool,
    /// The signal that stopped the job, and when to stop waiting for its result.
    stop: Option<(i32, Instant)>,
    arriving: NamedTempFile,
    /// A draft and its signature. It is stored only if the job is stopped.
    draft: Option<(NamedTempFile, Vec<u8>)>,
    /// This run's result in the bundle, and its signature.
    stored: Option<(PathBuf, Vec<u8>)>,
    /// The disk that it keeps, as that arrives.
    keeping: Option<NamedTempFile>,
    /// The task's disk that stands.
    kept: Option<PathBuf>,
}

impl<'a> End<'a> {
    pub fn new(bundle: &'a Bundle) -> Result<Self> {
        Ok(Self {
            bundle,
            has_failed: false,
            stage: Stage::Deaf,
            is_signalled: false,
            stop: None,
            arriving: bundle.start_result()?,
            draft: None,
            stored: None,
            keeping: None,
            kept: None,
        })
    }

    /// A guest that has gone is noticed when it is next read.
    fn tell(&self, mut port: &UnixStream, notice: Notice) {
        if self.stage == Stage::Listening {
            let _ = port.write_all(&[notice.into()]);
        }
    }

    pub fn end_notices(&mut self, port: &UnixStream) {
        self.tell(port, Notice::Last);
        self.stage = Stage::Committing;
    }

    /// Until now the guest would have taken a notice for an answer.
    pub fn has_key(&mut self, port: &UnixStream) {
        if self.bundle.manifest.format > 1 {
            self.stage = Stage::Listening;
        }
        if self.is_signalled {
            self.tell(port, Notice::Signal);
        }
    }

    pub fn hear(&mut self, event: Event, port: &UnixStream) -> Result<()> {
        let (Event::ForLeader(signal) | Event::ForAll(signal)) = event else { return Ok(()) };
        let is_ending = ENDINGS.contains(&signal);
        // `--signal=B:TERM` reaches the launcher alone, and a time limit reaches every process.
        let is_named = self.bundle.manifest.signal == Some(signal)
            && !(is_ending && event == Event::ForAll(signal));
        if is_named && !mem::replace(&mut self.is_signalled, true) {
            self.tell(port, Notice::Signal);
        } else if !is_ending {
            warn(format_args!(
                "warning: signal {signal} cannot reach a sealed job, which takes only the one in \
                 its script's `#SBATCH --signal=B:` line, once"
            ));
        } else if self.stage == Stage::Deaf {
            bail!("signal {signal} ended the sealed job, so it has no result");
        } else if self.stop.is_none() {
            let time = self.bundle.kill_wait;
            self.stop = Some((signal, Instant::now() + time.saturating_sub(MARGIN).max(MARGIN)));
            // The script's traps get a third of the time, and its result the rest.
            let grace_s = NonZeroU8::new((time.as_secs() / 3).min(254) as u8);
            self.tell(port, Notice::Stop { grace_s: grace_s.unwrap_or(NonZeroU8::MIN) });
            self.store_draft()?;
        }
        Ok(())
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.stop.is_some_and(|(_, deadline)| Instant::now() > deadline)
    }

    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.bundle.add_to_result(&mut self.arriving, bytes)
    }

    pub fn add_to_kept(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        let file = self.keeping.take().map_or_else(|| self.bundle.start_result(), Ok)?;
        self.bundle.add_to_kept(self.keeping.insert(file), at, bytes)
    }

    pub fn offer(&mut self, disk: &Disk) -> Result<()> {
        self.bundle.offer(self.keeping.take().context("the guest sent no disk to keep")?, disk)
    }

    pub fn settle(&mut self, disk: &Disk) -> Result<()> {
        self.bundle.settle(disk).map(|path| self.kept = Some(path))
    }

    pub fn keep_draft(&mut self, signature: Vec<u8>) -> Result<()> {
        let file = mem::replace(&mut self.arriving, self.bundle.start_result()?);
        self.draft = Some((file, signature));
        if self.stop.is_some() { self.store_draft() } else { Ok(()) }
    }

    fn store_draft(&mut self) -> Result<()> {
        if let Some((file, signature)) = self.draft.take() {
            let lesser = self.stored.as_ref().map(|(_, signature)| &signature[..]);
            let path = self.bundle.finish_result(file, &signature, true, lesser)?;
            self.stored = Some((path, signature));
        }
        Ok(())
    }

    /// `signature` is `None` if the whole result did not come in time. Returns what to tell the user.
    pub fn finish(self, signature: Option<Vec<u8>>) -> Result<(String, Outcome)> {
        let kept =
            self.kept.as_ref().map(|path| format!("the output is kept in {}", path.display()));
        let skipped = kept.as_ref().zip(signature.as_ref()).filter(|_| self.stage == Stage::Deaf);
        if let Some((kept, signature)) = skipped {
            // Its result has nothing, and so takes the place of no other.
            self.bundle.finish_result(self.arriving, signature, true, None)?;
            let said = format!("the script did not run, since an earlier run succeeded: {kept}");
            return Ok((said, Outcome { status: exited(0), ..Outcome::default() }));
        }
        // A stop may come after the script's end, and then takes nothing from the result.
        let is_whole = signature.is_some() && !self.has_failed && !self.bundle.manifest.hide_status;
        let (status, sealed_failure) = match self.stop.filter(|_| !is_whole) {
            Some((signal, _)) => (ExitStatus::from_raw(signal), Some(CUT_SHORT)),
            None if self.has_failed => (exited(1), Some(FAILED)),
            None => (exited(0), None),
        };
        let (draft, lesser) = self.stored.unzip();
        let path = match signature {
            Some(signature) => self.bundle.finish_result(
                self.arriving,
                &signature,
                self.has_failed,
                lesser.as_deref(),
            )?,
            None => draft.context(
                "the job was stopped, and its guest sealed nothing in time; raise --time",
            )?,
        };
        let said = format!(
            "{}the result and the exit status are sealed in {}; run `teesched unseal`",
            kept.map(|kept| kept + ", and ").unwrap_or_default(),
            path.display()
        );
        Ok((said, Outcome { status, sealed_failure, ..Outcome::default() }))
    }
}
