//! The command's process tree: what it holds at one moment, and what it has used in all.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::prctl;
use nix::unistd::Pid;

use crate::procfs::{self, Family, Io, Rollup, Stat};
use crate::timeline::Level;

/// Sharing below this is the usual libraries, and is left in each process's resident size.
const NOTABLE_SHARING_MIB: f64 = 16.0;

#[derive(Debug, Clone, Copy)]
struct Process {
    stat: Stat,
    resident_mib: f64,
    /// The part of `resident_mib` that is counted under other processes.
    shared_mib: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub user_s: f64,
    pub system_s: f64,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    /// The peak of the largest single process, which the kernel knows exactly.
    pub largest_resident_mib: f64,
    pub io: Option<Io>,
}

impl Usage {
    pub fn cpu_s(&self) -> f64 {
        self.user_s + self.system_s
    }

    fn add_reaped(&mut self, used: &libc::rusage, io: Option<Io>) {
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        self.user_s += seconds(used.ru_utime);
        self.system_s += seconds(used.ru_stime);
        self.minor_faults += used.ru_minflt as u64;
        self.major_faults += used.ru_majflt as u64;
        self.voluntary_switches += used.ru_nvcsw as u64;
        self.involuntary_switches += used.ru_nivcsw as u64;
        self.largest_resident_mib = self.largest_resident_mib.max(used.ru_maxrss as f64 / 1024.0);
        self.add_io(io);
    }

    pub fn add_io(&mut self, io: Option<Io>) {
        if let Some(io) = io {
            let all = self.io.get_or_insert_default();
            all.read_bytes += io.read_bytes;
            all.written_bytes += io.written_bytes;
            all.calls += io.calls;
        }
    }
}

pub struct Tree {
    command: Pid,
    /// Children of the profiler that are not the command's: its helpers, and any it inherited.
    outsiders: HashSet<Pid>,
    processes: HashMap<Pid, Process>,
    reaped: Usage,
    /// Whether to count no memory or threads of Slurm's daemons, which natively are not the job's.
    pub leaves_slurm_out: bool,
    pub processes_seen: u64,
    pub largest_virtual_mib: f64,
}

impl Tree {
    /// Call while `command` is still held, and after every helper has started.
    pub fn new(command: Pid) -> Self {
        // Orphans then become our children, and stay in the tree.
        let _ = prctl::set_child_subreaper(true);
        let children = Family::now().children(Pid::this(), 1);
        Self {
            command,
            outsiders: children.into_iter().filter(|pid| *pid != command).collect(),
            processes: HashMap::new(),
            reaped: Usage::default(),
            leaves_slurm_out: false,
            processes_seen: 0,
            largest_virtual_mib: 0.0,
        }
    }

    /// Collects the children that have ended, and returns the command's end if it is among them.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        let mut exit = None;
        loop {
            let mut status = 0;
            // SAFETY: all zeroes is a valid rusage.
            let mut used: libc::rusage = unsafe { std::mem::zeroed() };
            // SAFETY: the pointers are to live values.
            let (pid, io) = Io::inherited_during(|| unsafe {
                libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut used)
            });
            if pid <= 0 {
                return exit;
            }
            self.processes.remove(&Pid::from_raw(pid));
            if !self.outsiders.remove(&Pid::from_raw(pid)) {
                self.reaped.add_reaped(&used, io);
            }
            if pid == self.command.as_raw() {
                exit = Some(ExitStatus::from_raw(status));
            }
        }
    }

    /// Walks the tree, parents first.
    pub fn refresh(&mut self) {
        let family = Family::now();
        let mut waiting = family.children(Pid::this(), 1);
        waiting.retain(|pid| !self.outsiders.contains(pid));
        let known = std::mem::take(&mut self.processes);
        while let Some(pid) = waiting.pop() {
            let (stat, memory) = (procfs::stat(pid), procfs::memory(pid));
            let Some(stat) = stat else { continue };
            let (resident_mib, peak_virtual_mib) = memory.unwrap_or_default();
            self.largest_virtual_mib = self.largest_virtual_mib.max(peak_virtual_mib);
            self.processes_seen += u64::from(!known.contains_key(&pid));
            let shared_mib = match known.get(&pid) {
                Some(old) if old.stat.forked_without_exec == stat.forked_without_exec => {
                    old.shared_mib
                }
                // Until its page tables are read, a fork is taken to share its parent's memory.
                None if stat.forked_without_exec => {
                    self.processes.get(&stat.parent).map_or(0.0, |p| notable(p.resident_mib))
                }
                _ => 0.0,
            };
            let shared_mib = shared_mib.min(resident_mib);
            self.processes.insert(pid, Process { stat, resident_mib, shared_mib });
            waiting.extend(family.children(pid, stat.threads));
        }
    }

    fn living(&self) -> impl Iterator<Item = (&Pid, &Process)> {
        let counts = |stat: &Stat| !(stat.zombie || (stat.is_slurms && self.leaves_slurm_out));
        self.processes.iter().filter(move |(_, process)| counts(&process.stat))
    }

    /// The threads that run or wait for a CPU. Call just after a refresh.
    pub fn runnable(&self) -> f64 {
        let of = |(pid, Process { stat, .. }): (&Pid, &Process)| match stat.threads {
            0 | 1 => f64::from(stat.runnable),
            threads => procfs::runnable_threads(*pid, threads),
        };
        self.living().map(of).sum()
    }

    /// Each living process, with its resident MiB.
    pub fn members(&self) -> Vec<(Pid, f64)> {
        self.living().map(|(pid, process)| (*pid, process.resident_mib)).collect()
    }

    /// Reads a process's page tables, which also shows how much of its memory is shared.
    pub fn rollup(&mut self, pid: Pid) -> Option<Rollup> {
        let rollup = procfs::rollup(pid)?;
        if let Some(process) = self.processes.get_mut(&pid) {
            let shared_mib = notable(rollup.resident - rollup.proportional);
            process.shared_mib = shared_mib.min(process.resident_mib);
        }
        Some(rollup)
    }

    pub fn level(&self) -> Level {
        let mut level = Level::default();
        let mut largest: f64 = 0.0;
        for (_, process) in self.living() {
            level.resident_mib += process.resident_mib - process.shared_mib;
            level.virtual_mib += process.stat.virtual_mib;
            level.threads += process.stat.threads;
            level.processes += 1;
            largest = largest.max(process.resident_mib);
        }
        level.resident_mib = level.resident_mib.max(largest);
        level
    }

    /// The CPU time used so far, as of the last refresh.
    pub fn cpu_s(&self) -> f64 {
        let unreaped = self.processes.values().map(|p| p.stat.user_s + p.stat.system_s);
        self.reaped.cpu_s() + unreaped.sum::<f64>()
    }

    /// Everything used so far, as of the last refresh.
    pub fn usage(&self) -> Usage {
        let mut usage = self.reaped;
        for (pid, Process { stat, .. }) in &self.processes {
            let (voluntary, involuntary) = procfs::switches(*pid);
            usage.user_s += stat.user_s;
            usage.system_s += stat.system_s;
            usage.minor_faults += stat.minor_faults;
            usage.major_faults += stat.major_faults;
            usage.voluntary_switches += voluntary;
            usage.involuntary_switches += involuntary;
            usage.add_io(Io::of(*pid));
        }
        usage
    }
}

fn notable(shared_mib: f64) -> f64 {
    if shared_mib < NOTABLE_SHARING_MIB { 0.0 } else { shared_mib }
}
