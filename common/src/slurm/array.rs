//! The tasks of a job array, such as `1-99:2,200%10`, as `--array` takes them and squeue lists them.

use std::iter::StepBy;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// The most that `MaxArraySize` can be.
pub const MAX_TASKS: u32 = 4_000_001;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Array {
    pub tasks: u32,
    pub at_once: u32,
}

impl Array {
    /// `None` if it is malformed, which Slurm rejects.
    pub fn parse(text: &str) -> Option<Self> {
        let tasks =
            ranges(text)?.iter().map(|range| range.size_hint().0).sum::<usize>().try_into().ok()?;
        let throttle = text.split_once('%').map_or(Ok(0), |(_, most)| most.parse::<u32>()).ok()?;
        Some(Self { tasks, at_once: if throttle == 0 { tasks } else { throttle.min(tasks) } })
    }
}

/// A job's place in a job array.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArrayTask {
    /// The array's id. Its last task to start has this id too.
    pub job_id: u32,
    pub index: u32,
    /// How many tasks the array has.
    pub count: u32,
}

/// The indices of the tasks.
pub fn ranges(text: &str) -> Option<Vec<StepBy<RangeInclusive<usize>>>> {
    let range = |item: &str| {
        let (span, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let number = |word: &str| Some(word.trim().parse::<u32>().ok()? as usize);
        let (first, last, step) = (number(first)?, number(last)?, number(step)?);
        (first <= last && step > 0).then(|| (first..=last).step_by(step))
    };
    text.split('%').next()?.trim_matches(['[', ']']).split(',').map(range).collect()
}

/// Writes rising indices as [`ranges`] reads them.
pub fn listed(mut indices: &[usize]) -> String {
    let mut items = Vec::new();
    while let [first, rest @ ..] = indices {
        let step = rest.first().map_or(0, |second| second - first);
        let more = indices.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
        let (item, taken) = match (step, more) {
            (1, _) => (format!("{first}-{}", indices[more]), more + 1),
            (_, 2..) => (format!("{first}-{}:{step}", indices[more]), more + 1),
            _ => (first.to_string(), 1),
        };
        items.push(item);
        indices = &indices[taken..];
    }
    items.join(",")
}
