use std::borrow::Cow;
use std::ffi::c_char;
use std::ops::RangeInclusive;

use teesched_common::site::Site;
use teesched_common::slurm::array::ArrayTask;
use teesched_common::step::StepOptions;
use teesched_common::{Result, asked, comment};

use super::{Action, CDaemon, CRASHED, Text, give, take, terminated, texts};
use crate::catch_panic;
use crate::node::{
    Facts, JobFolder, JobState, Plan, Question, Start, Step, User, Verdict, VerdictFile, judge,
    judge_unrecorded, open_question, read_site,
};

/// The ids that `srun --no-allocate` makes up (`MIN_NOALLOC_JOBID` and `MAX_NOALLOC_JOBID`).
const UNALLOCATED: RangeInclusive<u32> = 0xffff_0000..=0xffff_fffd;

#[repr(C)]
#[allow(clippy::struct_excessive_bools)]
struct CStep {
    levels: Text,
    /// Every level that srun was asked for, and the value of each `--tee` after its command.
    asked: Text,
    misplaced: Text,
    /// Returns text from malloc, or NULL.
    parent_of: extern "C" fn(*const c_char) -> *mut c_char,
    platform: Text,
    record: Text,
    ports: Text,
    program_dir: Text,
    mem_mib: u64,
    job_id: u32,
    step_id: u32,
    restarts: u32,
    array_id: u32,
    array_index: u32,
    /// 0 for a job that is no array's.
    array_count: u32,
    uid: u32,
    gid: u32,
    tasks: u32,
    cpus: u32,
    batch: bool,
    has_tmpdir: bool,
    joins: bool,
    waits: bool,
    in_container: bool,
}

impl CStep {
    /// Few steps need the `site`.
    fn plan(
        &self,
        daemon: &CDaemon,
        site: impl FnOnce() -> Result<Site>,
        verdict: Verdict,
    ) -> Box<Plan> {
        let misplaced = self.misplaced.owned().filter(|_| !self.batch);
        let objection = misplaced.zip(verdict.meets()).and_then(|(values, meets)| {
            asked::objection(&site().unwrap_or_else(|_| Site::reference()), &[values], meets)
        });
        Box::new(Plan::new(self.step(daemon), verdict, objection))
    }

    fn refusal(&self, question: &Question) -> Option<Verdict> {
        let parent = |account: &str| {
            let answer = (self.parent_of)(terminated(account).as_ptr());
            (!answer.is_null()).then(|| take(answer))
        };
        question.objection(parent).map(|reason| Verdict::Refuse { reason })
    }

    fn step(&self, daemon: &CDaemon) -> Step {
        let levels = [self.levels.owned(), self.asked.owned().filter(|_| !self.batch)];
        Step {
            options: StepOptions {
                levels: levels.into_iter().flatten().reduce(|a, b| format!("{a},{b}")),
                platform: self.platform.owned(),
                record: self.record.owned(),
                ports: self.ports.owned(),
            },
            slurm_conf: daemon.slurm_conf(),
            has_tmpdir: self.has_tmpdir,
            joins: self.joins,
            waits: self.waits,
            in_container: self.in_container,
            program_dir: self.program_dir.path().unwrap_or_default(),
            job_id: self.job_id,
            user: User { uid: self.uid, gid: self.gid },
            folder: JobFolder::new(&daemon.daemon(), self.job_id),
            id: (!self.batch).then_some(self.step_id),
            restarts: self.restarts,
            array: (self.array_count > 0).then_some(ArrayTask {
                job_id: self.array_id,
                index: self.array_index,
                count: self.array_count,
            }),
            tasks: self.tasks,
            cpus: self.cpus,
            mem_mib: self.mem_mib,
        }
    }
}

/// The controller's view of a job whose prolog left no verdict.
#[repr(C)]
struct CJobInfo {
    admin_comment: Text,
    account: Text,
    partition: Text,
    constraints: Text,
    gid: u32,
    nodes: u32,
}

/// Keeps a last good copy of the site file.
#[unsafe(no_mangle)]
extern "C" fn teesched_start_node(c_daemon: &CDaemon) {
    catch_panic(|| read_site(&c_daemon.daemon()));
}

/// Judges a job from the prolog's environment, leaves the verdict for its steps, and makes a guest's
/// directory.
#[unsafe(no_mangle)]
unsafe extern "C" fn teesched_prolog(c_daemon: &CDaemon, job_id: u32, environment: *const Text) {
    catch_panic(|| {
        let daemon = c_daemon.daemon();
        // A requeued job's earlier verdict must not stand in for one that cannot be written.
        VerdictFile::retire(&daemon, job_id);
        // SAFETY: an environment ends with a NULL entry.
        let length = (0..usize::MAX)
            .take_while(|&i| unsafe { *environment.add(i) }.bytes().is_some())
            .count();
        let entries: Vec<Cow<str>> =
            unsafe { texts(environment, length) }.iter().filter_map(Text::given).collect();
        let entries: Vec<&str> = entries.iter().map(AsRef::as_ref).collect();
        let Some(facts) = Facts::from_prolog(&entries) else { return };
        let site = read_site(&daemon);
        let mut record = VerdictFile::new(facts.uid, judge(&daemon, &site, &facts));
        record.question = open_question(&site, &facts, &record.verdict);
        if let Err(error) = record.write(&daemon, JobState::Running, job_id) {
            daemon.log(&format!("job {job_id} is not on record: {error}"));
        }
        if record.verdict.is_for_guest() {
            let user = User { uid: facts.uid, gid: facts.gid };
            if let Err(error) = JobFolder::new(&daemon, job_id).provide(user) {
                daemon.log(&format!("job {job_id}: {error}"));
            }
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn teesched_epilog(c_daemon: &CDaemon, job_id: u32) {
    catch_panic(|| {
        let daemon = c_daemon.daemon();
        JobFolder::new(&daemon, job_id).remove(&daemon);
        VerdictFile::retire(&daemon, job_id);
    });
}

/// What a step's tasks will do; NULL if the prolog left no verdict. It lasts as long as the process.
#[unsafe(no_mangle)]
extern "C" fn teesched_plan(daemon: &CDaemon, step: &CStep) -> Option<Box<Plan>> {
    catch_panic(|| {
        let plan = |verdict| Some(step.plan(daemon, || read_site(&daemon.daemon()), verdict));
        if UNALLOCATED.contains(&step.job_id) && [0, daemon.slurm_uid].contains(&step.uid) {
            return plan(Verdict::Leave { record: None, submitted_ms: None });
        }
        let mut record = VerdictFile::read(&daemon.daemon(), JobState::Running, step.job_id)
            .filter(|record| record.uid == step.uid)?;
        if let Some(question) = record.question.take() {
            if let Some(refusal) = step.refusal(&question) {
                return plan(refusal);
            }
            // Otherwise the job's next step asks again.
            let _ = record.write(&daemon.daemon(), JobState::Running, step.job_id);
        }
        plan(record.verdict)
    })?
}

#[unsafe(no_mangle)]
extern "C" fn teesched_plan_unrecorded(
    c_daemon: &CDaemon,
    step: &CStep,
    info: &CJobInfo,
) -> Option<Box<Plan>> {
    catch_panic(|| {
        let (daemon, account) = (c_daemon.daemon(), info.account.given());
        let [comment, partition, constraints] =
            [&info.admin_comment, &info.partition, &info.constraints]
                .map(|text| text.given().unwrap_or_default());
        let facts = Facts {
            uid: step.uid,
            gid: info.gid,
            nodes: info.nodes,
            account: account.as_deref(),
            partition: &partition,
            constraints: &constraints,
            ..Facts::default()
        };
        let earlier =
            VerdictFile::read(&daemon, JobState::Ended, step.job_id).map(|record| record.verdict);
        let site = read_site(&daemon);
        let verdict = judge_unrecorded(&daemon, &site, &facts, &comment, earlier);
        let refusal = open_question(&site, &facts, &verdict).and_then(|q| step.refusal(&q));
        step.plan(c_daemon, || site, refusal.unwrap_or(verdict))
    })
}

#[unsafe(no_mangle)]
extern "C" fn teesched_job_is_refused(plan: Option<&Plan>) -> bool {
    plan.is_some_and(Plan::job_is_refused)
}

#[unsafe(no_mangle)]
extern "C" fn teesched_doubts_array(plan: &Plan) -> bool {
    plan.doubts_array()
}

#[unsafe(no_mangle)]
extern "C" fn teesched_confirm_array(plan: &mut Plan, job_id: u32, index: u32) {
    plan.confirm_array(job_id, index);
}

/// What to add to the job's AdminComment if nothing of this run can have started; else NULL.
#[unsafe(no_mangle)]
extern "C" fn teesched_refusal_comment(
    plan: &Plan,
    job_id: u32,
    submitted: i64,
    is_batch_job: bool,
    nodes: u32,
) -> *mut c_char {
    if plan.stops_job(is_batch_job, nodes) {
        give(comment::refusal(job_id, submitted))
    } else {
        std::ptr::null_mut()
    }
}

/// In the forked task, as root.
#[unsafe(no_mangle)]
extern "C" fn teesched_prepare_task(plan: Option<&mut Plan>) {
    catch_panic(|| plan.map(Plan::prepare));
}

/// In the forked task, as the user. Sets `prefix` to the NULL-ended words that go before the task's
/// own, which last until it execs, or sets `message` to the reason for a refusal.
#[unsafe(no_mangle)]
extern "C" fn teesched_task(
    plan: Option<&Plan>,
    task: u32,
    prefix: &mut *const *mut c_char,
    message: &mut *mut c_char,
) -> Action {
    let unknown = || {
        Start::Refuse("neither this node nor the controller can say whether the job is tagged; submit it again".into())
    };
    let start = catch_panic(|| plan.map_or_else(unknown, |plan| plan.start(task)));
    let (action, words) = match start.unwrap_or_else(|| Start::Refuse(CRASHED.into())) {
        Start::Plain => return Action::Leave,
        Start::Launch(words) => (Action::Launch, words),
        Start::Record(words) => (Action::Record, words),
        Start::Refuse(reason) => {
            *message = give(reason);
            return Action::Refuse;
        }
    };
    *prefix =
        Vec::leak(words.into_iter().map(give).chain([std::ptr::null_mut()]).collect()).as_ptr();
    action
}

#[unsafe(no_mangle)]
extern "C" fn teesched_refusal_exit_code() -> u8 {
    teesched_common::EXIT_REFUSED
}
