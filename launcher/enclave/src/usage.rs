//! The CPU time and memory that a process has used. Gramine measures none of it, but it runs each
//! process and thread as one of the node's, which Linux does measure.
//!
//! Nobody on the node waits for those processes. So a twin keeps a record of its process in a folder
//! that all twins share, and the parent's twin takes it when the parent has waited.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use teesched_common::procfs;

use crate::paths::LINKS;
use crate::report;
use crate::wire::{TICK_NS, Usage};

/// The folder, in the launch's directory.
pub const USAGE: &str = "usage";
/// A process that a signal kills may be gone before its twin looks, so the twin looks this often.
pub const RECORD_PERIOD: Duration = Duration::from_millis(100);
const BLOCK_BYTES: i64 = 512;

/// A process or thread of the node, and its last reading.
#[derive(Default)]
struct Task {
    id: i32,
    last: Usage,
}

pub struct Meter {
    folder: PathBuf,
    /// Linux does not count an SGX enclave's pages as resident.
    pub sees_memory: bool,
    process: Task,
    /// By their ids in the enclave.
    threads: HashMap<i64, Task>,
    children: Usage,
    /// The process's id in the enclave, as long as its parent needs a record.
    recorded_id: Option<i64>,
    recorded_at: Instant,
    recorded_ns: Option<i64>,
}

impl Meter {
    pub fn new(stage: &Path, sees_memory: bool) -> std::io::Result<Self> {
        // Through this link, a thread in Gramine learns its id on the node.
        symlink("/proc/thread-self/stat", stage.join(LINKS).join("thread"))?;
        Ok(Self {
            folder: stage.join(USAGE),
            sees_memory,
            process: Task::default(),
            threads: HashMap::new(),
            children: Usage::default(),
            recorded_id: None,
            recorded_at: Instant::now(),
            recorded_ns: None,
        })
    }

    /// In a new twin.
    pub fn forget(&mut self) {
        (self.process, self.threads, self.children, self.recorded_id) = Default::default();
    }

    /// The first thread has its process's id, both in the enclave and on the node.
    pub fn begin(&mut self, pid: i64, on_node: i64, has_parent: bool) {
        if on_node == 0 {
            report::stop(
                "a process could not read the node's /proc; raise `ulimit -n`, or use a VM",
            );
        }
        self.process.id = on_node as i32;
        self.add_thread(pid, on_node);
        self.recorded_id = has_parent.then_some(pid);
        self.record();
    }

    pub fn add_thread(&mut self, id: i64, on_node: i64) {
        self.threads.insert(id, Task { id: on_node as i32, last: Usage::default() });
    }

    /// What a thread has used, or with 0 the process. Then what the process's children have.
    pub fn read(&mut self, thread: i64) -> nix::Result<[Usage; 2]> {
        if thread == 0 {
            return Ok([self.process()?, self.children]);
        }
        let task = self.threads.get_mut(&thread).ok_or(Errno::EINVAL)?;
        let folder = format!("/proc/{}/task/{}", self.process.id, task.id);
        let exact = procfs::read(format!("{folder}/schedstat"));
        let exact_ns = exact.and_then(|text| text.split(' ').next()?.parse().ok());
        task.update(&folder, exact_ns.unwrap_or(0), self.sees_memory).ok_or(Errno::EINVAL)?;
        Ok([task.last, Usage::default()])
    }

    /// The twin does for the process what Linux would, so its time is system time.
    fn process(&mut self) -> nix::Result<Usage> {
        if let Some(exact_ns) = self.clock_ns() {
            self.process.update(&format!("/proc/{}", self.process.id), exact_ns, self.sees_memory);
        }
        let twin = getrusage(UsageWho::RUSAGE_SELF)?;
        Ok(self.process.last.plus(Usage {
            system_ns: (twin.user_time() + twin.system_time()).num_nanoseconds(),
            blocks_read: twin.block_reads(),
            blocks_written: twin.block_writes(),
            ..Usage::default()
        }))
    }

    fn clock_ns(&self) -> Option<i64> {
        Some(
            clock_getcpuclockid(Pid::from_raw(self.process.id)).ok()?.now().ok()?.num_nanoseconds(),
        )
    }

    pub fn record_if_due(&mut self) {
        if self.recorded_id.is_some() && self.recorded_at.elapsed() >= RECORD_PERIOD / 2 {
            self.recorded_at = Instant::now();
            let now_ns = self.clock_ns();
            if std::mem::replace(&mut self.recorded_ns, now_ns) != now_ns {
                self.record();
            }
        }
    }

    /// A link's target needs no space in the file system, and a rename replaces it whole.
    fn record(&mut self) -> Option<()> {
        let name = self.folder.join(self.recorded_id?.to_string());
        let figures: Figures = bytemuck::cast(self.process().ok()?.plus(self.children));
        let (text, draft) = (figures.map(|n| n.to_string()).join(" "), name.with_extension("new"));
        symlink(text, &draft).and_then(|()| fs::rename(draft, name)).ok()
    }

    pub fn end(&mut self) {
        self.record();
        self.recorded_id = None;
    }

    /// What a child that has ended used, with its own children.
    pub fn add_child(&mut self, pid: i64) -> Usage {
        let name = self.folder.join(pid.to_string());
        let text = fs::read_link(&name).unwrap_or_default();
        let _ = fs::remove_file(name);
        let figures: Vec<_> = text.to_string_lossy().split(' ').flat_map(str::parse).collect();
        let child = bytemuck::cast(Figures::try_from(figures).unwrap_or_default());
        self.children = self.children.plus(child);
        child
    }

    /// The process's `stat` on the node.
    pub fn stat(&self) -> Option<String> {
        procfs::read(format!("/proc/{}/stat", self.process.id))
    }
}

type Figures = [i64; size_of::<Usage>() / size_of::<i64>()];

// Fields of `stat`, as proc_pid_stat(5) numbers them.
const MINOR_FAULTS: usize = 10;
const MAJOR_FAULTS: usize = 12;
const USER_TICKS: usize = 14;
const SYSTEM_TICKS: usize = 15;

impl Task {
    /// Like Linux, divides the exact time as the ticks fell, and lets neither part run backwards.
    fn update(&mut self, folder: &str, exact_ns: i64, sees_memory: bool) -> Option<()> {
        let [stat, status, io] =
            ["stat", "status", "io"].map(|name| procfs::read(format!("{folder}/{name}")));
        let at = |number| procfs::stat_field::<i64>(stat.as_ref()?, number);
        let named = |text: &Option<String>, key| {
            procfs::field(text.as_ref()?, key)?.split(' ').next()?.parse::<i64>().ok()
        };
        let blocks = |key| Some(named(&io, key)? / BLOCK_BYTES);

        let (last, system_ticks) = (self.last, at(SYSTEM_TICKS)?);
        let ticks = at(USER_TICKS)? + system_ticks;
        let total_ns = exact_ns.max(ticks * TICK_NS).max(last.user_ns + last.system_ns);
        let system_ns =
            (total_ns / ticks.max(1) * system_ticks).clamp(last.system_ns, total_ns - last.user_ns);
        // A process that is ending has lost its memory already.
        self.last = Usage {
            user_ns: total_ns - system_ns,
            system_ns,
            peak_kib: named(&status, "VmHWM").filter(|_| sees_memory).unwrap_or(last.peak_kib),
            minor_faults: at(MINOR_FAULTS)?,
            major_faults: at(MAJOR_FAULTS)?,
            blocks_read: blocks("read_bytes").unwrap_or(last.blocks_read),
            blocks_written: blocks("write_bytes").unwrap_or(last.blocks_written),
        };
        Some(())
    }
}

impl Usage {
    fn plus(self, other: Self) -> Self {
        let [left, right]: [Figures; 2] = bytemuck::cast([self, other]);
        let sums: Figures = std::array::from_fn(|index| left[index] + right[index]);
        Self { peak_kib: self.peak_kib.max(other.peak_kib), ..bytemuck::cast(sums) }
    }
}
