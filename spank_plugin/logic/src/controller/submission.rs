//! A submission as Slurm describes it, and its translation into the policy's terms.

use teesched_common::asked::{self, lines::Shape, script};
use teesched_common::profile::Profile;
use teesched_common::refusal::Code;
use teesched_common::sealed::{Header, Shown, Submitted};
use teesched_common::site::split_levels;
use teesched_common::slurm::array::Array;
use teesched_common::slurm::layout::Layout;
use teesched_common::{shape, step, units};
use teesched_predictor::policy::{Placement, Reason, Request};

use super::refusal::Refusal;
use crate::daemon::Settings;
use crate::options::Options;

/// A compact profile is a few KiB; a longer one was not sent by our plugin.
const MAX_PROFILE_BYTES: usize = 64 << 10;
/// How Slurm spells `--tee` in a job's environment. A submit host without the plugin would ignore it.
const OPTION_VARIABLE: &str = "SLURM_SPANK__SLURM_SPANK_OPTION_tee_tee";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Memory {
    PerNode(u64),
    PerCpu(u64),
}

impl Memory {
    pub fn mib(self) -> u64 {
        let (Self::PerNode(mib) | Self::PerCpu(mib)) = self;
        // Slurm keeps its per-CPU flag in the top bit.
        mib.min(u64::MAX >> 2)
    }
}

#[derive(Debug, Clone, Default)]
#[allow(clippy::struct_excessive_bools)]
pub struct Submission<'a> {
    pub uid: u32,
    pub gid: u32,
    pub name: Option<&'a str>,
    pub account: Option<&'a str>,
    pub partition: Option<&'a str>,
    pub features: Option<&'a str>,
    pub prefer: Option<&'a str>,
    /// Need not be UTF-8.
    pub script: Option<&'a [u8]>,
    /// The script's own arguments.
    pub arguments: Vec<&'a str>,
    /// The cluster's.
    pub default_partition: Option<&'a str>,
    pub qos: Option<&'a str>,
    pub reservation: Option<&'a str>,
    /// `--nodelist` and `--exclude`.
    pub nodes: Option<&'a str>,
    pub excluded: Option<&'a str>,
    /// The host that the job is submitted from.
    pub origin: Option<&'a str>,
    pub array: Option<&'a str>,
    /// Unix times.
    pub begin: Option<f64>,
    pub deadline: Option<f64>,
    /// Of `--signal`.
    pub signal: Option<i32>,
    /// Whether that has `B:`.
    pub signals_script: bool,
    pub burst_buffer: bool,
    /// From scrontab.
    pub cron: bool,
    pub exclusive: bool,
    /// By `--hold` or a dependency.
    pub held: bool,
    /// `--mem-update`.
    pub shrinks: bool,
    /// `--external`.
    pub external: bool,
    pub container: bool,
    pub heterogeneous: bool,
    pub salloc: bool,
    pub tres_per_node: Option<&'a str>,
    /// Per job, socket and task.
    pub other_tres: Vec<&'a str>,
    /// The entries of the job's environment for which [`sets_level`] holds.
    pub level_variables: Vec<&'a str>,
    /// The whole environment, of a job that is submitted from a guest.
    pub guests_environment: Option<Vec<&'a [u8]>>,
    pub options: Options<'a>,
    pub memory: Option<Memory>,
    /// `--time`, in which `u32::MAX` is unlimited, and `--time-min`.
    pub time_limit_min: Option<u32>,
    pub least_time_min: Option<u32>,
    pub min_cpus: u32,
    /// But for the number of named nodes.
    pub layout: Layout,
}

/// Whether a `NAME=VALUE` entry of a job's own environment tags it.
pub fn sets_level(entry: &[u8]) -> bool {
    let is_named =
        |name: &&str| entry.strip_prefix(name.as_bytes()).and_then(<[u8]>::first) == Some(&b'=');
    asked::VARIABLES.iter().chain(&[OPTION_VARIABLE]).any(is_named)
}

impl<'a> Submission<'a> {
    /// The levels from options and the environment.
    pub fn levels(&self) -> Vec<String> {
        let variables =
            self.level_variables.iter().filter_map(|entry| Some(entry.split_once('=')?.1));
        let inherited = variables.filter(|value| !value.trim().is_empty()).flat_map(split_levels);
        self.options.levels.iter().copied().chain(inherited).map(String::from).collect()
    }

    /// The value of each `--tee` after the command. Only a batch script's words come from Slurm: newer
    /// sallocs send theirs too, but those may be an srun's.
    pub fn misplaced(&self) -> Vec<String> {
        let are_checked = self.script.is_some() && !self.options.keeps_arguments;
        let mut values = asked::values_among(if are_checked { &self.arguments[..] } else { &[] });
        values.extend(self.options.misplaced.map(String::from));
        values
    }

    pub fn partitions(&self) -> Vec<&'a str> {
        self.partition.map(|list| list.split(',').collect()).unwrap_or_default()
    }

    /// Of the job on one node. 0 if it gives no number.
    pub fn tasks(&self) -> u32 {
        if self.layout.tasks > 0 { self.layout.tasks } else { self.layout.tasks_per_node }
    }

    /// Of the job on one node.
    pub fn cpus(&self) -> u32 {
        let of_tasks = self.tasks().max(1).saturating_mul(self.layout.task_cpus());
        of_tasks.max(self.min_cpus).max(self.layout.node_cpus)
    }

    /// An salloc, unless its shell is a step, whose guest then holds all the others.
    pub fn has_steps(&self, settings: &Settings) -> bool {
        self.salloc && !(settings.interactive_step && self.options.shell)
    }

    /// Whether salloc starts a command of its own, on the submit host. `None` for a batch job.
    pub fn outside(&self, settings: &Settings) -> Option<bool> {
        self.script.is_none().then(|| self.has_steps(settings) && !self.options.steps_only)
    }

    /// Slurm checks a job after the plugins have, and rejects an array that is too large.
    pub fn joins_the_queue(&self, settings: &Settings, now: f64) -> bool {
        let array = self.array.and_then(Array::parse);
        let fits = array.is_none_or(|array| array.tasks <= settings.max_array_size);
        fits && !self.options.test_only && !self.held && self.begin <= Some(now)
    }

    /// Refuses what no platform can run.
    pub fn check_shape(&self, settings: &Settings) -> Result<(), Refusal> {
        let tres = self.tres_per_node.iter().chain(&self.other_tres).copied();
        // `sbatch --test-only` sends each component as a job of its own.
        let heterogeneous = self.heterogeneous || self.script.is_some_and(script::has_components);
        let (code, text) = if let Some(fault) = shape::fault(heterogeneous, tres) {
            fault
        } else if self.container || self.options.pyxis {
            (Code::Container, step::NO_CONTAINER.into())
        } else if self.burst_buffer
            || (settings.burst_buffers && self.script.is_some_and(script::has_burst_buffer))
        {
            (Code::BurstBuffer, "a burst buffer is staged outside the TEE; remove --bb, --bbf and the #BB or #DW lines, and copy the files in the script".into())
        } else if self.external {
            (Code::Option, "an --external job has no script or task that a TEE could hold; leave out --external".into())
        } else if self.shrinks {
            (Code::Option, "--mem-update would take memory from a running TEE; leave it out".into())
        } else if let Some(option) = self.options.other.filter(|_| self.cron) {
            let option = option.replace('_', "-");
            (
                Code::Option,
                format!(
                    "scrontab cannot pass --{option:.64} on; have the entry run sbatch instead"
                ),
            )
        } else if self.options.record.is_some() && self.salloc {
            (Code::Record, "--tee-record needs the whole job in one guest, and salloc's steps each have their own; use sbatch or srun".into())
        } else if let Some(option) = self.options.foreign.filter(|_| self.options.from_guest) {
            (
                Code::Guest,
                format!(
                    "the plugin option {option:.64} could run code outside the TEE; leave it out, or submit from outside the guest"
                ),
            )
        } else {
            return Ok(());
        };
        Err(Refusal::new(code, &text))
    }

    /// Refuses an salloc whose command would run on the submit host.
    pub fn check_command(&self, settings: &Settings) -> Result<(), Refusal> {
        let Some(program) = self.options.native.filter(|_| self.has_steps(settings)) else {
            return Ok(());
        };
        let reason = format!(
            "salloc would run `{program:.200}` on this host, outside the TEE; put srun before it, or use srun or sbatch in place of salloc"
        );
        Err(Refusal::new(Code::Option, &reason))
    }

    /// For a job at a sealed level.
    pub fn sealed_header(&self, now: f64) -> Result<Header, Refusal> {
        if self.options.ports.is_some() {
            return Err(Refusal::new(
                Code::Port,
                "a sealed guest has no network; remove --tee-port",
            ));
        }
        if self.options.from_guest {
            let why = "a sealed job's node would call any address that it names; submit it outside";
            return Err(Refusal::new(Code::Guest, why));
        }
        // The policy would refuse it too, but the header would first blame its CPUs.
        if self.layout.nodes(None).0 > 1 {
            let why = format!("a platform {}; use --nodes=1", Reason::OneNode { sealed: true });
            return Err(Refusal::new(Code::MultiNode, &why));
        }
        let [tasks, cpus_per_task] = [self.tasks(), self.layout.cpus_per_task]
            .map(|count| Some(count).filter(|count| *count > 0));
        let memory = match self.memory {
            Some(Memory::PerNode(mib)) => [Some(mib), None],
            per_cpu => [None, per_cpu.map(Memory::mib)],
        };
        let submitted = Submitted {
            has_arguments: !self.arguments.is_empty(),
            feeding: self.options.feeding.iter().flat_map(|names| names.split(',')).collect(),
            shape: Shape { tasks, cpus_per_task, cpus: self.cpus() },
            whole_node: self.exclusive,
            signal: self.signal.filter(|_| self.signals_script),
            array: self.array,
            shown: Shown { job_name: self.name, account: self.account, memory },
            now,
        };
        let checked = |header: Header| {
            header.check(self.script.unwrap_or_default(), &submitted).map(|()| header)
        };
        let header = Header::of(self.script)
            .and_then(checked)
            .map_err(|e| Refusal::new(Code::Option, &e.0))?;
        if header.expires.is_some_and(|expires| self.begin >= Some(expires as f64)) {
            let why = "this bundle expires before its --begin; start it sooner, or seal it with a longer --expires";
            return Err(Refusal::new(Code::Option, why));
        }
        Ok(header)
    }

    pub fn profile(&self) -> Result<Option<Profile>, Refusal> {
        let refuse = |fault: &str| {
            let fault: String = fault.chars().take(600).collect();
            Refusal::new(Code::Profile, &format!("--tee-profile: {fault}"))
        };
        match (self.options.profile_error, self.options.profile) {
            (Some(fault), _) => Err(refuse(fault)),
            (None, Some(json)) if json.len() > MAX_PROFILE_BYTES => Err(refuse(&format!(
                "it is over {} KiB in compact form; make it again with `teesched profile`",
                MAX_PROFILE_BYTES >> 10
            ))),
            (None, json) => json.map(Profile::from_json).transpose().map_err(|e| refuse(&e.0)),
        }
    }

    /// The placement, but for the user's standing and the names of nodes.
    pub fn placement(&self, now: f64) -> Placement<'a> {
        Placement {
            uid: self.uid,
            origin: self.origin,
            qos: self.qos,
            reservations: self.reservation.map(|all| all.split(',').collect()).unwrap_or_default(),
            begin_s: self.begin.map_or(0.0, |begin| (begin - now).max(0.0)),
            deadline_s: self.deadline.map(|deadline| deadline - now),
            array: self.array.and_then(Array::parse),
            ..Placement::default()
        }
    }

    /// The request, as far as the submission alone gives it.
    pub fn request<'r>(&'r self, profile: Option<&'r Profile>) -> Result<Request<'r>, Refusal> {
        let seconds = |minutes: u32| {
            if minutes == u32::MAX { f64::INFINITY } else { f64::from(minutes) * 60.0 }
        };
        Ok(Request {
            mem_mib: self.memory.map(|memory| match memory {
                Memory::PerNode(mib) => mib,
                Memory::PerCpu(mib) => mib.saturating_mul(self.cpus().into()),
            }),
            mem_per_cpu_mib: self
                .memory
                .filter(|m| matches!(m, Memory::PerCpu(_)))
                .map(Memory::mib),
            cpus: Some(self.cpus()),
            exclusive: self.exclusive,
            signal: self.signal,
            tasks: self.script.is_none().then_some(self.tasks()),
            ports: self
                .options
                .ports
                .map_or(Ok(Vec::new()), step::ports)
                .map_err(|e| Refusal::new(Code::Option, &e.0))?,
            records: self.options.record.is_some(),
            from_guest: self.options.from_guest,
            time_s: self.time_limit_min.map(seconds),
            least_time_s: self.least_time_min.map(seconds),
            keep_time: self.options.keep_time,
            profile,
            max_slowdown: self
                .options
                .max_slowdown
                .map(units::slowdown)
                .transpose()
                .map_err(|e| Refusal::new(Code::Option, &e.0))?,
            platform: self.options.platform,
            partitions: self.partitions(),
            constraint: self.features,
            prefer: self.prefer,
            ..Request::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Slurm has `--external` from 25.05.
    #[test]
    fn a_job_with_nothing_to_run_is_refused() {
        let settings = Settings::default();
        assert!(Submission::default().check_shape(&settings).is_ok());
        let external = Submission { external: true, ..Submission::default() };
        assert!(external.check_shape(&settings).unwrap_err().message.contains("--external"));
    }
}
