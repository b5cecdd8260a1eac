//! Watching what one part of a running job exchanges with other nodes. The job notices nothing.

use std::collections::{BTreeMap, HashMap, HashSet};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use teesched_common::profile::{Crossing, Traffic};

use super::{Connection, Environment, Flow, connections};
use crate::footprint::own_cpu_s;
use crate::procfs::{self, numbered_entries};
use crate::tree::Tree;

/// The share of a CPU that the looks may take.
const BUDGET: f64 = 0.01;
/// A launcher's own variable comes before those that it inherits.
const RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK", "SLURM_PROCID"];
/// The devices of InfiniBand and RoCE, Omni-Path and Slingshot.
const RDMA: [&str; 3] = ["/dev/infiniband/", "/dev/hfi1", "/dev/cxi"];
const USES_RDMA: &str = "the job uses RDMA, which the kernel does not count; profile a sample \
                         with `teesched profile --probe -- mpirun ...`";
/// Ports below this are a service's, such as a web server's, and no rank's.
const FIRST_USER_PORT: u16 = 1024;

/// What some of a node's processes have exchanged with other nodes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Exchanged {
    by_rank: BTreeMap<u32, Flow>,
    pub uncounted: Option<String>,
}

impl Exchanged {
    pub fn add(&mut self, other: &Self) {
        for (rank, flow) in &other.by_rank {
            *self.by_rank.entry(*rank).or_default() += *flow;
        }
        self.uncounted = self.uncounted.take().or_else(|| other.uncounted.clone());
    }

    /// As the traffic of a job on so many nodes, of which this is the busiest.
    pub fn traffic(&self, nodes: u32) -> Traffic {
        let mut node = Flow::default();
        self.by_rank.values().for_each(|flow| node += *flow);
        let messages = self.by_rank.values().map(|flow| flow.busier().messages).max().unwrap_or(0);
        let crossing = Crossing { nodes, messages, bytes: node.busier().bytes };
        let across = if self.uncounted.is_none() { vec![crossing] } else { Vec::new() };
        Traffic { ranks: None, across, uncounted: self.uncounted.clone() }
    }
}

#[derive(Default)]
pub struct BetweenNodes {
    closed: Exchanged,
    /// By the socket's inode: its rank and counts, or `None` if it leads to no other node.
    open: HashMap<u64, Option<(u32, Flow)>>,
    next_look_s: f64,
}

impl BetweenNodes {
    /// Call just after the tree has been refreshed.
    pub fn look(&mut self, elapsed_s: f64, tree: &Tree) {
        if elapsed_s >= self.next_look_s && self.closed.uncounted.is_none() {
            let before_s = own_cpu_s();
            self.closed.uncounted = self.read(tree).err();
            self.next_look_s =
                elapsed_s + ((own_cpu_s() - before_s) / BUDGET).min(elapsed_s / 10.0);
        }
    }

    pub fn exchanged(&self) -> Exchanged {
        let mut all = self.closed.clone();
        for (rank, flow) in self.open.values().flatten() {
            *all.by_rank.entry(*rank).or_default() += *flow;
        }
        all
    }

    fn read(&mut self, tree: &Tree) -> Result<(), String> {
        let mut holders = HashMap::new();
        for (pid, _) in tree.members() {
            for target in procfs::open_files(pid) {
                if RDMA.iter().any(|device| target.starts_with(device)) {
                    return Err(USES_RDMA.into());
                }
                holders.extend(procfs::socket_inode(&target).map(|inode| (inode, pid)));
            }
        }
        let all = if holders.is_empty() { Vec::new() } else { connections()? };
        let mut neighbours = None;
        for own in all.iter().filter(|connection| holders.contains_key(&connection.inode)) {
            let entry = self.open.entry(own.inode).or_insert_with(|| {
                let rank = || Environment::of(holders[&own.inode]).number(&RANKS).unwrap_or(0);
                let is_here = own.peer.ip() == own.local.ip() || own.peer.ip().is_loopback();
                let crosses = if is_here {
                    neighbours.get_or_insert_with(|| of_neighbours(&all)).iter().any(
                        |other: &&Connection| (other.local, other.peer) == (own.peer, own.local),
                    )
                } else {
                    own.peer.port() >= FIRST_USER_PORT
                };
                crosses.then(|| (rank(), own.flow))
            });
            if let Some((_, flow)) = entry {
                *flow = own.flow;
            }
        }
        // The other end of a new connection has no inode until it is accepted.
        let waiting: HashSet<_> =
            all.iter().filter(|end| end.inode == 0).map(|end| (end.peer, end.local)).collect();
        for own in all.iter().filter(|own| waiting.contains(&(own.local, own.peer))) {
            if self.open.get(&own.inode).is_some_and(Option::is_none) {
                self.open.remove(&own.inode);
            }
        }
        self.open.retain(|inode, entry| {
            let is_open = holders.contains_key(inode);
            if let Some((rank, flow)) = entry.filter(|_| !is_open) {
                *self.closed.by_rank.entry(rank).or_default() += flow;
            }
            is_open
        });
        Ok(())
    }
}

/// The connections of the job's other nodes on this same machine, as in a sandbox.
fn of_neighbours(all: &[Connection]) -> Vec<&Connection> {
    let own = Environment::of(Pid::this());
    let is_neighbour = |pid: &Pid| {
        let other = Environment::of(*pid);
        other.get("SLURM_JOB_ID") == own.get("SLURM_JOB_ID")
            && other.get("SLURMD_NODENAME") != own.get("SLURMD_NODENAME")
    };
    let files = numbered_entries("/proc").map(Pid::from_raw).filter(is_neighbour);
    let inodes: HashSet<u64> =
        files.flat_map(procfs::open_files).filter_map(|file| procfs::socket_inode(&file)).collect();
    all.iter().filter(|connection| inodes.contains(&connection.inode)).collect()
}
