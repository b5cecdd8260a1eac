use std::borrow::Cow;
use std::ffi::c_char;

use teesched_core::site::Site;

use super::{Action, CHost, CRASHED, Text, give, texts};
use crate::last_good::LastGood;
use crate::node::{Facts, Plan, Record, Shelf, Start, Step, judge, judge_unrecorded};
use crate::unwound;

const PREFIX_WORDS: usize = 12;

#[repr(C)]
struct CStep {
    levels: Text,
    platform: Text,
    record: Text,
    program_dir: Text,
    mem_mib: u64,
    job_id: u32,
    step_id: u32,
    restarts: u32,
    uid: u32,
    tasks: u32,
    cpus: u32,
    batch: bool,
}

impl CStep {
    fn step(&self) -> Step {
        Step {
            levels: self.levels.owned(),
            platform: self.platform.owned(),
            record: self.record.owned(),
            program_dir: self.program_dir.path().unwrap_or_default(),
            job_id: self.job_id,
            id: (!self.batch).then_some(self.step_id),
            restarts: self.restarts,
            tasks: self.tasks,
            cpus: self.cpus,
            mem_mib: self.mem_mib,
        }
    }
}

#[repr(C)]
struct CJobInfo {
    admin_comment: Text,
    account: Text,
    partition: Text,
    constraints: Text,
    gid: u32,
    nodes: u32,
}

#[unsafe(no_mangle)]
extern "C" fn teesched_start_node(c_host: &CHost) {
    unwound(|| {
        let host = c_host.host();
        let _ = LastGood::<Site>::default().get(&host, &host.config);
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn teesched_prolog(c_host: &CHost, job_id: u32, environment: *const Text) {
    unwound(|| {
        let host = c_host.host();
        // A requeued job's earlier verdict must not stand in for one that cannot be written.
        Record::retire(&host, job_id);
        // SAFETY: an environment ends with a NULL entry.
        let length = (0..usize::MAX)
            .take_while(|&i| unsafe { *environment.add(i) }.bytes().is_some())
            .count();
        let entries: Vec<Cow<str>> =
            unsafe { texts(environment, length) }.iter().filter_map(Text::given).collect();
        let entries: Vec<&str> = entries.iter().map(AsRef::as_ref).collect();
        let Some(facts) = Facts::from_prolog(&entries) else { return };
        if let Err(error) =
            Record::new(facts.uid, judge(&host, &facts)).write(&host, Shelf::Running, job_id)
        {
            host.log(&format!("job {job_id} is not on record: {error}"));
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn teesched_epilog(host: &CHost, job_id: u32) {
    unwound(|| Record::retire(&host.host(), job_id));
}

#[unsafe(no_mangle)]
extern "C" fn teesched_plan(host: &CHost, step: &CStep) -> Option<Box<Plan>> {
    unwound(|| {
        let record = Record::read(&host.host(), Shelf::Running, step.job_id)
            .filter(|record| record.uid == step.uid)?;
        Some(Box::new(Plan::new(step.step(), record.verdict)))
    })?
}

#[unsafe(no_mangle)]
extern "C" fn teesched_plan_unrecorded(
    host: &CHost,
    step: &CStep,
    info: &CJobInfo,
) -> Option<Box<Plan>> {
    unwound(|| {
        let (host, account) = (host.host(), info.account.given());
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
        let earlier = Record::read(&host, Shelf::Ended, step.job_id).map(|record| record.verdict);
        let verdict = judge_unrecorded(&host, &facts, &comment, earlier);
        Box::new(Plan::new(step.step(), verdict))
    })
}

#[unsafe(no_mangle)]
extern "C" fn teesched_open_devices(plan: Option<&mut Plan>) {
    unwound(|| plan.map(Plan::open_devices));
}

#[unsafe(no_mangle)]
extern "C" fn teesched_task(
    plan: Option<&Plan>,
    task: u32,
    prefix: &mut [*mut c_char; PREFIX_WORDS],
    message: &mut *mut c_char,
) -> Action {
    let unknown = || {
        Start::Refuse("neither this node nor the controller can say whether the job is tagged; submit it again".into())
    };
    let start = unwound(|| plan.map_or_else(unknown, |plan| plan.start(task)));
    let (action, words) = match start.unwrap_or_else(|| Start::Refuse(CRASHED.into())) {
        Start::Plain => return Action::Leave,
        Start::Launch(words) => (Action::Launch, words),
        Start::Record(words) => (Action::Record, words),
        Start::Refuse(reason) => {
            *message = give(reason);
            return Action::Refuse;
        }
    };
    for (slot, word) in prefix.iter_mut().zip(words) {
        *slot = give(word);
    }
    action
}
