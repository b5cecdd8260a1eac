//! How each task of a step starts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;

use nix::fcntl::{OFlag, open};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use teesched_common::order::{Order, Origin};
use teesched_common::site::{Launcher, is_written};
use teesched_common::slurm::array::ArrayTask;
use teesched_common::step::{self, StepOptions};

use super::folder::{JobFolder, User};
use super::verdict::Verdict;

/// The fields that go into an [`Order`] are described there.
#[derive(Debug, Clone, Default)]
#[allow(clippy::struct_excessive_bools)]
pub struct Step {
    pub options: StepOptions,
    pub program_dir: PathBuf,
    pub job_id: u32,
    pub user: User,
    pub folder: JobFolder,
    /// `None` for the batch script.
    pub id: Option<u32>,
    pub restarts: u32,
    pub array: Option<ArrayTask>,
    pub tasks: u32,
    pub cpus: u32,
    pub mem_mib: u64,
    pub slurm_conf: PathBuf,
    pub has_tmpdir: bool,
    pub joins: bool,
    pub waits: bool,
    /// Slurm or pyxis would start its tasks in a container, and look for the launcher there.
    pub in_container: bool,
}

impl Step {
    /// An salloc or srun is never an array, though it may have the variables of one that ran it.
    fn origin(&self, may_be_batch_job: bool, submitted_ms: Option<u64>) -> Origin {
        Origin { array: self.array.filter(|_| may_be_batch_job || self.id.is_none()), submitted_ms }
    }

    /// Where an untagged step is recorded. A batch script's own option is the job's, as it was
    /// typed and before sbatch resolved it.
    fn target<'a>(&'a self, of_job: Option<&'a String>) -> Option<&'a String> {
        let own = self.options.record.as_ref();
        if self.id.is_none() { of_job.or(own) } else { own.or(of_job) }
    }
}

/// With the words that go before the task's own.
#[derive(Debug, PartialEq)]
pub enum Start {
    Plain,
    Launch(Vec<String>),
    Record(Vec<String>),
    Refuse(String),
}

pub struct Plan {
    step: Step,
    verdict: Verdict,
    /// Whether the job is refused, and not just this step.
    job_is_refused: bool,
    devices: BTreeMap<PathBuf, i32>,
    folder: Option<PathBuf>,
}

impl Plan {
    /// `misplaced` objects to a `--tee` after this step's command.
    pub fn new(step: Step, verdict: Verdict, misplaced: Option<String>) -> Self {
        let job_is_refused = matches!(verdict, Verdict::Refuse { .. });
        let objection = misplaced.or_else(|| objection(&step, &verdict));
        let verdict = objection.map_or(verdict, |reason| Verdict::Refuse { reason });
        Self { step, verdict, job_is_refused, devices: BTreeMap::new(), folder: None }
    }

    /// Whether the job is refused before any of it has run. A first step's other nodes judge it by
    /// themselves, so only a batch script speaks for a job on several.
    pub fn stops_job(&self, is_batch_job: bool, nodes: u32) -> bool {
        let is_all = if is_batch_job {
            self.step.id.is_none()
        } else {
            self.step.id == Some(0) && nodes == 1
        };
        self.job_is_refused && is_all
    }

    pub fn job_is_refused(&self) -> bool {
        self.job_is_refused
    }

    /// Whether a step is to be recorded as an array's task on the word of its variables alone.
    /// Its job may have inherited them from a task that submitted it.
    pub fn doubts_array(&self) -> bool {
        let Verdict::Leave { record, .. } = &self.verdict else { return false };
        self.step.id.is_some()
            && self.step.array.is_some()
            && self.step.target(record.as_ref()).is_some()
    }

    /// Takes the controller's word for which task the job is, if any.
    pub fn confirm_array(&mut self, job_id: u32, index: u32) {
        self.step.array.take_if(|task| (task.job_id, task.index) != (job_id, index));
    }

    /// Does what needs root: provides the job's directory, and opens the devices. Their descriptors
    /// are left open across exec, and the launcher reports any that is missing.
    pub fn prepare(&mut self) {
        if self.verdict.is_for_guest() {
            match self.step.folder.provide(self.step.user) {
                Ok(path) => self.folder = Some(path),
                Err(error) => self.verdict = Verdict::Refuse { reason: error.0 },
            }
        }
        if let Verdict::Launch { platform, .. } = &self.verdict {
            let opened = |path: PathBuf| {
                let access = if is_written(&path) { OFlag::O_RDWR } else { OFlag::O_RDONLY };
                Some((path.clone(), open(&path, access, Mode::empty()).ok()?.into_raw_fd()))
            };
            self.devices = platform.devices().into_iter().filter_map(opened).collect();
        }
    }

    pub fn start(&self, task: u32) -> Start {
        let step = &self.step;
        let words = |program: &str, rest: &[&str]| {
            let program = step.program_dir.join(program).to_string_lossy().into_owned();
            std::iter::once(program)
                .chain(rest.iter().chain(&["--"]).map(ToString::to_string))
                .collect()
        };
        match &self.verdict {
            Verdict::Refuse { reason } => Start::Refuse(reason.clone()),
            Verdict::Leave { record, submitted_ms } => {
                step.target(record.as_ref()).map_or(Start::Plain, |target| {
                    let job = format!("{}.{}", step.job_id, step.restarts);
                    let name = step.id.map_or_else(|| "batch".into(), |id| id.to_string());
                    let task = task.to_string();
                    let origin = if record.as_ref() == Some(target) {
                        step.origin(submitted_ms.is_some(), *submitted_ms)
                    } else {
                        step.origin(true, None)
                    };
                    let origin = format!("--origin={}", serde_json::json!(origin));
                    let part = [
                        "--record", target, "--job", &job, "--step", &name, "--task", &task,
                        &origin,
                    ];
                    Start::Record(words("teesched-profile", &part))
                })
            }
            Verdict::Launch { decision, platform, meets, submitted_ms, .. } => {
                let tasks = step.tasks.max(1);
                let parts = if platform.launcher() == Launcher::Qemu { 1 } else { tasks };
                // Slurm reports 0 where it does not schedule memory.
                let mem_mib = Some(step.mem_mib)
                    .filter(|&mib| mib > 0)
                    .or(decision.mem_mib)
                    .unwrap_or_else(node_mib);
                let order = Order {
                    decision: (**decision).clone(),
                    platform: (**platform).clone(),
                    meets: meets.clone(),
                    job_id: step.job_id,
                    origin: step.origin(decision.script_sha256.is_some(), *submitted_ms),
                    step_id: step.id,
                    task,
                    tasks,
                    cpus: (step.cpus / parts).max(1),
                    mem_mib: mem_mib / u64::from(parts),
                    devices: self.devices.clone(),
                    slurm_conf: step.slurm_conf.clone(),
                    slurm_bin: (std::env::current_exe().ok())
                        .and_then(|slurmstepd| Some(slurmstepd.parent()?.with_file_name("bin"))),
                    folder: self.folder.clone(),
                    has_tmpdir: step.has_tmpdir,
                    joins: step.joins,
                    waits: step.waits,
                    record: recording(step, &self.verdict).map(PathBuf::from),
                };
                match hand_over(&order) {
                    Ok(fd) => Start::Launch(words(
                        "teesched-launch",
                        &["task", "--order-fd", &fd.to_string()],
                    )),
                    Err(error) => Start::Refuse(format!(
                        "cannot prepare the launch ({error}); submit the job again"
                    )),
                }
            }
        }
    }
}

/// Where a tagged job's profile goes, if this step is the whole job: a batch script or an srun's own.
fn recording<'a>(step: &Step, verdict: &'a Verdict) -> Option<&'a str> {
    let Verdict::Launch { decision, record, .. } = verdict else { return None };
    let whole = if decision.script_sha256.is_some() { None } else { Some(0) };
    record.as_deref().filter(|_| step.id == whole)
}

fn objection(step: &Step, verdict: &Verdict) -> Option<String> {
    match verdict {
        Verdict::Refuse { .. } => None,
        Verdict::Leave { .. } => step.options.tags().next().map(|level| {
            format!("this step asks for --tee={level}, but its allocation is not protected; give --tee to sbatch or salloc")
        }).or_else(|| {
            let is_alone = step.options.platform.is_some() && step.options.levels.is_none();
            (is_alone && step.id.is_some()).then(|| step::PLATFORM_ALONE.into())
        }),
        Verdict::Launch { .. } if step.in_container => Some(step::NO_CONTAINER.into()),
        Verdict::Launch { decision, .. } if step.id == Some(0) && decision.tasks.is_some_and(|meant| step.tasks > meant) => {
            Some(step::TOO_MANY_TASKS.into())
        }
        Verdict::Launch { platform, meets, decision, .. } => {
            let record = step.options.record.clone().filter(|_| recording(step, verdict).is_none());
            StepOptions { record, ..step.options.clone() }.objection(platform, meets, &decision.ports)
        }
    }
}

fn node_mib() -> u64 {
    nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total() >> 20)
}

fn hand_over(order: &Order) -> std::io::Result<i32> {
    let mut file = File::from(memfd_create("teesched-order", MFdFlags::empty())?);
    file.write_all(&serde_json::to_vec(order)?)?;
    file.rewind()?;
    Ok(file.into_raw_fd())
}
