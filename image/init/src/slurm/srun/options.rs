//! The options of `srun` that mean something inside one guest, and those that cannot.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};
use teesched_common::asked::{self, Asked, command};
use teesched_common::step::StepOptions;
use teesched_common::units;
use teesched_protocol::PROTECTION_FILE;

use super::variable;

/// Options that the job's own allocation settled, and those that only place tasks on its CPUs.
const IGNORED_VALUES: &str = "A:account B:extra-node-info comment C:constraint cores-per-socket \
    cpu-bind cpu_bind m:distribution hint mem-bind mem_bind mincpus ntasks-per-core \
    ntasks-per-socket p:partition q:qos reservation slurmd-debug sockets-per-node threads-per-core \
    time-min tmp tee-profile tee-max-slowdown";
/// The same, and what a step in a guest gets anyway. These take a value only after `=`.
const IGNORED_FLAGS: &str = "X:disable-status exact exclusive external-launcher nice k:no-kill \
    pty quit-on-interrupt s:oversubscribe tee-keep-time u:unbuffered v:verbose whole";

/// Run tasks in this job's guest.
#[derive(Debug, Parser)]
#[command(name = "srun", infer_long_args = true, args_override_self = true)]
#[allow(clippy::struct_excessive_bools)]
pub struct Options {
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub ntasks: Option<u32>,
    #[arg(long, alias = "tasks-per-node", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub ntasks_per_node: Option<u32>,
    #[arg(short = 'c', long, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub cpus_per_task: Option<u32>,
    #[arg(short = 'N', long)]
    pub nodes: Option<String>,
    #[arg(short = 'w', long)]
    nodelist: Option<String>,
    #[arg(short = 'O', long)]
    pub overcommit: bool,
    #[arg(long)]
    pub overlap: bool,
    #[arg(short = 'l', long)]
    pub label: bool,
    #[arg(short = 'Q', long)]
    pub quiet: bool,
    #[arg(short = 'i', long)]
    pub input: Option<OsString>,
    #[arg(short = 'o', long)]
    pub output: Option<OsString>,
    #[arg(short = 'e', long)]
    pub error: Option<OsString>,
    #[arg(long, value_parser = ["append", "truncate"])]
    pub open_mode: Option<String>,
    #[arg(short = 'D', long)]
    pub chdir: Option<PathBuf>,
    #[arg(long)]
    pub export: Option<OsString>,
    #[arg(short = 'K', long, num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    pub kill_on_bad_exit: Option<u8>,
    // clap takes an optional value only after `=`, so it reads `-K0` and `-K1` as two flags.
    #[arg(short = '0', hide = true, requires = "kill_on_bad_exit")]
    never_kill: bool,
    #[arg(short = '1', hide = true, requires = "kill_on_bad_exit")]
    kill: bool,
    #[arg(short = 'J', long)]
    pub job_name: Option<OsString>,
    #[arg(long)]
    pub multi_prog: bool,
    #[arg(short = 't', long, value_parser = units::minutes, allow_negative_numbers = true)]
    pub time: Option<u64>,
    #[arg(short = 'W', long)]
    pub wait: Option<u32>,
    #[arg(short = 'I', long, num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    pub immediate: Option<u32>,
    #[arg(short = 'E', long)]
    pub preserve_env: bool,
    /// Only the job's own, or 0
    #[arg(long, value_parser = whole_mib)]
    mem: Option<u64>,
    /// Only the job's own, or 0
    #[arg(long, value_parser = whole_mib)]
    mem_per_cpu: Option<u64>,
    #[arg(short = 'x', long)]
    exclude: Option<String>,
    #[arg(long, num_args = 0..=1, require_equals = true, value_parser = ["ALL"], ignore_case = true)]
    propagate: Option<String>,
    #[arg(long, value_parser = ["none"], ignore_case = true)]
    profile: Option<String>,
    #[arg(long, hide = true)]
    signal: Option<String>,
    #[arg(short = 'r', long)]
    relative: Option<u32>,
    #[arg(short = 'G', long, aliases = ["gpus-per-node", "gpus-per-task"])]
    gpus: Option<String>,
    #[arg(long)]
    mpi: Option<String>,
    #[arg(long)]
    gres: Option<String>,
    #[arg(long)]
    jobid: Option<String>,
    #[arg(long)]
    tee: Vec<String>,
    #[arg(long)]
    tee_platform: Option<String>,
    #[arg(long)]
    tee_record: Option<String>,
    #[arg(long)]
    tee_port: Vec<String>,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// The real `srun` takes no fraction, space or `GiB`.
fn whole_mib(text: &str) -> Result<u64> {
    ensure!(!text.contains(['.', ' ', 'i', 'I']), "give a size such as 500M or 4G");
    Ok(units::mib(text)?)
}

impl Options {
    pub fn read() -> Result<Self> {
        let flag = |arg: Arg| arg.num_args(0..=1).require_equals(true);
        let parser = Self::command()
            .args(IGNORED_VALUES.split_whitespace().map(ignored))
            .args(IGNORED_FLAGS.split_whitespace().map(ignored).map(flag));
        let matches = match parser.try_get_matches() {
            Ok(matches) => matches,
            Err(error) if !error.use_stderr() => error.exit(),
            Err(error) => {
                let text = error.to_string();
                let fault = text.split("\n\n").next().unwrap_or_default();
                let fault = fault.trim_start_matches("error: ").replace("\n ", "");
                bail!("{fault}; in a TEE guest, srun takes the options that `srun --help` lists")
            }
        };
        let mut options = Self::from_arg_matches(&matches)?;
        if options.never_kill {
            options.kill_on_bad_exit = Some(0);
        }
        options.wait = options.wait.or_else(|| variable("SLURM_WAIT"));
        if let Some(text) = variable::<String>("SLURM_TIMELIMIT").filter(|_| options.time.is_none())
        {
            let fault = |fault| anyhow!("SLURM_TIMELIMIT: {fault}");
            options.time = Some(units::minutes(&text).map_err(fault)?);
        }
        options.check()?;
        Ok(options)
    }

    /// The steps of a guest share its memory, so none can have less than all of it, or more.
    pub fn check_memory(&self, step_cpus: u64) -> Result<()> {
        let job_cpus = variable("SLURM_CPUS_ON_NODE").unwrap_or(1);
        let per_cpu: Option<u64> = variable("SLURM_MEM_PER_CPU");
        let whole =
            variable("SLURM_MEM_PER_NODE").or(per_cpu.map(|mib| mib.saturating_mul(job_cpus)));
        let is_whole = |mib: u64| mib == 0 || Some(mib) == whole;
        let is_share =
            |mib: u64| [step_cpus, job_cpus].iter().any(|n| is_whole(mib.saturating_mul(*n)));
        let other = (self.mem.filter(|mib| !is_whole(*mib)).map(|mib| ("mem", mib)))
            .or(self.mem_per_cpu.filter(|mib| !is_share(*mib)).map(|mib| ("mem-per-cpu", mib)));
        if let Some((name, mib)) = other {
            let size = whole.map_or_else(String::new, |mib| format!(" ({mib}M)"));
            bail!(
                "--{name}={mib}M cannot be met, since each step in a TEE guest has the job's whole \
                 memory{size}; leave it out"
            );
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let differs = |given: &str, name| std::env::var(name).ok().as_deref() != Some(given);
        if self.nodes.as_ref().is_some_and(|range| range.split('-').next() != Some("1"))
            || self.nodelist.as_ref().is_some_and(|list| differs(list, "SLURM_JOB_NODELIST"))
            || self.relative.is_some_and(|node| node > 0)
            || self
                .command
                .windows(2)
                .any(|w| w[0] == ":" && w[1].as_encoded_bytes().starts_with(b"-"))
        {
            bail!("a TEE guest is one node, and its tasks cannot leave it; ask for no other node");
        }
        let may_be_this =
            |node: &str| node.contains(['[', '/']) || !differs(node, "SLURMD_NODENAME");
        if let Some(list) = self.exclude.as_ref().filter(|list| list.split(',').any(may_be_this)) {
            bail!("--exclude={list} may name the one node of this TEE guest; leave it out");
        }
        ensure!(self.signal.is_none(), "a step in a TEE guest has no --signal; give it to sbatch");
        if let Some(mpi) = self.mpi.as_ref().filter(|mpi| *mpi != "none") {
            bail!("--mpi={mpi} needs Slurm's daemon, which a TEE guest lacks; use mpirun");
        }
        let is_some = |item: &str| !matches!(item.rsplit(':').next(), Some("0" | "none"));
        for (name, list) in [("gres", &self.gres), ("gpus", &self.gpus)] {
            if let Some(list) = list.as_ref().filter(|list| list.split(',').any(is_some)) {
                bail!(
                    "--{name}={list} cannot be met, since a TEE guest has no devices; leave it out"
                );
            }
        }
        if let Some(job) = self.jobid.as_ref().filter(|job| differs(job, "SLURM_JOB_ID")) {
            bail!("job {job} is outside this TEE guest; run that step from outside");
        }
        let (platform, meets, ports): (_, Vec<_>, Vec<_>) =
            serde_json::from_slice(&std::fs::read(PROTECTION_FILE)?)?;
        let levels = self.levels(&meets)?;
        let step = StepOptions {
            levels: (!levels.is_empty()).then(|| levels.join(",")),
            platform: self.tee_platform.clone(),
            record: self.tee_record.clone(),
            ports: (!self.tee_port.is_empty()).then(|| self.tee_port.join(",")),
        };
        step.objection(&platform, &meets, &ports).map_or(Ok(()), |objection| bail!(objection))
    }

    /// Every level that the step is asked for, in a job that `meets` these.
    fn levels(&self, meets: &[String]) -> Result<Vec<String>> {
        let text = |word: &OsString| word.to_string_lossy().into_owned();
        let read = if self.multi_prog { command::in_multi_prog } else { command::in_words };
        let words: Vec<String> = self.command.iter().map(text).collect();
        let programs = read(&words, self.chdir.as_deref().unwrap_or(".".as_ref()));
        let asked = Asked::of(&programs, &self.tee, self.export.as_ref().map(text).as_deref());
        if !asked.misplaced.is_empty() {
            if let Some(objection) = asked::objection(&asked::site(), &asked.misplaced, meets) {
                bail!(objection);
            }
        }
        Ok([&self.tee[..], &asked.levels].concat())
    }
}

/// From `long` or `S:long`.
fn ignored(names: &'static str) -> Arg {
    let (short, long) = names.split_once(':').unwrap_or(("", names));
    Arg::new(long).long(long).short(short.chars().next()).action(ArgAction::Set).help("Ignored")
}
