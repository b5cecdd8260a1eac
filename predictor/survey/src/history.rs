//! The jobs in sacct's rows, whatever their order, and those that a survey must leave out.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize, Serializer};
use teesched_common::comment::MARK;
use teesched_common::site::Site;
use teesched_sacct::{Column as C, Row, value};

use crate::allocation::Allocation;
use crate::cells::{has_state, moment};
use crate::flaws::Flaws;
use crate::id::{self, Id, Step, has_owner, has_sizes};
use crate::identity::{Identity, digest};
use crate::programs::Programs;
use crate::record::{self, Admission, LeftOut, Record};
use crate::usage::{Steps, Usage};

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

/// Steps that came before their job's own row.
#[derive(Default)]
struct Early {
    steps: Steps,
    first_name: Option<Box<str>>,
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
    /// The number in the last row that was no step's, as printed.
    last_id: String,
    early: HashMap<u64, Early>,
    pub programs: Programs,
    pub seen: Seen,
}

/// What else the rows showed.
#[derive(Debug, Default, Serialize)]
pub struct Seen {
    pub left_out: BTreeMap<LeftOut, u64>,
    /// Rows that repeat another.
    pub repeated: u64,
    #[serde(flatten)]
    pub flaws: Flaws,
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

fn is_running(row: &Row) -> bool {
    has_state(row, &["RUNNING", "SUSPENDED", "COMPLETING"])
        || (row.get(C::State).is_none() && row.get(C::End) == Some("Unknown"))
}

impl History {
    pub fn new(site: &Site, selection: Selection) -> Self {
        // With a constraint, a platform may be a few nodes of a general partition.
        let own =
            site.platforms.values().filter(|p| p.constraint.is_none() || p.partition() == p.name);
        let tee_partitions = own.map(|platform| platform.partition().into()).collect();
        Self { selection, tee_partitions, ..Self::default() }
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        let id = match Id::of(row) {
            Ok(id) => id,
            Err(error) => {
                match Step::cut_short(row).filter(|(_, start)| self.last_id.starts_with(start)) {
                    Some((step, _)) => self.add_step(self.runs.len().saturating_sub(1), row, step),
                    None => self.add_run(row, Err(error), Early::default()),
                }
                return Ok(());
            }
        };
        let key = digest((row.get(C::Cluster), id.allocation));
        let latest = self.latest.get(&key).map(|at| *at as usize);
        // A spreadsheet writes step `7.0` as `7`.
        let is_first =
            latest.is_some_and(|at| !self.runs[at].has_sizes) && has_sizes(row) && !has_owner(row);
        match (id.step.or(is_first.then_some(Step::First)), latest) {
            (Some(step), Some(at)) => self.add_step(at, row, step),
            (Some(step), None) => {
                let early = self.early.entry(key).or_default();
                early.steps.add(row, step, &mut self.seen.flaws);
                if step == Step::First {
                    early.first_name = row.get(C::JobName).map(Box::from);
                }
            }
            (None, _) => {
                self.latest.insert(key, self.runs.len().try_into()?);
                let early = self.early.remove(&key).unwrap_or_default();
                self.add_run(row, Ok(id), early);
            }
        }
        Ok(())
    }

    fn add_step(&mut self, at: usize, row: &Row, step: Step) {
        let Some(run) = self.runs.get_mut(at).filter(|run| run.given.is_ok()) else { return };
        run.steps.add(row, step, &mut self.seen.flaws);
        if let Some(name) = row.get(C::JobName).filter(|_| step == Step::First) {
            run.program = self.programs.with_step(run.program, name);
        }
    }

    fn add_run(&mut self, row: &Row, id: Result<Id>, early: Early) {
        let known = id.as_ref().ok().copied();
        let allocation = id.and_then(|id| Allocation::of(row, id, &mut self.seen.flaws));
        let ended = allocation.as_ref().ok().copied().flatten().filter(|_| !is_running(row));
        let given = self.admit(row, allocation).unwrap_or_else(|error| {
            self.seen.flaws.row(&error);
            Err(LeftOut::Unreadable)
        });
        let (mut program, mut own) = (0, Usage::default());
        if given.is_ok() {
            program = self.programs.named(row.get(C::JobName).unwrap_or_default());
            if let Some(name) = &early.first_name {
                program = self.programs.with_step(program, name);
            }
            own = Usage::of(row, None, &mut self.seen.flaws);
            self.note(row);
        }
        id::printed(row).unwrap_or_default().clone_into(&mut self.last_id);
        self.runs.push(Record {
            identity: Identity::of(row, known, ended, self.selection.offset_s),
            job: 0,
            given,
            tasks: known.map_or(1, |id| id.tasks),
            program,
            has_sizes: has_sizes(row),
            own,
            steps: early.steps,
        });
    }

    /// Fails for an unreadable row, unless its job would be left out anyway.
    fn admit(&mut self, row: &Row, allocation: Result<Option<Allocation>>) -> Result<Admission> {
        let elapsed_s = allocation.as_ref().ok().map(|given| given.map_or(0.0, |a| a.elapsed_s));
        let is_among_tees =
            |partition: &str| self.tee_partitions.iter().any(|own| own == partition);
        let comment = row.get(C::AdminComment);
        let may_be_tagged = (comment.is_none() || row.is_cut(C::AdminComment))
            && row.get(C::Partition).is_some_and(is_among_tees);
        Ok(Err(if !self.has_account(row)? {
            LeftOut::OtherAccount
        } else if self.is_earlier(row, elapsed_s)? {
            LeftOut::Earlier
        } else if matches!(allocation, Ok(None)) {
            LeftOut::NeverStarted
        } else if is_running(row) {
            LeftOut::Running
        } else if comment.is_some_and(|comment| comment.contains(MARK.trim_end())) {
            LeftOut::InTee
        } else if may_be_tagged {
            LeftOut::MaybeInTee
        } else {
            return Ok(allocation?.ok_or(LeftOut::NeverStarted));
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

    /// Whether the run surely ended before `--since`.
    fn is_earlier(&self, row: &Row, elapsed_s: Option<f32>) -> Result<bool> {
        let Some(since) = self.selection.since else { return Ok(false) };
        let Some(column) =
            [C::End, C::Start, C::Submit].into_iter().find(|c| row.get(*c).is_some())
        else {
            bail!("--since needs the column End");
        };
        let Some(length_s) = (column == C::End).then_some(0.0).or(elapsed_s) else {
            return Ok(false);
        };
        let since = value::local(since, self.selection.offset_s);
        let ended = |at: DateTime| at.saturating_add(SignedDuration::from_secs(length_s as i64));
        Ok(moment(row, column, self.selection.offset_s)?.is_some_and(|at| ended(at) < since))
    }

    /// The dates only label the survey, so a spreadsheet's own forms do no harm here.
    fn note(&mut self, row: &Row) {
        let times = [C::Start, C::End].map(|c| moment(row, c, self.selection.offset_s).ok()?);
        for time in times.into_iter().flatten() {
            let [first, last] = self.seen.period.unwrap_or([time, time]);
            self.seen.period = Some([first.min(time), last.max(time)]);
        }
        let user = row.get(C::User).filter(|user| !user.is_empty() && self.seen.users.len() < 2);
        self.seen.users.extend(user.map(String::from));
    }

    /// Keeps one of each run that is in the survey, and counts the jobs that have none.
    pub fn close(mut self) -> Result<Self> {
        let flaws = &self.seen.flaws;
        if let Some(first) = &flaws.first_unreadable_row {
            let is_most = 2 * flaws.unreadable_rows > self.runs.len() as u64;
            ensure!(!is_most, "most of its jobs are unreadable: {first}");
        }
        self.latest = HashMap::new();
        self.seen.repeated = record::drop_repeats(&mut self.runs);
        record::gather_jobs(&mut self.runs);
        for job in self.runs.chunk_by(|a, b| a.job == b.job) {
            if let Some(Some(why)) = job.iter().map(|run| run.given.err()).min() {
                *self.seen.left_out.entry(why).or_default() += u64::from(job[0].tasks);
            }
        }
        if !self.early.is_empty() {
            self.seen.left_out.insert(LeftOut::OnlySteps, self.early.len() as u64);
        }
        self.runs.retain(|run| run.given.is_ok());
        Ok(self)
    }

    /// Each job's runs or components.
    pub fn jobs(&self) -> impl Iterator<Item = Vec<Run>> {
        let run = |record: &Record| {
            let given = record.given.ok()?;
            Some(Run {
                given,
                used: record.own.with(&record.steps, &given),
                program: record.program,
            })
        };
        self.runs
            .chunk_by(|a, b| a.job == b.job)
            .map(move |job| job.iter().filter_map(run).collect())
    }
}
