//! munged, slurmctld and slurmd in one guest, as the job's owner.

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use teesched_common::site::Site;
use teesched_common::{procfs, slurm};
use teesched_protocol::SLURM_LIBRARY;

use super::settings::{Settings, allocation};
use super::state::{CONF, CONTROLLER_PORT, FOLDER, SLURMD_PORT};
use crate::{originals, system};

const TICK: Duration = Duration::from_millis(20);
/// Counted in ticks, so that the time for which a job is suspended does not count.
const PATIENCE: u32 = 30_000;

pub struct Daemons {
    srun: PathBuf,
    running: Vec<(&'static str, Child)>,
}

fn file(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

impl Daemons {
    /// Writes the settings, and starts munged.
    pub fn prepare(settings: &Settings) -> Result<Self> {
        slurm::DAEMONS.iter().try_for_each(|name| slurm::daemon(name, &settings.srun).map(drop))?;
        for (name, content) in &settings.files {
            let mut options = File::options();
            let mut written = options.write(true).create_new(true).mode(0o700).open(file(name))?;
            std::io::Write::write_all(&mut written, content)?;
        }
        ["controller", "spool", "tmp"].iter().try_for_each(|name| fs::create_dir(file(name)))?;
        // Tasks look for the site file beside their slurm.conf.
        Site::find(None).map(|site| symlink(site, Site::beside(CONF.as_ref()))).transpose()?;
        let mut daemons = Self { srun: settings.srun.clone(), running: Vec::new() };
        let files = ["socket", "key-file", "pid-file", "seed-file"];
        let mut words = files.map(|name| format!("--{name}={FOLDER}/munge.{name}")).to_vec();
        words.extend(["--foreground", "--force", "--group-update-time=-1"].map(Into::into));
        daemons.start("munged", &words, || file("munge.pid-file").exists())?;
        Ok(daemons)
    }

    pub fn start_controller(&mut self) -> Result<()> {
        self.start("slurmctld", &["-D".into()], || is_listening(CONTROLLER_PORT))
    }

    pub fn start_slurmd(&mut self, node: &str) -> Result<()> {
        self.start("slurmd", &["-D".into(), "-N".into(), node.into()], || is_listening(SLURMD_PORT))
    }

    /// Gives the job all of the guests, once each slurmd has reported.
    pub fn allocate(&self, nodes: usize) -> Result<()> {
        let mut salloc = command(&originals::path(&self.srun.with_file_name("salloc")));
        let done = salloc.args(allocation(nodes)).output().context("cannot run salloc")?;
        let said = String::from_utf8_lossy(&done.stderr);
        ensure!(done.status.success(), "the guests' Slurm refused the job: {}", said.trim());
        Ok(())
    }

    /// Reaps them from now on, with all that they leave.
    pub fn leave_running(self) {
        drop(self);
        thread::spawn(|| while system::reap(0).is_ok() {});
    }

    fn start(
        &mut self,
        name: &'static str,
        words: &[String],
        is_up: impl Fn() -> bool,
    ) -> Result<()> {
        let log = File::create(file(&format!("{name}.log")))?;
        let mut daemon = command(&slurm::daemon(name, &self.srun)?);
        daemon.args(words).stdout(Stdio::null()).stderr(log);
        daemon.envs((name == "slurmd").then_some(("LD_PRELOAD", SLURM_LIBRARY)));
        self.running.push((name, daemon.spawn().with_context(|| format!("cannot run {name}"))?));
        for _ in 0..PATIENCE {
            if is_up() {
                return Ok(());
            }
            for (name, child) in &mut self.running {
                if let Some(status) = child.try_wait()? {
                    bail!("the guest's {name} ended with {status}: {}", last_words(name));
                }
            }
            thread::sleep(TICK);
        }
        bail!("the guest's {name} did not start: {}", last_words(name))
    }
}

/// With nothing of the job's, but where its Slurm finds its libraries.
fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    let libraries = std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH");
    command.env_clear().envs(libraries).env("SLURM_CONF", CONF).env("PATH", "/usr/bin:/bin");
    command.current_dir(FOLDER).stdin(Stdio::null());
    command
}

fn last_words(daemon: &str) -> String {
    let log = fs::read_to_string(file(&format!("{daemon}.log"))).unwrap_or_default();
    // The cause often comes a line before the end.
    let lines: Vec<&str> = log.lines().collect();
    format!("{}; tell your administrator", lines[lines.len().saturating_sub(3)..].join("; "))
}

/// A connection that failed would be taken for the job's, and one that is cut is an error to Slurm.
fn is_listening(port: u16) -> bool {
    let listening = format!(":{port:04X} 00000000:0000 0A ");
    procfs::read("/proc/net/tcp").is_some_and(|sockets| sockets.contains(&listening))
}
