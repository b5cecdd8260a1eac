//! Watching a job under Gramine, and stopping it as soon as it could give another result than natively.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use os_pipe::{PipeReader, PipeWriter};
use teesched_common::process::warn;
use teesched_common::procfs;
use teesched_enclave::report::Report;

use crate::process;
use crate::signals::{Event, SignalWatcher};

const MAX_LOG_LINES: usize = 1000;
/// Linux, too, may merge two signals this close, as `timeout` sends them.
const ONE_SIGNAL: Duration = Duration::from_secs(1);
/// How long twins get to notice that their processes have ended.
const TWINS_END: Duration = Duration::from_millis(200);

/// Ends all of the job's processes when it is dropped.
pub struct Supervisor {
    /// Gramine's log and the twins' reports. `None` once every process has closed it.
    pipe: Option<PipeReader>,
    unfinished_line: Vec<u8>,
    log: Vec<String>,
    notes: BTreeSet<String>,
    newest_program: String,
    first_sigterm: Option<Instant>,
    /// The launcher's children that are not the job's.
    others: BTreeSet<Pid>,
}

impl Supervisor {
    /// Call it before starting any of the job's processes, which must all hold the pipe.
    pub fn new() -> Result<(Self, PipeWriter)> {
        prctl::set_child_subreaper(true)?;
        let (reader, writer) = os_pipe::pipe()?;
        let supervisor = Self {
            pipe: Some(reader),
            unfinished_line: Vec::new(),
            log: Vec::new(),
            notes: BTreeSet::new(),
            newest_program: "the job".into(),
            first_sigterm: None,
            others: children(),
        };
        Ok((supervisor, writer))
    }

    /// The status of the job's first process, and Gramine's log.
    pub fn wait(
        mut self,
        runner: &Child,
        signals: &mut SignalWatcher,
    ) -> Result<(ExitStatus, Vec<String>)> {
        let runner = Pid::from_raw(runner.id() as i32);
        let status = loop {
            let pipe = self.pipe.as_ref().map(AsFd::as_fd);
            let [has_signal, has_lines] = process::readable([Some(signals.as_fd()), pipe], None)?;
            if has_lines {
                self.read_lines()?;
            }
            match has_signal.then(|| signals.wait()).transpose()? {
                Some(Event::Child) => {
                    if let Some(status) = reap(runner) {
                        break status;
                    }
                }
                Some(Event::ForLeader(signal)) => self.deliver(signal, Some(runner))?,
                Some(Event::ForAll(signal)) => self.deliver(signal, None)?,
                None => {}
            }
        };
        let until = Instant::now() + TWINS_END;
        while let Some(pipe) = self.pipe.as_ref().filter(|_| Instant::now() < until) {
            if process::readable([Some(pipe.as_fd())], Some(until))?[0] {
                self.read_lines()?;
            }
        }
        self.notes.iter().for_each(warn);
        Ok((status, std::mem::take(&mut self.log)))
    }

    /// `runner` is given if the signal has not reached it yet.
    fn deliver(&mut self, number: i32, runner: Option<Pid>) -> Result<()> {
        let signal = Signal::try_from(number).ok();
        let name = signal.map_or_else(|| format!("signal {number}"), |signal| signal.to_string());
        match signal {
            Some(Signal::SIGWINCH) => return Ok(()),
            Some(Signal::SIGTERM)
                if self.first_sigterm.get_or_insert_with(Instant::now).elapsed() < ONE_SIGNAL => {}
            // From a terminal. They end Gramine, and the job's status says so.
            Some(Signal::SIGINT | Signal::SIGHUP) => {
                warn(format_args!("{name} cannot enter an enclave, so it ends the job"));
            }
            _ => bail!(
                "{name} cannot enter an enclave, which takes one SIGTERM and nothing else, so {} was \
                 stopped; use --signal=TERM, or a VM",
                self.newest_program
            ),
        }
        // The runner has not been reaped, so the id is still its own.
        Ok(runner.map_or(Ok(()), |runner| kill(runner, signal))?)
    }

    fn read_lines(&mut self) -> Result<()> {
        let mut bytes = vec![0; 1 << 16];
        let count = self.pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut bytes))?;
        if count == 0 {
            self.pipe = None;
        }
        self.unfinished_line.extend(&bytes[..count]);
        while let Some(end) = self.unfinished_line.iter().position(|byte| *byte == b'\n') {
            let line: Vec<u8> = self.unfinished_line.drain(..=end).collect();
            self.take_line(&String::from_utf8_lossy(&line[..end]))?;
        }
        Ok(())
    }

    fn take_line(&mut self, line: &str) -> Result<()> {
        let program = &self.newest_program;
        match Report::parse(line) {
            Some(Report::Runs(program)) => self.newest_program = program.into(),
            Some(Report::Stops(reason)) => bail!("{reason}"),
            Some(Report::Notes(note)) if self.notes.len() < MAX_LOG_LINES => {
                self.notes.insert(note.into());
            }
            // Gramine 1.9 logs these two whatever the log's level, and does not say for whom.
            None if line.contains("Emulating a raw sys") => bail!(
                "{program}, or a program beside it, made a system call from packed or generated \
                 code, which cannot reach the node's files; use an unpacked build, or a VM"
            ),
            None if ["file", "dev"]
                .iter()
                .any(|kind| line.contains(&format!("closing {kind} host fd"))) =>
            {
                bail!(
                    "the node could not store a file that {program}, or a program beside it, had \
                 written; check the disk and your quota"
                )
            }
            None if self.log.len() < MAX_LOG_LINES => self.log.push(line.into()),
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Supervisor {
    /// The launcher adopts the children of each process that it kills.
    fn drop(&mut self) {
        while self.pipe.is_some() {
            let left = &children() - &self.others;
            if left.is_empty() {
                return;
            }
            // They have not been reaped, so the ids are still their own.
            for pid in &left {
                let _ = kill(*pid, Signal::SIGKILL);
            }
            for pid in left {
                let _ = waitpid(pid, None);
            }
        }
    }
}

/// Reaps every child that has ended, and returns the runner's status if it is among them.
fn reap(runner: Pid) -> Option<ExitStatus> {
    let (mut status, mut runners) = (0, None);
    // SAFETY: the status is a live integer. nix would lose that of a real-time signal.
    while let pid @ 1.. = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
        runners = runners.or((pid == runner.as_raw()).then(|| ExitStatus::from_raw(status)));
    }
    runners
}

/// Not every kernel lists a process's children, so this asks each process for its parent.
fn children() -> BTreeSet<Pid> {
    let this = std::process::id().to_string();
    let is_child = |pid: &i32| procfs::status(pid, "PPid").as_ref() == Some(&this);
    procfs::numbered_entries("/proc").filter(is_child).map(Pid::from_raw).collect()
}
