//! One run of a job, from its own row and those of its steps.
//!
//! A cluster that gathers no usage prints zeros, so a zero is taken as not recorded.

use anyhow::{Context, Result, bail};
use teesched_common::refusal::Code;
use teesched_common::shape;
use teesched_common::slurm::{array::Array, gres};
use teesched_sacct::Column as C;
use teesched_sacct::{Column, Row, number, value};

/// A job's, a component's or a step's number, such as `7_2.batch`, `8+1` or `9_[1-99%5]`.
#[derive(Clone, Copy)]
pub struct Id<'a> {
    /// What the components of a heterogeneous job share.
    pub job: &'a str,
    /// What a step shares with its job's own row.
    pub allocation: &'a str,
    pub step: Option<&'a str>,
    /// The tasks of an array that never started have one row between them.
    pub tasks: u32,
    is_component: bool,
}

impl<'a> Id<'a> {
    pub fn of(row: &'a Row) -> Result<Self> {
        let read = |column: Column| {
            Some(Self::parse(row.get(column)?).with_context(|| column.on_line(row.number)))
        };
        match (read(C::JobId), read(C::JobIdRaw)) {
            // The raw number is shorter, so a narrow column cuts it less often.
            (Some(Ok(id)), Some(Ok(raw))) => {
                let job = if id.is_component { id.job } else { raw.job };
                Ok(Self { job, tasks: id.tasks, is_component: id.is_component, ..raw })
            }
            (_, Some(Ok(raw))) => Ok(raw),
            (id, raw) => id.or(raw).context("it has no column JobID")?,
        }
    }

    fn parse(text: &'a str) -> Result<Self> {
        // A spreadsheet may have given a step a decimal comma.
        let (allocation, step) = match text.split_once(['.', ',']).filter(|_| !text.contains('[')) {
            Some((allocation, step)) => (allocation, Some(step)),
            None => (text, None),
        };
        let (numbers, tasks) = allocation.split_once("_[").unwrap_or((allocation, ""));
        let is_number = |part: &str| part.parse::<u32>().is_ok();
        // `1.2E+07` is a number that a spreadsheet rounded, and `1,234,567` one that it grouped.
        let is_step = |step: &str| !step.contains(['.', ',']) && !step.contains("E+");
        if numbers.ends_with('+') {
            bail!("{text:?} is cut short, and could be a job or a step");
        } else if !numbers.split(['_', '+']).all(is_number) || !step.is_none_or(is_step) {
            bail!("cannot read {text:?} as a job's number");
        }
        let leader = numbers.split_once('+').map(|(leader, _)| leader);
        Ok(Self {
            job: leader.unwrap_or(allocation),
            allocation,
            step,
            tasks: Array::parse(tasks.trim_end_matches(']')).map_or(1, |array| array.tasks),
            is_component: leader.is_some(),
        })
    }
}

/// What was recorded of a run's use of its allocation.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu_s: Option<f32>,
    pub system_s: Option<f32>,
    pub resident_mib: Option<f32>,
    pub read_mib: Option<f32>,
    pub written_mib: Option<f32>,
}

/// The first of `columns` that has a figure.
fn first(row: &Row, columns: &[Column], parse: fn(&str) -> Result<f64>) -> Result<Option<f64>> {
    columns.iter().find_map(|column| row.read(*column, parse).transpose()).transpose()
}

fn recorded(figure: Option<f64>) -> Option<f32> {
    figure.filter(|figure| *figure > 0.0).map(|figure| figure as f32)
}

impl Usage {
    pub fn of(row: &Row) -> Result<Self> {
        // Sizes are of one task.
        let tasks = row.read(C::NTasks, value::count)?.unwrap_or(1.0).max(1.0);
        let size = |columns| first(row, columns, value::mib).map(|mib| mib.map(|mib| mib * tasks));
        let read = size(&[C::AveDiskRead, C::MaxDiskRead])?;
        let written = size(&[C::AveDiskWrite, C::MaxDiskWrite])?;
        // One figure shows that the other's zero is real.
        let is_gathered = recorded(read).or(recorded(written)).is_some();
        let system_s = row.read(C::SystemCpu, value::seconds)?;
        let parts =
            row.read(C::UserCpu, value::seconds)?.map(|user| user + system_s.unwrap_or(0.0));
        Ok(Self {
            cpu_s: recorded(row.read(C::TotalCpu, value::seconds)?.or(parts)),
            system_s: recorded(system_s),
            resident_mib: recorded(size(&[C::MaxRss, C::AveRss])?),
            read_mib: read.filter(|_| is_gathered).map(|mib| mib as f32),
            written_mib: written.filter(|_| is_gathered).map(|mib| mib as f32),
        })
    }

    /// With a further step, which is taken to run after the others.
    pub fn and(self, step: Self) -> Self {
        self.joined(step, |a, b| a + b)
    }

    /// A job's own row repeats what its steps' rows add up to.
    pub fn or(self, steps: Self) -> Self {
        self.joined(steps, f32::max)
    }

    fn joined(self, other: Self, totals: fn(f32, f32) -> f32) -> Self {
        let join = |a: Option<f32>, b, how: fn(f32, f32) -> f32| a.into_iter().chain(b).reduce(how);
        Self {
            cpu_s: join(self.cpu_s, other.cpu_s, totals),
            system_s: join(self.system_s, other.system_s, totals),
            resident_mib: join(self.resident_mib, other.resident_mib, f32::max),
            read_mib: join(self.read_mib, other.read_mib, totals),
            written_mib: join(self.written_mib, other.written_mib, totals),
        }
    }
}

/// What a run was given.
#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    pub elapsed_s: f32,
    pub cpus: u32,
    pub mem_mib: Option<f32>,
    /// Why no platform could run it.
    pub fault: Option<Code>,
    pub has_gpu: bool,
    pub knows_nodes: bool,
    pub knows_gpus: bool,
}

impl Allocation {
    /// `None` for a job that never started.
    pub fn of(row: &Row, id: Id) -> Result<Option<Self>> {
        let lists = [C::AllocTres, C::ReqTres];
        let tres = |name: &str, parse: fn(&str) -> Result<f64>| {
            let amount = |list: &str| {
                let mut whole = list.split(',').filter(|item| !item.ends_with('+'));
                whole.find_map(|item| item.strip_prefix(name)).map(parse).transpose()
            };
            lists.iter().find_map(|c| row.read(*c, amount).map(Option::flatten).transpose())
        };
        let cpus = match first(row, &[C::AllocCpus, C::NCpus], value::count)? {
            None => tres("cpu=", value::count).transpose()?.or(row.read(C::ReqCpus, value::count)?),
            given => given,
        };
        let elapsed_s = elapsed_s(row, cpus)?;
        if elapsed_s.is_none_or(|s| s == 0.0) && never_started(row, cpus) {
            return Ok(None);
        }
        let lacks = |what| format!("line {} does not give the job's {what}", row.number);
        let elapsed_s = elapsed_s.with_context(|| lacks("time (Elapsed)"))?;
        let cpus = cpus.filter(|cpus| *cpus > 0.0).with_context(|| lacks("CPUs (AllocCPUS)"))?;
        let listed = row.get(C::NodeList).filter(|list| !list.is_empty());
        let nodes = (row.read(C::NNodes, value::count)?)
            .or(tres("node=", value::count).transpose()?)
            .or(listed.map(|list| if list.contains([',', '[']) { 2.0 } else { 1.0 }))
            .filter(|nodes| *nodes > 0.0);
        let asked = row.read(C::ReqMem, |text| asked_mib(text, cpus, nodes.unwrap_or(1.0)))?;
        let gres = [C::AllocTres, C::ReqTres, C::AllocGres];
        let listed = gres.iter().filter_map(|column| row.get(*column));
        let fault = shape::fault(id.is_component, nodes.unwrap_or(1.0) as u32, listed.clone());
        Ok(Some(Self {
            elapsed_s: elapsed_s as f32,
            cpus: cpus as u32,
            mem_mib: recorded(tres("mem=", slurms_mib).transpose()?.or(asked)),
            fault: fault.map(|(code, _)| code),
            has_gpu: gres::gpu(listed.flat_map(|list| list.split(','))).is_some(),
            knows_nodes: nodes.is_some(),
            knows_gpus: gres.iter().any(|&column| {
                let is_given = |list: &str| !list.is_empty() || column == C::AllocGres;
                row.get(column).is_some_and(is_given) && !row.is_cut(column)
            }),
        }))
    }

    pub fn cpu_hours(&self) -> f64 {
        f64::from(self.elapsed_s) * f64::from(self.cpus) / 3600.0
    }
}

fn elapsed_s(row: &Row, cpus: Option<f64>) -> Result<Option<f64>> {
    let either = |clock, raw| match row.read(clock, value::seconds)? {
        None => row.read(raw, number::count),
        given => Ok(given),
    };
    if let Some(elapsed_s) = either(C::Elapsed, C::ElapsedRaw)? {
        return Ok(Some(elapsed_s));
    }
    let reserved_s = either(C::CpuTime, C::CpuTimeRaw)?;
    Ok(reserved_s.zip(cpus).map(|(reserved_s, cpus)| reserved_s / cpus.max(1.0)))
}

/// Of a job that took no time. One that ran for under a second would still have to start a TEE.
fn never_started(row: &Row, cpus: Option<f64>) -> bool {
    if let Some(nodes) = row.get(C::NodeList).filter(|nodes| !nodes.is_empty()) {
        return nodes.starts_with("None");
    }
    if let Some(list) = row.get(C::AllocTres) {
        return list.is_empty();
    }
    cpus == Some(0.0)
        || row.get(C::Start).is_some_and(|start| ["None", "Unknown"].contains(&start))
        || has_state(row, &["PENDING", "CANCELLED", "DEADLINE", "REVOKED", "BOOT_FAIL"])
}

/// A state may be cut short, or go on with `by 0`.
pub fn has_state(row: &Row, states: &[&str]) -> bool {
    let word = row.get(C::State).and_then(|state| state.split([' ', '+']).next());
    let begins = |state: &str, word: &str| {
        state.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
    };
    word.is_some_and(|word| word.len() > 2 && states.iter().any(|state| begins(state, word)))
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
