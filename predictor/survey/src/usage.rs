//! What a run used, from its own row and those of its steps.

use anyhow::Result;
use jiff::civil::DateTime;
use teesched_sacct::{Column as C, Row, value};

use crate::allocation::{self, Allocation};
use crate::cells::{first, moment, recorded};
use crate::flaws::Flaws;
use crate::id::Step;

/// It outlasts every sum and maximum, so that the other steps do not pass for the whole.
const UNREADABLE: f64 = f64::INFINITY;
/// Slurm loses the CPU time of children that were killed. It is taken to have done so if a killed
/// job shows less than this share of one CPU. A judgement.
const LEAST_BUSY: f32 = 0.1;

/// What was recorded of a run's use of its allocation.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu_s: Option<f32>,
    pub system_s: Option<f32>,
    pub resident_mib: Option<f32>,
    /// With as many tasks, and as many steps at once, as the rows allow. Zero if there is no size.
    pub most_resident_mib: f32,
    pub read_mib: Option<f32>,
    pub written_mib: Option<f32>,
}

impl Usage {
    pub fn of(row: &Row, step: Option<Step>, flaws: &mut Flaws) -> Self {
        let tasks = flaws.cell(row.read(C::NTasks, value::count)).flatten();
        let tasks = tasks.filter(|n| *n > 0.0).or((step == Some(Step::Script)).then_some(1.0));
        let mut figure = |columns: &[C], parse: fn(&str) -> Result<f64>| {
            flaws.cell(first(row, columns, parse)).unwrap_or(Some(UNREADABLE))
        };
        let system_s = figure(&[C::SystemCpu], value::cpu_time);
        let cpu_s = recorded(figure(&[C::TotalCpu], value::cpu_time).or_else(|| {
            figure(&[C::UserCpu], value::cpu_time).map(|user| user + system_s.unwrap_or(0.0))
        }));
        // This step says nothing of the job's memory or files.
        if step == Some(Step::Extern) {
            return Self { cpu_s, ..Self::default() };
        }
        // Sizes are of one task.
        let of_all = |mib: Option<f64>| mib.map(|mib| mib * tasks.unwrap_or(1.0));
        let read = of_all(figure(&[C::AveDiskRead, C::MaxDiskRead], value::mib));
        let written = of_all(figure(&[C::AveDiskWrite, C::MaxDiskWrite], value::mib));
        // One figure shows that the other's zero is real.
        let is_gathered = recorded(read).or(recorded(written)).is_some();
        let resident = figure(&[C::MaxRss, C::AveRss], value::mib);
        let most_tasks = || tasks.or_else(|| allocation::cpus(row).ok()?).unwrap_or(1.0).max(1.0);
        Self {
            cpu_s,
            system_s: recorded(system_s),
            resident_mib: recorded(of_all(resident)),
            most_resident_mib: resident.map_or(0.0, |mib| mib * most_tasks()) as f32,
            read_mib: read.filter(|_| is_gathered).map(|mib| mib as f32),
            written_mib: written.filter(|_| is_gathered).map(|mib| mib as f32),
        }
    }

    /// The whole run's. Its own row repeats what its steps' rows add up to.
    pub fn with(self, steps: &Steps, given: &Allocation) -> Self {
        let most_resident_mib = steps.script_mib + steps.sums.most_resident_mib;
        let of_steps = Self { most_resident_mib, ..steps.sums };
        let used = self.readable().joined(of_steps.readable(), f32::max);
        let is_lost = used.cpu_s.is_some_and(|cpu_s| cpu_s < LEAST_BUSY * given.elapsed_s);
        if given.was_killed && is_lost {
            Self { cpu_s: None, system_s: None, ..used }
        } else {
            used
        }
    }

    /// An even share of it.
    pub fn on_each_of(self, nodes: u32) -> Self {
        let share = |figure: Option<f32>| figure.map(|figure| figure / nodes as f32);
        Self {
            cpu_s: share(self.cpu_s),
            system_s: share(self.system_s),
            resident_mib: share(self.resident_mib),
            most_resident_mib: self.most_resident_mib / nodes as f32,
            read_mib: share(self.read_mib),
            written_mib: share(self.written_mib),
        }
    }

    fn readable(self) -> Self {
        let known = |figure: Option<f32>| figure.filter(|figure| figure.is_finite());
        Self {
            cpu_s: known(self.cpu_s),
            system_s: known(self.system_s),
            resident_mib: known(self.resident_mib),
            most_resident_mib: known(Some(self.most_resident_mib)).unwrap_or(0.0),
            read_mib: known(self.read_mib),
            written_mib: known(self.written_mib),
        }
    }

    fn joined(self, other: Self, totals: fn(f32, f32) -> f32) -> Self {
        let join = |a: Option<f32>, b, how: fn(f32, f32) -> f32| a.into_iter().chain(b).reduce(how);
        Self {
            cpu_s: join(self.cpu_s, other.cpu_s, totals),
            system_s: join(self.system_s, other.system_s, totals),
            resident_mib: join(self.resident_mib, other.resident_mib, f32::max),
            most_resident_mib: self.most_resident_mib.max(other.most_resident_mib),
            read_mib: join(self.read_mib, other.read_mib, totals),
            written_mib: join(self.written_mib, other.written_mib, totals),
        }
    }
}

/// What a run's steps have added so far.
#[derive(Default)]
pub struct Steps {
    pub count: u32,
    sums: Usage,
    script_mib: f32,
    /// The memory of the latest steps that may overlap.
    together_mib: f32,
    /// The last of their ends.
    until: Option<DateTime>,
}

impl Steps {
    pub fn add(&mut self, row: &Row, step: Step, flaws: &mut Flaws) {
        let mut usage = Usage::of(row, Some(step), flaws);
        match step {
            Step::Extern => {}
            Step::Script => {
                self.script_mib = self.script_mib.max(std::mem::take(&mut usage.most_resident_mib));
            }
            Step::First | Step::Later => {
                // Only the order of the times matters.
                let [start, end] = [C::Start, C::End].map(|column| moment(row, column, 0).ok()?);
                if start.zip(self.until).is_some_and(|(start, until)| start >= until) {
                    self.together_mib = 0.0;
                }
                self.until = self.until.max(end.or(Some(DateTime::MAX)));
                self.together_mib += usage.most_resident_mib;
                usage.most_resident_mib = self.together_mib;
            }
        }
        self.count += 1;
        self.sums = self.sums.joined(usage, |a, b| a + b);
    }
}
