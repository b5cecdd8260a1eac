//! The line of a sealed job's batch script that tells the cluster what it may know of the job, and
//! which submissions of that script would give the job something else than was sealed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::asked::command::has;
use crate::asked::level_in;
use crate::asked::lines::{Lines, Shape, exported};
use crate::slurm::{MAX_SCRIPT_BYTES, array};
use crate::{Error, Result, fail, files};

pub const FORMAT: u32 = 1;
/// The level that every bundle asks for.
pub const LEVEL: &str = "sealed";
/// What a sealed guest sets for itself, whatever the job was submitted with.
pub const GUEST_VARIABLES: &str = "HOME LOGNAME PATH PWD TMPDIR USER";
/// The guest sets it too, in an array.
pub const TASK_VARIABLE: &str = "SLURM_ARRAY_TASK_ID";
/// What loads a cluster's environment modules.
pub const MODULE_COMMANDS: &str = "module ml";
pub const BATCH_SCRIPT: &str = "job.sbatch";
/// Of a sealed array.
pub const MAX_TASKS: usize = 10_000;
/// Linux sets aside 2 MiB to check and decrypt one disk of a data set, and some more for each CPU.
const DISK_MIB: u64 = 3;
const MARK: &str = "#SEALED ";
/// What to do with a job that is at a sealed level, and was not sealed.
const REMEDY: &str = "run `teesched seal` on your own machine, then `sbatch BUNDLE/job.sbatch`";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    /// The digest of the bundle's manifest.
    #[serde(with = "hex")]
    pub manifest: [u8; 32],
    /// What the guest checks, and what it decrypts, before the script starts.
    pub root_mib: u32,
    pub input_mib: u32,
    /// Whether the inputs are kept on a disk, and not in the guest's memory.
    pub on_disk: bool,
    /// What that disk's tags take of the guest's memory.
    #[serde(default)]
    pub tags_mib: u32,
    /// How many disks its data sets have.
    #[serde(default)]
    pub disks: u32,
    /// How often the job is requeued if its broker cannot be reached.
    pub requeues: u32,
    /// Unix time. The first release wrote neither this nor `fixed`.
    pub expires: Option<u64>,
    pub fixed: Option<Fixed>,
}

/// What sbatch's options can no longer change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fixed {
    pub shape: Shape,
    /// The one signal that reaches the script, from `--signal=B:`.
    pub signal: Option<i32>,
    /// An array's tasks, as `--array` takes them.
    pub array: Option<String>,
    /// Each of the [`Shown`] options whose variable the script reads.
    pub shown: BTreeMap<String, Option<String>>,
}

/// Options whose values a script finds in variables, and that a submission is free to change.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shown<'a> {
    pub job_name: Option<&'a str>,
    pub account: Option<&'a str>,
    /// MiB for the node, and for each CPU.
    pub memory: [Option<u64>; 2],
}

impl<'a> Shown<'a> {
    pub fn of(lines: &'a Lines) -> Result<Self> {
        let [job_name, account] = ["job-name", "account"].map(|name| lines.value(name));
        Ok(Self { job_name, account, memory: lines.memory()? })
    }

    /// Each option's name, variable and value. `--mem=0` is as much as some node has.
    pub fn entries(&self) -> [(&'static str, &'static str, Option<String>); 4] {
        let [node, cpu] = self.memory.map(|mib| mib.filter(|mib| *mib > 0).map(|m| m.to_string()));
        [
            ("job-name", "SLURM_JOB_NAME", self.job_name.map(String::from)),
            ("account", "SLURM_JOB_ACCOUNT", self.account.map(String::from)),
            ("mem", "SLURM_MEM_PER_NODE", node),
            ("mem-per-cpu", "SLURM_MEM_PER_CPU", cpu),
        ]
    }
}

/// A bundle's batch script as it is submitted.
pub struct Submitted<'a> {
    pub has_arguments: bool,
    /// The names of the options for which [`feeds`] holds.
    pub feeding: Vec<&'a str>,
    pub shape: Shape,
    pub whole_node: bool,
    /// Of `--signal=B:`.
    pub signal: Option<i32>,
    pub array: Option<&'a str>,
    pub shown: Shown<'a>,
    /// Unix time.
    pub now: f64,
}

/// The remedy, if this is a command of the cluster's that a sealed guest cannot carry out.
pub fn instead_of_command(name: &str, arguments: &[String]) -> Option<&'static str> {
    if has(MODULE_COMMANDS, name) {
        // With no module loaded, these have nothing to do.
        let verb = arguments.iter().find(|word| !word.starts_with('-'))?;
        let remedy = "put the programs in --root and remove the line, or test with `command -v` first if the root has modules";
        return (!has("purge reset unload rm del list use unuse", verb)).then_some(remedy);
    }
    has(crate::slurm::COMMANDS, name).then_some(match name {
        "srun" => "run the program itself, or start its tasks with mpirun",
        _ => "remove it, and run it on the cluster before or after the job",
    })
}

/// Whether this option of sbatch would hand a native script something from the cluster.
pub fn feeds(name: &str, value: &str) -> bool {
    // TMPDIR says where the node keeps the scratch disk.
    let is_idle = |item: &&str| {
        has(GUEST_VARIABLES, item) || item.starts_with("TMPDIR=") || level_in(item).is_some()
    };
    match name {
        "export" => !exported(value).iter().all(is_idle),
        "input" => value != "/dev/null" && !value.eq_ignore_ascii_case("none"),
        "propagate" => !value.eq_ignore_ascii_case("none"),
        _ => has("export-file get-user-env", name),
    }
}

/// What to do in place of an option for which [`feeds`] holds.
pub fn instead_of(name: &str) -> &'static str {
    match name {
        "input" => {
            "start the script with `exec </input/NAME`, for a file that you give to `seal --input`"
        }
        "propagate" => "set limits with ulimit in the script",
        _ => "give variables to `seal --env NAME=VALUE`",
    }
}

impl Header {
    pub fn line(&self) -> serde_json::Result<String> {
        Ok(format!("{MARK}{}", serde_json::to_string(self)?))
    }

    /// What its inputs, or its disk's tags, and its data sets take of the guest's memory. Natively
    /// none is in memory, so the job's own request leaves them out.
    pub fn memory_mib(&self) -> u64 {
        u64::from(if self.on_disk { self.tags_mib } else { self.input_mib })
            + DISK_MIB * u64::from(self.disks)
    }

    /// For a job that has none of its own. The script's name is secret.
    pub fn job_name(&self) -> String {
        format!("sealed-{}", hex::encode(&self.manifest[..8]))
    }

    /// Refuses a submission of `script`, whose header this is, that would not run as it reads.
    pub fn check(&self, script: &[u8], job: &Submitted) -> Result<()> {
        if let Some(expires) = self.expires.filter(|expires| *expires as f64 <= job.now) {
            let hours = (job.now as u64 - expires) / 3600;
            let ago = if hours < 2 { String::new() } else { format!(" {hours} hours ago") };
            fail!("this bundle expired{ago}, so it would get no key; seal the job again");
        }
        if job.has_arguments {
            fail!(
                "arguments after job.sbatch cannot reach a sealed script; leave them out, and give them to `seal` after --"
            );
        }
        self.check_array(job.array)?;
        // An older bundle has all of its script's lines, and those say what was sealed.
        let own = if self.fixed.is_some() { None } else { Lines::of(script).ok() };
        let is_own = |name: &str| own.as_ref().is_some_and(|lines| lines.last(name).is_some());
        if let Some(name) = job.feeding.iter().find(|name| !is_own(name)) {
            fail!(
                "--{name:.32} cannot reach a sealed script; leave it out, unset any SBATCH_ variable that gives it, and {}",
                instead_of(name)
            );
        }
        let signal = self.fixed.as_ref().and_then(|fixed| fixed.signal);
        if let Some(other) = job.signal.filter(|own| Some(*own) != signal && !is_own("signal")) {
            fail!(
                "--signal=B:{other} cannot reach a sealed script; leave it out, or put it in an #SBATCH line and seal the job again"
            );
        }
        let shape = self.fixed.as_ref().map(|fixed| fixed.shape);
        if let Some(shape) = shape.or_else(|| own.as_ref()?.shape().ok()) {
            let counts = |shape: Shape| [shape.tasks, shape.cpus_per_task].map(|n| n.unwrap_or(1));
            let takes_more = job.whole_node && !shape.is_given() && !is_own("exclusive");
            if counts(job.shape) != counts(shape) || job.shape.cpus > shape.cpus || takes_more {
                let [tasks, each] = counts(shape);
                fail!(
                    "the job was sealed with --ntasks={tasks} --cpus-per-task={each}, and its guest can use no other CPUs; leave out -c, -n, --mincpus and --exclusive, or seal it again with other #SBATCH lines"
                );
            }
        }
        let job_name = job.shown.job_name.filter(|name| *name != self.job_name());
        for (name, variable, value) in (Shown { job_name, ..job.shown }).entries() {
            let sealed = self.fixed.as_ref().and_then(|fixed| fixed.shown.get(name));
            if sealed.is_some_and(|sealed| *sealed != value) {
                fail!(
                    "the script reads {variable}, which was fixed when it was sealed; leave --{name} as it was, or seal it again with another #SBATCH line"
                );
            }
        }
        Ok(())
    }

    /// Any of an array's tasks may be submitted by themselves.
    fn check_array(&self, submitted: Option<&str>) -> Result<()> {
        let sealed = self.fixed.as_ref().and_then(|fixed| fixed.array.as_deref());
        let indices = |text| array::ranges(text).into_iter().flatten().flatten();
        match (sealed, submitted) {
            (None, Some(_)) => fail!(
                "the job was not sealed as an array; remove --array, or put it in an #SBATCH line and seal the job again"
            ),
            (Some(sealed), None) => {
                fail!(
                    "the job was sealed as an array; give --array={sealed:.200}, or some of those"
                )
            }
            (Some(sealed), Some(submitted)) => {
                let own: BTreeSet<_> = indices(sealed).take(MAX_TASKS).collect();
                let mut asked = indices(submitted).take(array::MAX_TASKS as usize);
                if let Some(other) = asked.find(|index| !own.contains(index)) {
                    fail!(
                        "the job was sealed with --array={sealed:.200}, which has no task {other}; give some of those, or seal it again"
                    );
                }
            }
            (None, None) => {}
        }
        Ok(())
    }

    pub fn of_bundle(folder: &Path) -> Result<Self> {
        Self::of(Some(&files::read_bytes(&folder.join(BATCH_SCRIPT), MAX_SCRIPT_BYTES)?))
    }

    /// `script` is `None` for a step of srun or salloc.
    pub fn of(script: Option<&[u8]>) -> Result<Self> {
        let mut lines = script.unwrap_or_default().split(|byte| *byte == b'\n');
        let Some(json) = lines.find_map(|line| line.strip_prefix(MARK.as_bytes())) else {
            fail!("only a bundle's job.sbatch runs at a sealed level; {REMEDY}");
        };
        let header: Self = serde_json::from_slice(json).map_err(|_| {
            Error("the #SEALED line of job.sbatch is damaged; copy the bundle again".into())
        })?;
        if header.format != FORMAT {
            fail!(
                "bundle format {} is unknown here; ask your administrator to upgrade teesched",
                header.format
            );
        }
        Ok(header)
    }
}
