//! Readers for the files of /proc. A process may vanish at any moment, so each returns an option.

use std::fs::{self, File};
use std::io::Read;

use nix::unistd::Pid;
use teesched_common::procfs::{STATE, is_runnable, stat_field};
pub use teesched_common::procfs::{field, numbered_entries, read, status};

/// `PF_FORKNOEXEC` in linux/sched.h.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
}

fn mib(text: &str, key: &str) -> Option<f64> {
    Some(number(text, key)? as f64 / 1024.0)
}

/// /proc/PID/stat. Times and faults include the children that the process has reaped.
#[derive(Debug, Clone, Copy)]
#[allow(clippy::struct_excessive_bools)]
pub struct Stat {
    pub parent: Pid,
    pub zombie: bool,
    /// Its first thread runs, or waits for a CPU.
    pub runnable: bool,
    pub forked_without_exec: bool,
    /// By its name, one of the daemons that run a guest's steps.
    pub is_slurms: bool,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub user_s: f64,
    pub system_s: f64,
    pub threads: u64,
    pub virtual_mib: f64,
}

const SLURMS: [&str; 6] =
    ["(munged)", "(slurmctld)", "(slurmscriptd)", "(slurmd)", "(slurmstepd)", "(teesched-steps)"];

pub fn stat(pid: Pid) -> Option<Stat> {
    let text = read(format!("/proc/{pid}/stat"))?;
    let (state, at) = (stat_field::<char>(&text, STATE)?, |n| stat_field::<u64>(&text, n));
    // SAFETY: sysconf has no preconditions.
    let hertz = unsafe { libc::sysconf(libc::_SC_CLK_TCK) } as f64;
    Some(Stat {
        parent: Pid::from_raw(i32::try_from(at(4)?).ok()?),
        zombie: state == 'Z' && at(20)? <= 1,
        runnable: state == 'R',
        forked_without_exec: at(9)? & FORKED_WITHOUT_EXEC != 0,
        is_slurms: SLURMS.iter().any(|name| text.contains(name)),
        minor_faults: at(10)? + at(11)?,
        major_faults: at(12)? + at(13)?,
        user_s: (at(14)? + at(16)?) as f64 / hertz,
        system_s: (at(15)? + at(17)?) as f64 / hertz,
        threads: at(20)?,
        virtual_mib: at(23)? as f64 / 1_048_576.0,
    })
}

/// How many of a process's threads run or wait for a CPU. Of very many, some stand for the rest.
pub fn runnable_threads(pid: Pid, threads: u64) -> f64 {
    let step = threads.div_ceil(32).max(1) as usize;
    let runs = |thread: &i32| is_runnable(format!("/proc/{pid}/task/{thread}/stat"));
    (numbered_entries(&format!("/proc/{pid}/task")).step_by(step).filter(runs).count() * step)
        as f64
}

/// Resident MiB now, and the largest address space so far.
pub fn memory(pid: Pid) -> Option<(f64, f64)> {
    let text = read(format!("/proc/{pid}/status"))?;
    Some((mib(&text, "VmRSS")?, mib(&text, "VmPeak")?))
}

/// /proc/PID/smaps_rollup, in MiB. Reading it walks every page table of the process.
#[derive(Debug, Clone, Copy)]
pub struct Rollup {
    pub resident: f64,
    pub proportional: f64,
    pub referenced: f64,
}

pub fn rollup(pid: Pid) -> Option<Rollup> {
    let text = read(format!("/proc/{pid}/smaps_rollup"))?;
    Some(Rollup {
        resident: mib(&text, "Rss")?,
        proportional: mib(&text, "Pss")?,
        referenced: mib(&text, "Referenced")?,
    })
}

/// What each of a process's descriptors leads to.
pub fn open_files(pid: Pid) -> impl Iterator<Item = String> {
    numbered_entries(&format!("/proc/{pid}/fd")).filter_map(move |fd| {
        fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?.into_os_string().into_string().ok()
    })
}

/// For one of [`open_files`].
pub fn socket_inode(target: &str) -> Option<u64> {
    target.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

pub fn clear_referenced(pid: Pid) -> bool {
    fs::write(format!("/proc/{pid}/clear_refs"), "1").is_ok()
}

/// The CPU time of a process's own threads. For one that is running it lags by up to a tick.
pub fn cpu_s(pid: Pid) -> Option<f64> {
    let now = nix::time::clock_getcpuclockid(pid).ok()?.now().ok()?;
    Some(std::time::Duration::from(now).as_secs_f64())
}

/// /proc/PID/io, which includes the children that the process has reaped.
#[derive(Debug, Clone, Copy, Default)]
pub struct Io {
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub calls: u64,
}

impl Io {
    fn parse(text: &str) -> Option<Self> {
        Some(Self {
            read_bytes: number(text, "rchar")?,
            written_bytes: number(text, "wchar")?,
            calls: number(text, "syscr")? + number(text, "syscw")?,
        })
    }

    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(&read(format!("/proc/{pid}/io"))?)
    }

    /// Runs `reap`, and returns what the child that it reaped had read and written. A zombie's own
    /// file is closed to its user, but the kernel adds its counts to ours.
    pub fn inherited_during<T>(reap: impl FnOnce() -> T) -> (T, Option<Self>) {
        let own = || {
            let mut buffer = [0; 512];
            let length = File::open("/proc/self/io").ok()?.read(&mut buffer).ok()?;
            Some((Self::parse(std::str::from_utf8(&buffer[..length]).ok()?)?, length as u64))
        };
        let before = own();
        let result = reap();
        let io = before.zip(own()).map(|((before, length), (after, _))| Self {
            read_bytes: after.read_bytes.saturating_sub(before.read_bytes + length),
            written_bytes: after.written_bytes.saturating_sub(before.written_bytes),
            calls: after.calls.saturating_sub(before.calls + 1),
        });
        (result, io)
    }
}

/// The voluntary and involuntary switches of a process's living threads.
pub fn switches(pid: Pid) -> (u64, u64) {
    numbered_entries(&format!("/proc/{pid}/task"))
        .filter_map(|thread| read(format!("/proc/{pid}/task/{thread}/status")))
        .fold((0, 0), |(voluntary, involuntary), text| {
            (
                voluntary + number(&text, "voluntary_ctxt_switches").unwrap_or(0),
                involuntary + number(&text, "nonvoluntary_ctxt_switches").unwrap_or(0),
            )
        })
}

/// Finds children: from the kernel's lists, or by one scan of /proc where it keeps none.
pub enum Family {
    Listed,
    Scanned(Vec<(Pid, Pid)>),
}

impl Family {
    pub fn now() -> Self {
        if fs::exists("/proc/thread-self/children").unwrap_or(false) {
            Self::Listed
        } else {
            Self::scan()
        }
    }

    fn scan() -> Self {
        let with_parent = |pid| Some((stat(pid)?.parent, pid));
        Self::Scanned(
            numbered_entries("/proc").map(Pid::from_raw).filter_map(with_parent).collect(),
        )
    }

    pub fn children(&self, pid: Pid, threads: u64) -> Vec<Pid> {
        let of_thread = |thread: i32| -> Vec<Pid> {
            let text = read(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
            text.split_whitespace().filter_map(|n| n.parse().ok()).map(Pid::from_raw).collect()
        };
        match self {
            Self::Listed if threads == 1 => of_thread(pid.as_raw()),
            Self::Listed => {
                numbered_entries(&format!("/proc/{pid}/task")).flat_map(of_thread).collect()
            }
            Self::Scanned(pairs) => pairs.iter().filter(|p| p.0 == pid).map(|p| p.1).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_finding_children_see_a_child() {
        let mut child = std::process::Command::new("sleep").arg("30").spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        let found = [Family::now(), Family::scan()].map(|f| f.children(Pid::this(), 2));
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(found.iter().all(|children| children.contains(&pid)), "{found:?}");
    }

    #[test]
    fn a_key_does_not_match_a_longer_one() {
        assert_eq!(number("Pss_Anon: 1 kB\nPss:  2 kB\n", "Pss"), Some(2));
    }
}
