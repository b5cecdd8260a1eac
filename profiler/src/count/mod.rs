//! The counting run: the command under the Valgrind tool of profiler/counter/.

mod progress;
mod stack;
mod tally;

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use teesched_common::process::{is_executable, which};
use teesched_common::profile::Profile;
use tempfile::TempDir;

use self::progress::Progress;
pub use self::tally::Tally;
use crate::child::{Command, Held};
use crate::signals::Relay;
use crate::tree::Tree;

/// Valgrind adds the platform to a tool's name.
const TOOL: &str = "teesched-count";
const PLATFORM: &str = "amd64-linux";
const PIPE_BYTES: usize = 1 << 20;
/// The tool needs longer than this to fill the pipe.
const PAUSE: Duration = Duration::from_millis(2);
/// No program runs under the tool in less than this times its own CPU time.
const LEAST_SLOWDOWN: f64 = 1.5;
/// Except one that waits this long for each miss of the cache.
const MISS_S: f64 = 100e-9;
/// Valgrind starts a program within this time on a quiet machine.
const START_S: f64 = 1.0;

pub struct Counter {
    valgrind: PathBuf,
    tool: PathBuf,
    budget: Duration,
}

/// A counting run that is ready to start.
pub struct Counting {
    pub command: Command,
    channel: File,
    budget: Duration,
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

    pub fn prepare(&self, command: &Command, native: &Profile) -> Result<Counting> {
        let cpus = native.machine.cpus.unwrap_or(1).into();
        let at_once = native.peak_processes.unwrap_or(1).clamp(1, cpus) as f64;
        let least_s = native.cpu_s.unwrap_or(0.0) / at_once;
        ensure!(least_s < self.budget.as_secs_f64(), over_budget(self.budget));
        let folder = tempfile::Builder::new().prefix("teesched-count-").tempdir();
        let folder = folder.context("cannot make a temporary directory; check TMPDIR")?;
        let fifo = std::path::absolute(folder.path().join("counts"))?;
        mkfifo(&fifo, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let channel =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo)?;
        let _ = fcntl(&channel, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32));
        let option =
            |name: &str, path: &Path| OsString::from_iter([name.as_ref(), path.as_os_str()]);
        let words = [
            // Valgrind runs one thread at a time, so one that spins would spin for its whole turn.
            "env".into(),
            "OMP_WAIT_POLICY=passive".into(),
            self.valgrind.clone().into(),
            // Valgrind looks for a tool below a directory of its own.
            option(&format!("--tool={}", [".."; 16].join("/")), &self.tool),
            option("--fifo=", &fifo),
            "--command-line-only=yes".into(),
            "--trace-children=yes".into(),
            "--fair-sched=try".into(),
            "--vgdb=no".into(),
            "--quiet".into(),
            "--".into(),
        ];
        Ok(Counting {
            command: command.under(&words)?,
            channel,
            budget: self.budget,
            _folder: folder,
        })
    }
}

fn over_budget(budget: Duration) -> String {
    let seconds = budget.as_secs();
    format!("counting takes over {seconds} s; use a smaller sample, or raise --count-budget")
}

impl Counting {
    /// Runs the command to its end, and leaves none of its processes behind.
    pub fn run(
        &self,
        held: Held,
        relay: &mut Relay,
        native: &Profile,
    ) -> Result<(Tally, ExitStatus)> {
        let mut tree = Tree::new(held.pid);
        let started = Instant::now();
        let result = self.follow(held, relay, &mut tree);
        let survivors = tree.kill();
        let (tally, exit) = result?;
        ensure!(tally.has_started(), "Valgrind could not start the command; try `valgrind CMD`");
        ensure!(
            !tally.lost_a_program(|pid| !survivors.iter().any(|own| own.as_raw() as u64 == pid)),
            "Valgrind could not run a program that the command starts, such as a 32-bit one"
        );
        ensure!(
            !ran_by_the_clock(native, &tally, started.elapsed().as_secs_f64(), tree.usage().user_s),
            "the command seems to stop after a set time, and so did less work under Valgrind; \
             give it a set amount of work"
        );
        Ok((tally, exit))
    }

    fn follow(
        &self,
        held: Held,
        relay: &mut Relay,
        tree: &mut Tree,
    ) -> Result<(Tally, ExitStatus)> {
        let (pid, started) = (held.pid, Instant::now());
        held.release()?;
        let (mut tally, mut progress) = (Tally::new(), Progress::new(self.budget));
        let (mut buffer, mut kept) = (vec![0; 2 * PIPE_BYTES], 0);
        loop {
            let exit = tree.reap();
            // One read empties the pipe, and fails if it is empty.
            let fresh = (&self.channel).read(&mut buffer[kept..]).unwrap_or(0);
            let taken = tally.read(&buffer[..kept + fresh])?;
            buffer.copy_within(taken..kept + fresh, 0);
            kept += fresh;
            kept -= taken;
            if let Some(exit) = exit {
                return Ok((tally, exit));
            }
            ensure!(started.elapsed() < self.budget, over_budget(self.budget));
            ensure!(relay.interrupted.is_none(), "the run was interrupted");
            progress.show(started.elapsed(), tally.instructions);
            relay.wait(pid, if fresh < 32 << 10 { PAUSE } else { Duration::ZERO });
        }
    }
}

/// Whether a run that computes was no slower under the tool, for no reason that the counts show.
fn ran_by_the_clock(native: &Profile, tally: &Tally, elapsed_s: f64, user_s: f64) -> bool {
    let native_user_s = native.cpu_s.unwrap_or(0.0) - native.system_s.unwrap_or(0.0);
    let waiting_s = tally.cache_misses(native.machine.llc_mib.unwrap_or(32.0)) as f64 * MISS_S;
    let native_s = native.elapsed_s.unwrap_or(0.0);
    let crowding = (native_s / native.unloaded_s.unwrap_or(native_s).max(1e-6)).max(1.0);
    native_user_s > 0.5
        && user_s < LEAST_SLOWDOWN * (native_user_s - waiting_s)
        && elapsed_s < START_S * crowding + 1.05 * native_s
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
        assert!(ran_by_the_clock(&native(2.0), &Tally::new(), 2.5, 2.5));
        assert!(ran_by_the_clock(&native(20.0), &Tally::new(), 25.0, 2.5));
        assert!(!ran_by_the_clock(&native(20.0), &Tally::new(), 100.0, 10.0));
    }
}
