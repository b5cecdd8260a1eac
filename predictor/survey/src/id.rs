//! Which job or step a row is of.

use anyhow::{Context, Result, bail};
use teesched_common::slurm::array::Array;
use teesched_sacct::{Column as C, Row};

/// A job's, a component's or a step's number, such as `7_2.batch`, `8+1` or `9_[1-99%5]`.
#[derive(Clone, Copy)]
pub struct Id<'a> {
    /// What the components of a heterogeneous job share.
    pub job: &'a str,
    /// What a step shares with its job's own row.
    pub allocation: &'a str,
    /// Tells a job's components apart.
    pub part: &'a str,
    pub step: Option<Step>,
    /// The tasks of an array that never started have one row between them.
    pub tasks: u32,
    pub is_component: bool,
}

impl<'a> Id<'a> {
    pub fn of(row: &'a Row) -> Result<Self> {
        let read = |column: C| {
            Some(Self::parse(row.get(column)?, row).with_context(|| column.on_line(row.number)))
        };
        match (read(C::JobId), read(C::JobIdRaw)) {
            // The raw number is shorter, so a narrow column cuts it less often.
            (Some(Ok(id)), Some(Ok(raw))) => {
                Ok(Self { allocation: raw.allocation, step: raw.step, ..id })
            }
            (_, Some(Ok(raw))) => Ok(raw),
            (id, raw) => id.or(raw).context("it has no column JobID")?,
        }
    }

    fn parse(text: &'a str, row: &Row) -> Result<Self> {
        // A spreadsheet may have given a step a decimal comma.
        let (allocation, step) = match text.split_once(['.', ',']).filter(|_| !text.contains('[')) {
            Some((allocation, step)) => (allocation, Some(step)),
            None => (text, None),
        };
        let (numbers, tasks) = allocation.split_once("_[").unwrap_or((allocation, ""));
        let is_number = |part: &str| part.parse::<u32>().is_ok();
        // `1.2E+07` is a number that a spreadsheet rounded, and `1,234,567` one that it grouped.
        let is_rounded = |step: &str| step.find("E+").or(step.find("e+")).is_some_and(|at| at > 0);
        let is_step = |step: &str| !step.contains(['.', ',']) && !is_rounded(step);
        if numbers.ends_with('+') {
            bail!("{text:?} is cut short");
        } else if !numbers.split(['_', '+']).all(is_number) || !step.is_none_or(is_step) {
            bail!("cannot read {text:?} as a job's number");
        }
        let leader = numbers.split_once('+').map(|(leader, _)| leader);
        Ok(Self {
            job: leader.unwrap_or(allocation),
            allocation,
            part: allocation,
            step: step.map(|suffix| Step::of(suffix, row)),
            tasks: Array::parse(tasks.trim_end_matches(']')).map_or(1, |array| array.tasks),
            is_component: leader.is_some(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// The batch script or the interactive shell: one task, which runs beside every other step.
    Script,
    /// It only holds the allocation open.
    Extern,
    /// It may be the first that srun started.
    First,
    Later,
}

impl Step {
    /// `suffix` follows the job's number. Where all of it was cut off, the row's name tells.
    fn of(suffix: &str, row: &Row) -> Self {
        match (suffix.as_bytes(), row.get(C::JobName).unwrap_or_default()) {
            ([b'b' | b'i', ..], _) | (b"+", "batch" | "interactive" | "interacti+") => Self::Script,
            ([b'e', ..], _) | (b"+", "extern") => Self::Extern,
            (b"0" | b"+", _) => Self::First,
            _ => Self::Later,
        }
    }

    /// A row that is surely a step's, though its number was cut before the point, and what is left
    /// of that number.
    pub fn cut_short<'a>(row: &'a Row) -> Option<(Self, &'a str)> {
        let start = printed(row)?.strip_suffix('+')?;
        let step = Self::of("+", row);
        let shows_owners = OWNERS.iter().any(|column| row.get(*column).is_some());
        let is_step = shows_owners || step != Self::First || has_sizes(row);
        (is_step && !has_owner(row)).then_some((step, start))
    }
}

/// sacct leaves these empty in a step's row.
const OWNERS: [C; 2] = [C::User, C::Partition];

pub fn has_owner(row: &Row) -> bool {
    OWNERS.iter().any(|column| row.filled(*column).is_some())
}

/// sacct leaves these empty in the own row of a job that has steps.
pub fn has_sizes(row: &Row) -> bool {
    [C::NTasks, C::MaxRss].iter().any(|column| row.filled(*column).is_some())
}

/// A row's number as it stands.
pub fn printed<'a>(row: &'a Row) -> Option<&'a str> {
    row.get(C::JobId).or(row.get(C::JobIdRaw))
}
