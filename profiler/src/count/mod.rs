//! The counting run: the command under the Valgrind tool of profiler/counter/.

mod errors;
mod progress;
mod stack;
mod tally;

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use teesched_common::process::{is_executable, warn, which};
use teesched_common::profile::{Profile, label};
use tempfile::TempDir;

use self::errors::last_line;
use self::progress::Progress;
pub use self::tally::Tally;
use crate::child::Command;
use crate::repeat::{Ended, Ending, Observer, Process, Repeater, Tracee, shortened};

/// Valgrind adds the platform to a tool's name.
const TOOL: &str = "teesched-count";
const PLATFORM: &str = "amd64-linux";
const PIPE_BYTES: usize = 1 << 20;
/// The tool needs longer than this to fill the pipe.
const PAUSE: Duration = Duration::from_millis(2);
/// Few programs run under the tool in less than this times their own CPU time.
const LEAST_SLOWDOWN: f64 = 1.5;
/// That leaves out this long a wait for each miss of the cache.
const MISS_S: f64 = 100e-9;
/// Valgrind's start is much of such a run. A shorter one is only a few ticks of the kernel's clock.
const SHORT_S: Range<f64> = 0.02..0.5;
/// Valgrind starts a program within this time on a quiet machine.
const START_S: f64 = 1.0;

/// Valgrind gives a program's first thread at most 16 MiB of stack unless told otherwise, whatever
/// `ulimit -s` says. This is only reserved, among the 64 GiB that Valgrind has for the program.
const STACK_MIB: (f64, f64) = (8192.0, 49152.0);
/// Valgrind's own limit, to which the command's threads are added. It sets up each place at once.
const THREADS: (u64, u64) = (500, 20_000);

pub struct Counter {
    valgrind: PathBuf,
    tool: PathBuf,
    budget: Duration,
}

/// A counting run under way.
struct Counting<'a> {
    fifo: PathBuf,
    channel: File,
    /// Its first `kept` bytes are the start of a message.
    buffer: Vec<u8>,
    kept: usize,
    tally: Tally,
    progress: Progress,
    errors: Option<File>,
    started: Instant,
    budget: Duration,
    traced: &'a Ended,
    _folder: TempDir,
}

impl Counter {
    pub fn find(budget_s: u32) -> Result<Self> {
        ensure!(budget_s > 0, "--count-budget is 0");
        let valgrind = which("valgrind".as_ref(), env::var_os("PATH").as_deref(), "".as_ref())
            .context("Valgrind is not on PATH; install it")?;
        let tool = env::current_exe()?.with_file_name(TOOL);
        ensure!(
            is_executable(&tool.with_file_name(format!("{TOOL}-{PLATFORM}"))),
            "this teesched was built without Valgrind; run `make` where it is installed"
        );
        Ok(Self { valgrind, tool, budget: Duration::from_secs(budget_s.into()) })
    }

    /// Counts one repeat, and checks that it did the work of `traced`, a native one.
    pub fn count(
        &self,
        repeater: &mut Repeater,
        command: &Command,
        native: &Profile,
        traced: &Ended,
    ) -> Result<Tally> {
        let cpus = native.machine.cpus.unwrap_or(1).into();
        let at_once = native.peak_processes.unwrap_or(1).clamp(1, cpus) as f64;
        let least_s = native.cpu_s.unwrap_or(0.0) / at_once;
        ensure!(least_s < self.budget.as_secs_f64(), over_budget(self.budget));
        let started = Instant::now();
        let mut run = |drags| {
            let mut counting = Counting::new(started, self.budget, traced)?;
            let command = command.under(&self.words(&counting.fifo, native, traced, drags))?;
            let ended = repeater.run(&command, &mut counting)?;
            counting.check_success(&ended).inspect_err(|_| counting.show_last_line())?;
            counting.check_work(&ended)?;
            anyhow::Ok((counting.tally, ended.used.user_s))
        };
        let (tally, user_s) = run(false)?;
        ensure!(
            !tally.went_without(native.peak_resident_mib.unwrap_or(0.0)),
            "Valgrind has too little address space for the command, which then did less; have it \
             reserve under 60 GiB"
        );
        // Dragging the tool slows only a command that has a set amount of work.
        let is_timed =
            may_run_by_the_clock(native, &tally, started.elapsed().as_secs_f64(), user_s)
                && 5 * run(true)?.0.instructions < 4 * tally.instructions;
        ensure!(
            !is_timed,
            "the command seems to stop after a set time, and so did less work under Valgrind; \
             give it a set amount of work"
        );
        Ok(tally)
    }

    fn words(&self, fifo: &Path, native: &Profile, traced: &Ended, drags: bool) -> Vec<OsString> {
        let stack_mib =
            (2.0 * native.peak_resident_mib.unwrap_or(0.0)).clamp(STACK_MIB.0, STACK_MIB.1);
        let threads = (THREADS.0 + traced.processes.threads).min(THREADS.1);
        let option =
            |name: &str, path: &Path| OsString::from_iter([name.as_ref(), path.as_os_str()]);
        vec![
            // Valgrind runs one thread at a time, so one that spins would spin for its whole turn.
            "env".into(),
            "OMP_WAIT_POLICY=passive".into(),
            self.valgrind.clone().into(),
            // Valgrind looks for a tool below a directory of its own.
            option(&format!("--tool={}", [".."; 16].join("/")), &self.tool),
            option("--fifo=", fifo),
            format!("--main-stacksize={}", (stack_mib as u64) << 20).into(),
            format!("--drag={}", if drags { "yes" } else { "no" }).into(),
            format!("--max-threads={threads}").into(),
            "--command-line-only=yes".into(),
            "--trace-children=yes".into(),
            "--fair-sched=try".into(),
            "--vgdb=no".into(),
            "--quiet".into(),
            "--".into(),
        ]
    }
}

fn over_budget(budget: Duration) -> String {
    let seconds = budget.as_secs();
    format!("counting takes over {seconds} s; use a smaller sample, or raise --count-budget")
}

impl Observer for Counting<'_> {
    fn standard_error(&mut self, folder: &Path) -> io::Result<Option<File>> {
        self.errors.insert(tempfile::tempfile_in(folder)?).try_clone().map(Some)
    }

    fn channel(&self) -> Option<&Path> {
        Some(&self.fifo)
    }

    fn look_after(&mut self) -> Result<Duration> {
        // One read empties the pipe, and fails if it is empty.
        let fresh = self.channel.read(&mut self.buffer[self.kept..]).unwrap_or(0);
        let filled = self.kept + fresh;
        let taken = self.tally.read(&self.buffer[..filled])?;
        self.buffer.copy_within(taken..filled, 0);
        self.kept = filled - taken;
        ensure!(self.started.elapsed() < self.budget, over_budget(self.budget));
        self.progress.show(self.started.elapsed(), self.tally.instructions);
        Ok(if fresh < 32 << 10 { PAUSE } else { Duration::ZERO })
    }

    /// What ended by itself in the native run is part of the work, however late it is here.
    fn awaits(&self, process: &Process, _after: Duration) -> bool {
        !self.traced.processes.running.values().any(|left| left.program == process.program)
    }

    /// The kernel knows only Valgrind, which has the program after its own options.
    fn program(&self, tracee: Tracee) -> String {
        let words = tracee.words_of_command();
        let program = words.iter().skip(1).find(|word| !word.as_bytes().starts_with(b"-"));
        shortened(
            program.and_then(|word| Path::new(word).file_name()).unwrap_or_default().as_bytes(),
        )
    }
}

impl<'a> Counting<'a> {
    fn new(started: Instant, budget: Duration, traced: &'a Ended) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("teesched-count-").tempdir();
        let folder = folder.context("cannot make a temporary directory; check TMPDIR")?;
        let fifo = folder.path().canonicalize()?.join("counts");
        mkfifo(&fifo, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let channel =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo)?;
        let _ = fcntl(&channel, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32));
        Ok(Self {
            fifo,
            channel,
            buffer: vec![0; 2 * PIPE_BYTES],
            kept: 0,
            tally: Tally::new(),
            progress: Progress::new(budget),
            errors: None,
            started,
            budget,
            traced,
            _folder: folder,
        })
    }

    /// A script's exit code says nothing of a program in a pipe, or before its last command.
    fn check_success(&self, ended: &Ended) -> Result<()> {
        let (tally, processes) = (&self.tally, &ended.processes);
        ensure!(tally.has_started(), "Valgrind could not start the command; try `valgrind CMD`");
        let explained = |ending| Some((ending, tally.trouble(ending)?));
        let unlike = processes.failure_unlike(&self.traced.processes);
        let died = processes
            .ended
            .iter()
            .find_map(explained)
            .or(unlike.map(|ending| (ending, "though not natively")));
        if let Some((ending @ Ending { process, .. }, cause)) = died {
            let (program, manner) = (label(&process.program), ending.manner());
            bail!(
                "{program} {manner} under Valgrind, {cause}; `valgrind --tool=none --trace-children=yes CMD` shows more"
            );
        }
        ensure!(ended.exit == self.traced.exit, "the command ended differently under Valgrind");
        Ok(())
    }

    /// The line is kept out of the profile, which holds nothing that the command printed.
    fn show_last_line(&self) {
        self.progress.erase();
        match self.errors.as_ref().and_then(last_line) {
            Some(line) => warn(format!("the run under Valgrind failed; its last line was: {line}")),
            None => warn("the run under Valgrind failed, and wrote nothing to standard error"),
        }
    }

    fn check_work(&self, ended: &Ended) -> Result<()> {
        // A loop that waits sleeps more often where its turns are faster.
        let [ran, natively] = [&ended.processes, &self.traced.processes]
            .map(|all| all.ended.iter().filter(|ending| ending.process.program != "sleep").count());
        ensure!(
            ran + ran / 4 >= natively,
            "the command ran {ran} processes under Valgrind and {natively} natively; give it a set \
             amount of work"
        );
        Ok(())
    }
}

/// Whether a run that computes was no slower under the tool, for no reason that the counts show.
/// Also true if Valgrind's start could hide that.
fn may_run_by_the_clock(native: &Profile, tally: &Tally, elapsed_s: f64, user_s: f64) -> bool {
    let native_user_s = native.cpu_s.unwrap_or(0.0) - native.system_s.unwrap_or(0.0);
    let waiting_s = tally.cache_misses(native.machine.llc_mib.unwrap_or(32.0)) as f64 * MISS_S;
    let native_s = native.elapsed_s.unwrap_or(0.0);
    let crowding = (native_s / native.unloaded_s.unwrap_or(native_s).max(1e-6)).max(1.0);
    let least_s = LEAST_SLOWDOWN * (native_user_s - waiting_s);
    let is_no_slower = user_s < least_s && elapsed_s < START_S * crowding + 1.05 * native_s;
    if native_user_s > SHORT_S.end {
        return is_no_slower;
    }
    SHORT_S.contains(&native_user_s) && user_s <= least_s + START_S * crowding
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_runs_by_the_clock_is_noticed_on_a_busy_machine() {
        let native = |elapsed_s| Profile {
            elapsed_s: Some(elapsed_s),
            unloaded_s: Some(2.0),
            cpu_s: Some(2.0),
            ..Profile::default()
        };
        assert!(may_run_by_the_clock(&native(2.0), &Tally::new(), 2.5, 2.5));
        assert!(may_run_by_the_clock(&native(20.0), &Tally::new(), 25.0, 2.5));
        assert!(!may_run_by_the_clock(&native(20.0), &Tally::new(), 100.0, 10.0));
        let short = Profile { unloaded_s: Some(0.2), cpu_s: Some(0.2), ..native(1.0) };
        assert!(may_run_by_the_clock(&short, &Tally::new(), 8.0, 1.5));
    }
}
