//! What one run of a job was given, from its own row.

use anyhow::{Context, Result, ensure};
use teesched_common::refusal::Code;
use teesched_common::shape;
use teesched_common::slurm::{gres, hostlist};
use teesched_sacct::{Column as C, Row, number, value};

use crate::cells::{first, has_state, moment, recorded};
use crate::flaws::Flaws;
use crate::id::Id;

/// The states of a run that Slurm ended with a signal.
const KILLED: [&str; 7] =
    ["TIMEOUT", "CANCELLED", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED", "REQUEUED", "DEADLINE"];

/// What a run was given.
#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    pub elapsed_s: f32,
    pub nodes: u32,
    /// Both over all of them.
    pub cpus: u32,
    pub mem_mib: Option<f32>,
    /// Why no platform could run it.
    pub fault: Option<Code>,
    pub was_killed: bool,
    /// `None` if the row cannot show it.
    pub has_gpu: Option<bool>,
    pub knows_nodes: bool,
}

impl Allocation {
    /// `None` for a job that never started.
    pub fn of(row: &Row, id: Id, flaws: &mut Flaws) -> Result<Option<Self>> {
        let cpus = cpus(row)?;
        if cpus == Some(0.0) && had_nodes(row) == Some(false) {
            return Ok(None);
        }
        let elapsed_s = elapsed_s(row, cpus)?;
        if elapsed_s.is_none_or(|s| s == 0.0) && never_started(row, cpus) {
            return Ok(None);
        }
        let lacks = |what| format!("line {} does not give the job's {what}", row.number);
        let elapsed_s = elapsed_s.with_context(|| lacks("time (Elapsed)"))?;
        let cpus = cpus.with_context(|| lacks("CPUs (AllocCPUS)"))?;
        ensure!(cpus > 0.0, "line {} gives a job 0 CPUs for {elapsed_s} s", row.number);
        let mut optional = |read: Result<Option<f64>>| flaws.cell(read).flatten();
        let listed = row.filled(C::NodeList);
        let nodes = optional(row.read(C::NNodes, value::count))
            .or_else(|| optional(tres(row, "node=", value::count)))
            .or(listed.map(count_nodes))
            .filter(|nodes| *nodes > 0.0);
        let mem_mib = optional(tres(row, "mem=", slurms_mib)).or_else(|| {
            optional(row.read(C::ReqMem, |text| asked_mib(text, cpus, nodes.unwrap_or(1.0))))
        });
        let signal = row.get(C::ExitCode).and_then(|code| code.split_once(':')?.1.parse().ok());
        let gres = [C::AllocTres, C::ReqTres, C::AllocGres];
        let listed = gres.iter().filter_map(|column| row.get(*column));
        let fault = shape::fault(id.is_component, listed.clone());
        let has_gpu = gres::gpu(listed.flat_map(|list| list.split(','))).is_some();
        let shows_gpus = |&column: &C| {
            let is_given = |list: &str| !list.is_empty() || column == C::AllocGres;
            row.get(column).is_some_and(is_given) && !row.is_cut(column)
        };
        Ok(Some(Self {
            elapsed_s: elapsed_s as f32,
            nodes: (nodes.unwrap_or(1.0) as u32).max(1),
            cpus: cpus as u32,
            mem_mib: recorded(mem_mib),
            was_killed: has_state(row, &KILLED) || signal.is_some_and(|signal: u8| signal > 0),
            fault: fault.map(|(code, _)| code),
            has_gpu: (has_gpu || gres.iter().any(shows_gpus)).then_some(has_gpu),
            knows_nodes: nodes.is_some(),
        }))
    }

    /// An even share of the run.
    pub fn on_each_node(&self) -> Self {
        let mem_mib = self.mem_mib.map(|mib| mib / self.nodes as f32);
        Self { cpus: self.cpus.div_ceil(self.nodes), mem_mib, ..*self }
    }

    pub fn cpu_hours(&self) -> f64 {
        f64::from(self.elapsed_s) * f64::from(self.cpus) / 3600.0
    }
}

/// A list that sacct has cut short inside its brackets has at least two.
fn count_nodes(list: &str) -> f64 {
    hostlist::expand(list).map_or(2.0, |names| names.len() as f64)
}

/// One amount in a list such as `cpu=2,mem=4G`.
fn tres(row: &Row, name: &str, parse: fn(&str) -> Result<f64>) -> Result<Option<f64>> {
    let amount = |list: &str| {
        let mut whole = list.split(',').filter(|item| !item.ends_with('+'));
        whole.find_map(|item| item.strip_prefix(name)).map(parse).transpose()
    };
    let read = |column: &C| row.read(*column, amount).map(Option::flatten).transpose();
    [C::AllocTres, C::ReqTres].iter().find_map(read).transpose()
}

/// Of a job or of a step.
pub fn cpus(row: &Row) -> Result<Option<f64>> {
    match first(row, &[C::AllocCpus, C::NCpus], value::count)? {
        None => Ok(tres(row, "cpu=", value::count)?.or(row.read(C::ReqCpus, value::count)?)),
        given => Ok(given),
    }
}

fn elapsed_s(row: &Row, cpus: Option<f64>) -> Result<Option<f64>> {
    let either = |clock, raw| match row.read(clock, value::elapsed)? {
        None => row.read(raw, number::count),
        given => Ok(given),
    };
    if let Some(elapsed_s) = either(C::Elapsed, C::ElapsedRaw)? {
        return Ok(Some(elapsed_s));
    }
    let reserved_s = either(C::CpuTime, C::CpuTimeRaw)?;
    if let Some((reserved_s, cpus)) = reserved_s.zip(cpus) {
        return Ok(Some(reserved_s / cpus.max(1.0)));
    }
    let Some((start, end)) = moment(row, C::Start, 0)?.zip(moment(row, C::End, 0)?) else {
        return Ok(None);
    };
    ensure!(start <= end, "{}: {end} is before the start", C::End.on_line(row.number));
    Ok(Some(end.duration_since(start).as_secs_f64()))
}

/// `None` if the row does not show it.
fn had_nodes(row: &Row) -> Option<bool> {
    let listed = row.filled(C::NodeList).map(|nodes| !nodes.starts_with("None"));
    listed.or(row.get(C::AllocTres).map(|list| !list.is_empty()))
}

/// Of a job that took no time. One that ran for under a second would still have to start a TEE.
fn never_started(row: &Row, cpus: Option<f64>) -> bool {
    if let Some(had_nodes) = had_nodes(row) {
        return !had_nodes;
    }
    cpus == Some(0.0)
        || row.get(C::Start).is_some_and(|start| ["None", "Unknown"].contains(&start))
        || has_state(row, &["PENDING", "CANCELLED", "DEADLINE", "REVOKED", "BOOT_FAIL"])
}

/// Slurm counts an allocation's memory in MiB.
fn slurms_mib(text: &str) -> Result<f64> {
    if number::is_whole(text) { number::count(text) } else { value::mib(text) }
}

/// Before 21.08, `c` and `n` mark an amount for each CPU and each node.
fn asked_mib(text: &str, cpus: f64, nodes: f64) -> Result<f64> {
    let each = match text.chars().last() {
        Some('c') => cpus,
        Some('n') => nodes,
        _ => 1.0,
    };
    Ok(slurms_mib(text.trim_end_matches(['c', 'n', '?']))? * each)
}
