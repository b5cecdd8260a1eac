//! A job, and the cluster that it is submitted to, as the decision sees them.

use teesched_common::load::{Load, MemoryRules};
use teesched_common::profile::Profile;
use teesched_common::sealed::Header;
use teesched_common::site::{Launcher, Owner, Platform, Site};
use teesched_common::slurm::array::Array;
use teesched_common::slurm::layout::Layout;
use teesched_common::workload::Workload;

/// The memory of a node whose platform sets no limit.
const USUAL_NODE_MIB: u64 = 64 << 10;

/// A job as its user described it. Times and memory are the native job's.
#[derive(Debug, Clone, Default)]
#[allow(clippy::struct_excessive_bools)]
pub struct Request<'a> {
    /// Every level that applies, the site's minimums included.
    pub levels: Vec<String>,
    pub owner: Owner,
    /// 0 is the whole node.
    pub mem_mib: Option<u64>,
    /// `--mem-per-cpu`, of which `mem_mib` is the total.
    pub mem_per_cpu_mib: Option<u64>,
    pub cpus: Option<u32>,
    /// 0 counts as 1. Memory and CPUs are those of each.
    pub nodes: u32,
    /// Where the job has one, it gives the nodes on each platform. The other fields then describe
    /// the whole job on one node.
    pub layout: Option<Layout>,
    /// The job gets all of its node's CPUs.
    pub exclusive: bool,
    /// The tasks of an srun or salloc. `None` for a batch job.
    pub tasks: Option<u32>,
    /// An salloc, each of whose tasks may be a step of its own.
    pub has_steps: bool,
    pub ports: Vec<u16>,
    /// `--tee-record`.
    pub records: bool,
    /// Submitted by a job in a guest, whose files and variables must not reach code on a node.
    pub from_guest: bool,
    /// Infinite for no limit.
    pub time_s: Option<f64>,
    /// `--time-min`.
    pub least_time_s: Option<f64>,
    pub keep_time: bool,
    pub profile: Option<&'a Profile>,
    /// What a sealed job's batch script says of its bundle.
    pub bundle: Option<&'a Header>,
    pub max_slowdown: Option<f64>,
    pub platform: Option<&'a str>,
    pub partitions: Vec<&'a str>,
    pub constraint: Option<&'a str>,
    pub prefer: Option<&'a str>,
    /// The number of `--signal`.
    pub signal: Option<i32>,
    pub placement: Placement<'a>,
    pub cluster: Cluster<'a>,
}

/// Where and when Slurm may run the job.
#[derive(Debug, Clone, Default)]
pub struct Placement<'a> {
    pub uid: u32,
    /// Root or SlurmUser, whom a partition's groups do not keep out.
    pub is_admin: bool,
    /// The user, looked up in the groups that partitions admit.
    pub member: Owner,
    /// The host that the job is submitted from.
    pub origin: Option<&'a str>,
    pub qos: Option<&'a str>,
    pub reservations: Vec<&'a str>,
    /// `--nodelist` and `--exclude`, one name each and sorted.
    pub nodes: Vec<&'a str>,
    pub excluded: Vec<&'a str>,
    /// Seconds until `--begin`.
    pub begin_s: f64,
    /// Seconds until `--deadline`.
    pub deadline_s: Option<f64>,
    pub array: Option<Array>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Cluster<'a> {
    pub default_partition: Option<&'a str>,
    /// slurm.conf's, for the whole cluster.
    pub memory: MemoryRules,
    /// A fresh snapshot.
    pub load: Option<&'a Load>,
    /// Unix time.
    pub now: f64,
}

impl<'a> Request<'a> {
    /// What the model may take as known.
    pub fn workload(&self) -> Workload<'a> {
        Workload {
            mem_mib: self.mem_mib.filter(|&mib| mib > 0).map(|mib| mib as f64),
            cpus: self.cpus,
            nodes: self.nodes.max(1),
            time_s: self.time_s.filter(|time| time.is_finite()),
            profile: self.profile,
        }
    }

    /// As [`Self::workload`], but `--mem=0` is a large job unless a profile shows otherwise.
    pub fn workload_on(&self, platform: &Platform) -> Workload<'a> {
        let sampled_mib = self.profile.and_then(|profile| profile.peak_resident_mib);
        let mut workload = self.workload();
        if self.mem_mib == Some(0) && sampled_mib.is_none() {
            workload.mem_mib = Some(platform.max_mem_mib.unwrap_or(USUAL_NODE_MIB) as f64);
        }
        workload
    }

    /// The native time: a recording's, else the request's, else a sample's.
    pub fn native_s(&self) -> Option<f64> {
        self.workload().or_as_recorded().time_s.or_else(|| self.profile?.quiet_s())
    }

    /// The native time, where a recording of the job itself gives it.
    pub(super) fn recorded_s(&self) -> Option<f64> {
        self.workload().recording().and(self.workload().or_as_recorded().time_s)
    }

    /// Workflow tools and other plugins fill in a default partition for a user who named none.
    pub(super) fn prefers_partitions(&self, site: &Site) -> bool {
        self.partitions.iter().any(|&name| {
            let is_default = self.cluster.default_partition == Some(name)
                || site.default_partitions.iter().any(|default| default == name);
            !is_default || site.platforms.values().any(|platform| platform.partition() == name)
        })
    }

    /// How many guests or enclave trees may run at once. The tasks of one step share a guest.
    pub fn launchers(&self, platform: &Platform) -> u32 {
        let share_one = platform.launcher() == Launcher::Qemu && !self.has_steps;
        self.tasks.filter(|_| !share_one).unwrap_or(1).max(1)
    }
}
