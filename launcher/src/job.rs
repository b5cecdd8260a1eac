//! The job that a back end is given, the same under Slurm and outside it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use teesched_common::decision::Enclave;
use teesched_common::process::{is_executable, which};
use teesched_common::profile::Profile;
use teesched_common::receipt::ReportData;
use teesched_common::sealed::{BATCH_SCRIPT, Header};
use teesched_common::site::{Launcher, Platform, Property};
use teesched_common::sizing;
use teesched_common::tmpdir;
use teesched_common::workload::Workload;
use teesched_protocol::{Limit, Pmi, Replacement};

use crate::bundle::Bundle;
use crate::link::Part;

/// Room above a profile's peak, for input that differs from the sample.
const PROFILE_HEADROOM: f64 = 1.5;

pub type Environment = BTreeMap<OsString, OsString>;

#[derive(Default)]
#[allow(clippy::struct_excessive_bools)]
pub struct Job {
    pub platform: Platform,
    /// The absolute path of `argv[0]`.
    pub program: PathBuf,
    pub argv: Vec<OsString>,
    /// A batch step's verified script. Run these bytes: the file at `program` still has its guard.
    pub script: Option<Vec<u8>>,
    /// A sealed job runs this, and nothing else of the job reaches its guest.
    pub bundle: Option<Bundle>,
    /// All of the job's environment.
    pub env: Environment,
    pub cwd: PathBuf,
    /// Every resource limit. They are the job's, and do not bind the launcher.
    pub limits: Vec<Limit>,
    pub cpus: u32,
    /// The platform's overhead included.
    pub mem_mib: u64,
    pub enclave: Option<Enclave>,
    /// A `TMPDIR` that goes when the job ends.
    pub own_tmpdir: Option<PathBuf>,
    /// Whether `env` goes on top of the user's login environment.
    pub from_login: bool,
    /// The guest's ports that the node serves.
    pub ports: Vec<u16>,
    /// `None` for a job that is alone in its guest.
    pub step: Option<Step>,
    /// What a hardware report must be bound to. `None` if there is no receipt to keep one in.
    pub report_data: Option<ReportData>,
    /// Whether the job's level needs `attestation`.
    pub needs_report: bool,
    /// Descriptors of the platform's devices, which were opened as root.
    pub devices: BTreeMap<PathBuf, RawFd>,
    /// Started by `teesched launch`, so the caller may choose the runtime with PATH.
    pub is_standalone: bool,
    /// Whether the task only keeps a guest up, for a script on another node.
    pub holds: bool,
    pub scheduler: Scheduler,
    pub recorder: Option<Recorder>,
}

/// The profiler's commands, which go before the task's and before the server of the guest's steps,
/// and the folder that it writes in.
pub struct Recorder {
    pub task: Vec<OsString>,
    pub steps: Vec<OsString>,
    pub folder: PathBuf,
}

/// A task's step, whose tasks share a guest.
pub struct Step {
    /// Both are in the job's private directory. The step's tasks meet at the first to start a guest,
    /// and the job's other steps join it at the second.
    pub socket: PathBuf,
    pub job_socket: PathBuf,
    pub tasks: u32,
    /// The node's CPUs to which the step's tasks are bound, if the scheduler has said.
    pub cpus: Option<BTreeSet<usize>>,
    /// How long to look for a running guest of the job. `None` for a step that wants its own.
    pub joins: Option<Duration>,
    /// How the guest meets the others, if the step has several nodes.
    pub link: Option<Part>,
    /// Whether the scheduler times the step's other tasks from this one's end.
    pub is_awaited: bool,
    /// Whether it stands for the whole job, as a batch script does, and so starts the job's steps.
    pub is_whole: bool,
}

/// The job's scheduler as its guest sees it, which cannot reach the real one.
#[derive(Default)]
pub struct Scheduler {
    /// The scheduler's commands, whose place the guest's init takes.
    pub commands: Vec<OsString>,
    /// The files from which init then answers.
    pub files: Vec<Replacement>,
    /// The scheduler's name for this node.
    pub node_name: OsString,
    /// Starts to listen for the signals that the scheduler sends to the job's steps.
    pub step_signals: Option<Box<Listen>>,
    /// Answers one of those commands, over a connection from the guest.
    pub answer: Option<Arc<Answer>>,
    pub pmi: Option<PmiLine>,
}

/// An MPI rank's line to the scheduler.
pub struct PmiLine {
    pub kind: Pmi,
    pub connect: Arc<dyn Fn() -> io::Result<OwnedFd> + Send + Sync>,
}

type Answer = dyn Fn(UnixStream) + Send + Sync;
type Listen = dyn Fn() -> Option<Box<dyn StepSignals>>;

/// Readable when it has a signal.
pub trait StepSignals: AsFd {
    /// [`LISTENING`] first, then each signal, and `None` at the end.
    fn next(&mut self) -> Option<i32>;
}

pub const LISTENING: i32 = 0;

impl Job {
    pub fn is_whole(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.is_whole)
    }

    /// A job in this process's directory, environment and limits.
    pub fn new(platform: Platform, argv: Vec<OsString>, cpus: u32, mem_mib: u64) -> Result<Self> {
        let cwd = std::env::current_dir()
            .context("the working directory is gone; start the job in one that exists")?;
        let mut env: Environment = std::env::vars_os().collect();
        env.insert("TEESCHED_PLATFORM".into(), platform.name.clone().into());
        Ok(Self {
            program: cwd.join(&argv[0]),
            platform,
            argv,
            env,
            cwd,
            limits: Limit::all()?,
            cpus,
            mem_mib,
            ..Self::default()
        })
    }

    /// A job outside Slurm. `mem_mib` is the command's own memory.
    pub fn standalone(
        platform: Platform,
        argv: Vec<OsString>,
        profile: Option<&Profile>,
        cpus: Option<u32>,
        mem_mib: Option<u64>,
    ) -> Result<Self> {
        let available = std::thread::available_parallelism().map_or(1, |n| n.get() as u64);
        let threads = profile.and_then(|p| p.peak_threads).unwrap_or(1);
        let cpus = cpus.unwrap_or(threads.clamp(1, available) as u32);
        let profiled = profile.and_then(|p| p.peak_resident_mib);
        let own_mib = mem_mib
            .or(profiled.map(|peak| ((peak * PROFILE_HEADROOM) as u64).clamp(256, 1 << 32)))
            .unwrap_or(platform.default_mem_mib());
        let total_mib = own_mib + platform.overhead_mib(own_mib);
        let mut job = Self::new(platform, argv, cpus, total_mib)?;
        job.is_standalone = true;
        let mem_mib = mem_mib.map(|mib| mib as f64);
        let workload = Workload { mem_mib, cpus: Some(cpus), nodes: 1, time_s: None, profile };
        job.enclave = sizing::enclave(&job.platform, &workload);
        job.find_program(false)?;
        Ok(job)
    }

    /// A sealed job outside Slurm. `mem_mib` is the script's own memory.
    pub fn of_bundle(
        platform: Platform,
        folder: &Path,
        task: Option<u32>,
        cpus: Option<u32>,
        mem_mib: Option<u64>,
    ) -> Result<Self> {
        if !platform.provides(&Property::SealedJobs) {
            bail!("platform {} takes no sealed job; choose an SEV-SNP or TDX guest", platform.name);
        }
        let bundle =
            Bundle::find(Header::of_bundle(folder)?, task, &[std::path::absolute(folder)?])?;
        let own_mib = mem_mib.unwrap_or(platform.default_mem_mib()) + bundle.header.memory_mib();
        let total_mib = own_mib + platform.overhead_mib(own_mib);
        let (argv, cpus) =
            (vec![bundle.path(BATCH_SCRIPT).into()], cpus.unwrap_or(bundle.manifest.cpus));
        Ok(Self {
            bundle: Some(bundle),
            is_standalone: true,
            ..Self::new(platform, argv, cpus, total_mib)?
        })
    }

    /// The `TMPDIR` that the user set. One that another job was given does not count.
    pub fn users_tmpdir(&self) -> Option<&Path> {
        let set = self.variable("TMPDIR").filter(|path| !path.is_empty());
        set.map(Path::new).filter(|path| !tmpdir::is_a_jobs(path))
    }

    /// Whether the job gets a `TMPDIR` of its own, if its user set none.
    pub fn gets_tmpdir(&self) -> bool {
        self.platform.launcher() == Launcher::Qemu && !self.platform.qemu.private_tmp
    }

    /// Looks `argv[0]` up in the job's PATH. Slurm tries the working directory last.
    pub fn find_program(&mut self, then_cwd: bool) -> Result<()> {
        let name = Path::new(&self.argv[0]);
        if name.as_os_str().as_bytes().contains(&b'/') {
            self.program = self.cwd.join(name).components().collect();
            if !is_executable(&self.program) {
                bail!("{} is not an executable file; check its path and mode", name.display());
            }
            return Ok(());
        }
        let local = Some(self.cwd.join(name)).filter(|path| then_cwd && is_executable(path));
        self.program = self.which(name).or(local).with_context(|| {
            format!("{}: command not found; check its name and PATH", name.display())
        })?;
        Ok(())
    }

    /// The first executable of this name in the job's PATH.
    pub fn which(&self, name: &Path) -> Option<PathBuf> {
        which(name, self.variable("PATH"), &self.cwd)
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.env.get(OsStr::new(name)).map(OsString::as_os_str)
    }
}
