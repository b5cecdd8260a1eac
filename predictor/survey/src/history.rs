//! The jobs in sacct's rows, whatever their order, and those that a survey must leave out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use anyhow::{Context, Result, bail};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize, Serializer};
use teesched_common::comment::MARK;
use teesched_common::site::Site;
use teesched_sacct::{Column as C, Row, value};

use crate::programs::Programs;
use crate::run::{Allocation, Id, Usage, has_state};

/// Which jobs were asked for.
#[derive(Debug, Default, Deserialize)]
pub struct Selection {
    /// In lower case. None at all selects every job.
    pub accounts: BTreeSet<String>,
    /// Unix time.
    pub since: Option<i64>,
    /// How far the local clock was then ahead of UTC.
    pub offset_s: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftOut {
    InTee,
    /// In a platform's partition, with no AdminComment to tell.
    MaybeInTee,
    OtherAccount,
    Earlier,
    /// Accounting has a job's usage only after its end.
    Running,
    NeverStarted,
    OnlySteps,
}

/// A job's own row, and what its steps have added so far.
struct Record {
    job: u64,
    /// Tells a job's runs and components apart, and is the same where a row is repeated.
    identity: u64,
    given: std::result::Result<Allocation, LeftOut>,
    /// The jobs that its row stands for.
    tasks: u32,
    program: u32,
    has_sizes: bool,
    steps: u32,
    own: Usage,
    of_steps: Usage,
}

/// A run that is in the survey.
#[derive(Clone, Copy)]
pub struct Run {
    pub given: Allocation,
    pub used: Usage,
    pub program: u32,
}

#[derive(Default)]
pub struct History {
    selection: Selection,
    tee_partitions: Vec<String>,
    runs: Vec<Record>,
    /// Each allocation's last run so far.
    latest: HashMap<u64, u32>,
    /// Steps that came before their job's own row.
    early: HashMap<u64, Usage>,
    pub programs: Programs,
    pub seen: Seen,
}

/// What else the rows showed.
#[derive(Debug, Default, Serialize)]
pub struct Seen {
    pub left_out: BTreeMap<LeftOut, u64>,
    /// Rows that repeat another.
    pub repeated: u64,
    pub other_lines: u64,
    pub first_other_line: Option<String>,
    /// Those of the selection that have a job.
    pub accounts: BTreeSet<String>,
    /// Two at most.
    pub users: BTreeSet<String>,
    /// The first start and the last end, by the local clock.
    #[serde(serialize_with = "as_dates")]
    pub period: Option<[DateTime; 2]>,
}

#[expect(clippy::ref_option, reason = "serde passes a reference")]
fn as_dates<S: Serializer>(period: &Option<[DateTime; 2]>, to: S) -> Result<S::Ok, S::Error> {
    period.map(|ends| ends.map(|time| time.date().to_string())).serialize(to)
}

fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// sacct leaves these empty in the own row of a job that has steps.
fn has_sizes(row: &Row) -> bool {
    [C::NTasks, C::MaxRss].iter().any(|column| row.get(*column).is_some_and(|c| !c.is_empty()))
}

impl History {
    pub fn new(site: &Site, selection: Selection) -> Self {
        // With a constraint, a platform may be a few nodes of a general partition.
        let own =
            site.platforms.values().filter(|p| p.constraint.is_none() || p.partition() == p.name);
        let tee_partitions = own.map(|platform| platform.partition().into()).collect();
        Self { selection, tee_partitions, ..Self::default() }
    }

    pub fn skip(&mut self, line: &str) {
        self.seen.other_lines += 1;
        self.seen.first_other_line.get_or_insert_with(|| line.trim().chars().take(60).collect());
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        let id = Id::of(row)?;
        let key = digest((row.get(C::Cluster), id.allocation));
        let mut usage = Usage::of(row)?;
        let latest = self.latest.get(&key).map(|at| &mut self.runs[*at as usize]);
        // A spreadsheet writes step `7.0` as `7`.
        let is_first = latest.as_ref().is_some_and(|job| !job.has_sizes) && has_sizes(row);
        let Some(step) = id.step.or(is_first.then_some("0")) else {
            return self.add_run(row, id, key, usage);
        };
        // The step that only holds the allocation open says nothing of the job's memory or files.
        if step.starts_with("ex") {
            usage = Usage { cpu_s: usage.cpu_s, ..Usage::default() };
        }
        if let Some(run) = latest {
            run.steps += 1;
            run.of_steps = run.of_steps.and(usage);
            if let Some(name) = row.get(C::JobName).filter(|_| step == "0" && run.given.is_ok()) {
                run.program = self.programs.with_step(run.program, name);
            }
        } else {
            let before = self.early.entry(key).or_default();
            *before = before.and(usage);
        }
        Ok(())
    }

    fn add_run(&mut self, row: &Row, id: Id, key: u64, own: Usage) -> Result<()> {
        let allocation = Allocation::of(row, id)?;
        let given = match (self.exclusion(row, allocation)?, allocation) {
            (None, Some(allocation)) => Ok(allocation),
            (why, _) => Err(why.unwrap_or(LeftOut::NeverStarted)),
        };
        let elapsed_s = allocation.map(|given| given.elapsed_s.to_bits());
        let mut program = 0;
        if given.is_ok() {
            program = self.programs.named(row.get(C::JobName).unwrap_or_default());
            self.note(row);
        }
        self.latest.insert(key, self.runs.len().try_into()?);
        self.runs.push(Record {
            job: digest((row.get(C::Cluster), id.job)),
            identity: digest((key, row.get(C::Start), row.get(C::State), elapsed_s)),
            given,
            tasks: id.tasks,
            program,
            has_sizes: has_sizes(row),
            steps: 0,
            own,
            of_steps: self.early.remove(&key).unwrap_or_default(),
        });
        Ok(())
    }

    fn exclusion(&mut self, row: &Row, allocation: Option<Allocation>) -> Result<Option<LeftOut>> {
        let is_running = has_state(row, &["RUNNING", "SUSPENDED", "COMPLETING"])
            || (row.get(C::State).is_none() && row.get(C::End) == Some("Unknown"));
        let is_among_tees =
            |partition: &str| self.tee_partitions.iter().any(|own| own == partition);
        let comment = row.get(C::AdminComment);
        let may_be_tagged = (comment.is_none() || row.is_cut(C::AdminComment))
            && row.get(C::Partition).is_some_and(is_among_tees);
        Ok(Some(if !self.has_account(row)? {
            LeftOut::OtherAccount
        } else if self.is_earlier(row, allocation)? {
            LeftOut::Earlier
        } else if allocation.is_none() {
            LeftOut::NeverStarted
        } else if is_running {
            LeftOut::Running
        } else if comment.is_some_and(|comment| comment.contains(MARK.trim_end())) {
            LeftOut::InTee
        } else if may_be_tagged {
            LeftOut::MaybeInTee
        } else {
            return Ok(None);
        }))
    }

    fn has_account(&mut self, row: &Row) -> Result<bool> {
        let asked = &self.selection.accounts;
        if asked.is_empty() {
            return Ok(true);
        }
        let own = row.get(C::Account).context("--account needs the column Account")?.to_lowercase();
        let start = own.strip_suffix('+');
        if start.is_some_and(|start| asked.iter().any(|name| name.starts_with(start))) {
            bail!("{}: {own:?} is cut short", C::Account.on_line(row.number));
        }
        let is_asked = asked.contains(&own);
        self.seen.accounts.extend(is_asked.then_some(own));
        Ok(is_asked)
    }

    fn local(&self, row: &Row, column: C) -> Result<Option<DateTime>> {
        Ok(row.read(column, |text| value::moment(text, self.selection.offset_s))?.flatten())
    }

    /// Whether the run ended before `--since`.
    fn is_earlier(&self, row: &Row, allocation: Option<Allocation>) -> Result<bool> {
        let Some(since) = self.selection.since else { return Ok(false) };
        let Some(column) =
            [C::End, C::Start, C::Submit].into_iter().find(|c| row.get(*c).is_some())
        else {
            bail!("--since needs the column End");
        };
        let length_s = allocation.filter(|_| column != C::End).map_or(0, |a| a.elapsed_s as i64);
        let since = value::local(since, self.selection.offset_s);
        let ended = |at: DateTime| at.saturating_add(SignedDuration::from_secs(length_s));
        Ok(self.local(row, column)?.is_some_and(|at| ended(at) < since))
    }

    /// The dates only label the survey, so a spreadsheet's own forms do no harm here.
    fn note(&mut self, row: &Row) {
        for time in [C::Start, C::End].map(|c| self.local(row, c).ok()?).into_iter().flatten() {
            let [first, last] = self.seen.period.unwrap_or([time, time]);
            self.seen.period = Some([first.min(time), last.max(time)]);
        }
        let user = row.get(C::User).filter(|user| !user.is_empty() && self.seen.users.len() < 2);
        self.seen.users.extend(user.map(String::from));
    }

    /// Keeps one of each run that is in the survey, and counts the jobs that have none.
    pub fn close(mut self) -> Self {
        self.latest = HashMap::new();
        let rows = self.runs.len();
        self.runs.sort_unstable_by_key(|run| (run.job, run.identity, Reverse(run.steps)));
        self.runs.dedup_by_key(|run| (run.job, run.identity));
        self.seen.repeated = (rows - self.runs.len()) as u64;
        for job in self.runs.chunk_by(|a, b| a.job == b.job) {
            if let Some(Some(why)) = job.iter().map(|run| run.given.err()).min() {
                *self.seen.left_out.entry(why).or_default() += u64::from(job[0].tasks);
            }
        }
        if !self.early.is_empty() {
            self.seen.left_out.insert(LeftOut::OnlySteps, self.early.len() as u64);
        }
        self.runs.retain(|run| run.given.is_ok());
        self
    }

    /// Each job's runs or components.
    pub fn jobs(&self) -> impl Iterator<Item = Vec<Run>> {
        let run = |record: &Record| {
            let used = record.own.or(record.of_steps);
            Some(Run { given: record.given.ok()?, used, program: record.program })
        };
        self.runs
            .chunk_by(|a, b| a.job == b.job)
            .map(move |job| job.iter().filter_map(run).collect())
    }
}
