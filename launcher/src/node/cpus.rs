//! The CPUs that this process may use, and how they share cores and sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use teesched_common::procfs::{self, parse_list};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cpus {
    /// The threads of each core of each socket.
    pub sockets: Vec<Vec<Vec<u32>>>,
    /// Whether they are all that the node has, as where jobs are not bound to CPUs.
    pub whole_node: bool,
}

impl Cpus {
    pub fn own() -> Self {
        let allowed = procfs::status("self", "Cpus_allowed_list").as_deref().map(parse_list);
        let folder = Path::new("/sys/devices/system/cpu");
        let online = procfs::read(folder.join("online")).map(|list| parse_list(&list));
        let mut usable = allowed.unwrap_or_default();
        usable.retain(|cpu| online.as_ref().is_none_or(|online| online.contains(cpu)));
        let own = Self::grouped(&usable, |cpu| {
            let read = |name| procfs::read(folder.join(format!("cpu{cpu}/topology/{name}")));
            let socket = read("physical_package_id").and_then(|id| id.trim().parse().ok());
            let core = read("thread_siblings_list").and_then(|list| parse_list(&list).pop_first());
            (socket.unwrap_or(0), core.unwrap_or(cpu))
        });
        Self { whole_node: online.is_none_or(|online| online == usable), ..own }
    }

    /// `place` names a CPU's socket and core.
    pub fn grouped(cpus: &BTreeSet<u32>, place: impl Fn(u32) -> (u32, u32)) -> Self {
        let mut sockets = BTreeMap::<u32, BTreeMap<u32, Vec<u32>>>::new();
        for cpu in cpus {
            let (socket, core) = place(*cpu);
            sockets.entry(socket).or_default().entry(core).or_default().push(*cpu);
        }
        let sockets = sockets.into_values().map(|cores| cores.into_values().collect()).collect();
        Self { sockets, whole_node: false }
    }

    pub fn cores(&self) -> impl Iterator<Item = &Vec<u32>> {
        self.sockets.iter().flatten()
    }

    pub fn count(&self) -> u32 {
        self.cores().map(Vec::len).sum::<usize>() as u32
    }
}
