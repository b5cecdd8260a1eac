use std::borrow::Cow;
use std::ffi::c_char;
use std::ptr;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use teesched_common::slurm::layout::Layout;

use super::{Action, CDaemon, CRASHED, Text, give, take, texts};
use crate::catch_panic;
use crate::controller::submission::{Memory, Submission, sets_level};
use crate::controller::{Answer, Controller};
use crate::options::Options;

/// Numbers are 0 where not given. A time of `u32::MAX` is unlimited.
#[repr(C)]
#[allow(clippy::struct_excessive_bools)]
struct CSubmission {
    name: Text,
    account: Text,
    partition: Text,
    features: Text,
    prefer: Text,
    default_partition: Text,
    qos: Text,
    reservation: Text,
    nodes: Text,
    excluded: Text,
    origin: Text,
    array: Text,
    burst_buffer: Text,
    script: Text,
    container: Text,
    submit_line: Text,
    tres_per_node: Text,
    other_tres: [Text; 3],
    argv: *const Text,
    environment: *const Text,
    spank_env: *const Text,
    memory: u64,
    begin: i64,
    deadline: i64,
    argc: u32,
    environment_size: u32,
    spank_env_size: u32,
    uid: u32,
    gid: u32,
    time_limit_min: u32,
    least_time_min: u32,
    min_nodes: u32,
    max_nodes: u32,
    min_cpus: u32,
    min_node_cpus: u32,
    signal: i32,
    tasks: u32,
    tasks_per_node: u32,
    cpus_per_task: u32,
    overcommit: bool,
    no_kill: bool,
    spreads: bool,
    signals_script: bool,
    has_memory: bool,
    memory_per_cpu: bool,
    heterogeneous: bool,
    cron: bool,
    exclusive: bool,
    held: bool,
    shrinks: bool,
    external: bool,
}

/// Only the message is set unless the job is to be launched.
#[repr(C)]
struct CRoute {
    message: *mut c_char,
    partition: *mut c_char,
    features: *mut c_char,
    tres_per_node: *mut c_char,
    admin_comment: *mut c_char,
    credential: *mut c_char,
    script: *mut c_char,
    /// NULL to leave it alone. Free it with `teesched_free_list`.
    environment: *mut *mut c_char,
    memory: u64,
    environment_size: u32,
    time_limit_min: u32,
    least_time_min: u32,
    min_nodes: u32,
    max_nodes: u32,
    /// 0 to leave them alone.
    tasks: u32,
    cpus: u32,
    memory_per_cpu: bool,
}

/// A panic leaves the caches whole, so a poisoned lock is as good as any.
fn controller() -> MutexGuard<'static, Controller> {
    static CONTROLLER: LazyLock<Mutex<Controller>> = LazyLock::new(Mutex::default);
    CONTROLLER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn submit(daemon: &CDaemon, c: &CSubmission) -> Answer {
    // SAFETY: Slurm keeps each list's length beside it.
    let [argv, environment, spank_env] =
        [(c.argv, c.argc), (c.environment, c.environment_size), (c.spank_env, c.spank_env_size)]
            .map(|(list, length)| unsafe { texts(list, length as usize) });
    let arguments: Vec<Cow<str>> = argv.iter().skip(1).filter_map(Text::given).collect();
    let tags = environment.iter().filter(|entry| entry.bytes().is_some_and(sets_level));
    let level_variables: Vec<Cow<str>> = tags.filter_map(Text::given).collect();
    let spank_env: Vec<Cow<str>> = spank_env.iter().filter_map(Text::given).collect();
    let other_tres: Vec<Cow<str>> = c.other_tres.iter().filter_map(Text::given).collect();
    let line = c.submit_line.given();
    let program = line.as_deref().and_then(|line| line.split(' ').next()).unwrap_or_default();
    let options = Options::read(spank_env.iter().map(AsRef::as_ref));
    let entries = || environment.iter().filter_map(Text::bytes).collect();
    controller().submit(
        &daemon.daemon(),
        &Submission {
            uid: c.uid,
            gid: c.gid,
            name: c.name.given().as_deref(),
            account: c.account.given().as_deref(),
            partition: c.partition.given().as_deref(),
            features: c.features.given().as_deref(),
            prefer: c.prefer.given().as_deref(),
            script: c.script.bytes(),
            arguments: arguments.iter().map(AsRef::as_ref).collect(),
            default_partition: c.default_partition.given().as_deref(),
            qos: c.qos.given().as_deref(),
            reservation: c.reservation.given().as_deref(),
            nodes: c.nodes.given().as_deref(),
            excluded: c.excluded.given().as_deref(),
            origin: c.origin.given().as_deref(),
            array: c.array.given().as_deref(),
            begin: Some(c.begin as f64).filter(|&time| time > 0.0),
            deadline: Some(c.deadline as f64).filter(|&time| time > 0.0),
            signal: Some(c.signal).filter(|&number| number > 0),
            signals_script: c.signals_script,
            burst_buffer: c.burst_buffer.given().is_some(),
            cron: c.cron,
            exclusive: c.exclusive,
            held: c.held,
            shrinks: c.shrinks,
            external: c.external,
            container: c.container.given().is_some(),
            heterogeneous: c.heterogeneous,
            salloc: c.script.bytes().is_none() && !program.ends_with("srun"),
            tres_per_node: c.tres_per_node.given().as_deref(),
            other_tres: other_tres.iter().map(AsRef::as_ref).collect(),
            level_variables: level_variables.iter().map(AsRef::as_ref).collect(),
            guests_environment: options.from_guest.then(entries),
            options,
            memory: c.has_memory.then_some(if c.memory_per_cpu {
                Memory::PerCpu(c.memory)
            } else {
                Memory::PerNode(c.memory)
            }),
            time_limit_min: Some(c.time_limit_min).filter(|&minutes| minutes > 0),
            least_time_min: Some(c.least_time_min).filter(|&minutes| minutes > 0),
            min_cpus: c.min_cpus,
            layout: Layout {
                min_nodes: c.min_nodes,
                max_nodes: c.max_nodes,
                named_nodes: 0,
                tasks: c.tasks,
                tasks_per_node: c.tasks_per_node,
                cpus_per_task: c.cpus_per_task,
                node_cpus: c.min_node_cpus,
                overcommit: c.overcommit,
                no_kill: c.no_kill,
                spreads: c.spreads,
            },
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn teesched_submit(daemon: &CDaemon, job: &CSubmission, out: &mut CRoute) -> Action {
    let say = |message: &str| give(format!("teesched: {message}"));
    match catch_panic(|| submit(daemon, job)).unwrap_or_else(|| Answer::Refuse(CRASHED.into())) {
        Answer::Leave(note) => {
            out.message = note.as_deref().map_or(ptr::null_mut(), say);
            Action::Leave
        }
        Answer::Refuse(message) => {
            out.message = say(&message);
            Action::Refuse
        }
        Answer::Launch(route) => {
            let list = |entries: &Vec<Vec<u8>>| {
                Box::into_raw(entries.iter().map(give).collect::<Box<[_]>>()).cast()
            };
            *out = CRoute {
                environment: route.environment.as_ref().map_or(ptr::null_mut(), list),
                environment_size: route.environment.map_or(0, |entries| entries.len() as u32),
                message: say(&route.message),
                partition: give(route.partition),
                features: route.features.map_or(ptr::null_mut(), give),
                tres_per_node: route.tres_per_node.map_or(ptr::null_mut(), give),
                admin_comment: give(route.admin_comment),
                credential: give(route.credential),
                script: route.script.map_or(ptr::null_mut(), give),
                memory: route.memory.mib(),
                memory_per_cpu: matches!(route.memory, Memory::PerCpu(_)),
                min_nodes: *route.nodes.start(),
                max_nodes: *route.nodes.end(),
                cpus: route.cpus.unwrap_or(0),
                tasks: route.tasks.unwrap_or(0),
                time_limit_min: route.time_limit_min.unwrap_or(u32::MAX),
                least_time_min: route.least_time_min.unwrap_or(0),
            };
            Action::Launch
        }
    }
}

/// # Safety
/// `list` is NULL, or is a route's with its length.
#[unsafe(no_mangle)]
unsafe extern "C" fn teesched_free_list(list: *mut *mut c_char, length: u32) {
    if !list.is_null() {
        let entries =
            unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(list, length as usize)) };
        for entry in entries {
            take(entry);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn teesched_start_controller(daemon: &CDaemon) {
    catch_panic(|| controller().start(&daemon.daemon()));
}

#[unsafe(no_mangle)]
extern "C" fn teesched_flush() {
    catch_panic(|| controller().flush());
}
