//! Which rows are of one run, and which runs of one job.
//!
//! A number does not tell: clusters share numbers, and each comes round again. Joined files may
//! have different columns, so only what both rows show in full is compared.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::num::NonZeroU32;

use jiff::civil::DateTime;
use teesched_sacct::{Column as C, Row};

use crate::allocation::Allocation;
use crate::cells::{has_state, moment};
use crate::id::Id;

/// A job that has ended can be requeued, but is taken not to run again later than this.
const RERUN_MIN: u64 = 30 * 24 * 60;
/// The states of a run that another may follow.
const INTERRUPTED: [&str; 4] = ["REQUEUED", "RESIZING", "NODE_FAIL", "PREEMPTED"];

pub fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// A cell's digest, if the row shows it.
type Mark = Option<NonZeroU32>;

fn mark(value: impl Hash) -> Mark {
    NonZeroU32::new(digest(value) as u32 | 1)
}

fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_none_or(|(a, b)| a == b)
}

#[derive(Clone, Copy)]
pub struct Identity {
    /// The digest of the job's number.
    pub number: u64,
    part: Mark,
    cpus: u32,
    elapsed_s: u32,
    /// A spreadsheet drops the seconds.
    start_min: Option<i64>,
    /// A start in a spreadsheet's own form.
    start_text: Mark,
    cluster: Mark,
    user: Mark,
    name: Mark,
    state: Mark,
    is_final: bool,
}

impl Identity {
    /// `ended` is `None` for a run that has not ended or could not be read.
    pub fn of(row: &Row, id: Option<Id>, ended: Option<Allocation>, offset_s: i64) -> Self {
        let whole = |column| row.filled(column).filter(|_| !row.is_cut(column)).and_then(mark);
        let start = moment(row, C::Start, offset_s);
        // `CANCELLED by 5` and `CANCELLED+` are one state.
        let state = row.get(C::State).and_then(|state| state.get(..3));
        Self {
            number: id.map_or_else(|| digest(row.number), |id| digest((id.job, id.is_component))),
            part: id.and_then(|id| mark(id.part)),
            cpus: ended.map_or(0, |given| given.cpus),
            elapsed_s: ended.map_or(0, |given| given.elapsed_s as u32),
            start_text: start.is_err().then(|| whole(C::Start)).flatten(),
            start_min: start.ok().flatten().map(|at| at.duration_since(DateTime::ZERO).as_mins()),
            cluster: whole(C::Cluster),
            user: whole(C::User),
            name: whole(C::JobName),
            state: state.and_then(|state| mark(state.to_ascii_uppercase())),
            is_final: ended.is_some() && !has_state(row, &INTERRUPTED),
        }
    }

    /// Puts a job's runs in the order of their starts.
    pub fn by_start(&self) -> impl Ord + use<> {
        (self.number, self.start_min, self.start_text, self.part)
    }

    /// Puts a row next to those that it may repeat, and after them if it shows no start.
    pub fn by_size(&self) -> impl Ord + use<> {
        (self.size(), self.start_min.unwrap_or(i64::MAX), self.start_text)
    }

    pub fn has_name(&self) -> bool {
        self.name.is_some()
    }

    fn size(&self) -> (u64, Mark, u32, u32) {
        (self.number, self.part, self.cpus, self.elapsed_s)
    }

    fn has_owner_of(&self, other: &Self) -> bool {
        agree(self.cluster, other.cluster) && agree(self.user, other.user)
    }

    pub fn repeats(&self, other: &Self) -> bool {
        self.size() == other.size()
            && self.has_owner_of(other)
            && agree(self.name, other.name)
            && agree(self.state, other.state)
            && agree(self.start_min, other.start_min)
            && agree(self.start_text, other.start_text)
    }

    /// Whether two rows of one number are runs or components of one job.
    pub fn shares_job_with(&self, other: &Self) -> bool {
        let apart = self.start_min.zip(other.start_min).map(|(a, b)| a.abs_diff(b));
        let is_near = apart.is_none_or(|minutes| minutes <= RERUN_MIN);
        if self.part != other.part {
            return self.has_owner_of(other) && is_near;
        }
        let is_rerun = !(self.is_final && other.is_final) || (self.cpus == other.cpus && is_near);
        self.has_owner_of(other) && agree(self.name, other.name) && is_rerun
    }
}
