//! The node's NUMA layout, and spreading memory over it.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::Path;

use serde::Serialize;
use teesched_common::procfs::{self, parse_list};

/// Linux's largest configurable number of nodes.
const MAX_NODES: usize = 1024;

#[derive(Debug, Serialize)]
pub struct Node {
    pub id: u32,
    /// A list such as `0-7,64-71`.
    pub cpus: String,
    pub mem_mib: u64,
    pub epc_mib: u64,
}

/// Empty if the kernel has no NUMA support.
pub fn nodes(root: &Path) -> Vec<Node> {
    let entries =
        fs::read_dir(root.join("sys/devices/system/node")).into_iter().flatten().flatten();
    let mut nodes: Vec<Node> = entries
        .filter_map(|entry| {
            let id = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let read = |name| fs::read_to_string(entry.path().join(name)).unwrap_or_default();
            let first_number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
            let kib = read("meminfo").split_once("MemTotal:").and_then(|(_, n)| first_number(n));
            Some(Node {
                id,
                cpus: read("cpulist").trim().into(),
                mem_mib: kib.unwrap_or(0) >> 10,
                epc_mib: first_number(&read("x86/sgx_total_bytes")).unwrap_or(0) >> 20,
            })
        })
        .collect();
    nodes.sort_by_key(|node| node.id);
    nodes
}

/// The nodes that this process's CPUs are on and whose memory it may use.
pub fn own_nodes() -> Vec<u32> {
    let list = |key| procfs::status("self", key).as_deref().map(parse_list);
    let cpus = list("Cpus_allowed_list").unwrap_or_default();
    choose(&nodes(Path::new("/")), &cpus, list("Mems_allowed_list").as_ref())
}

fn choose(nodes: &[Node], cpus: &BTreeSet<u32>, allowed: Option<&BTreeSet<u32>>) -> Vec<u32> {
    let usable =
        nodes.iter().filter(|n| n.mem_mib > 0 && allowed.is_none_or(|a| a.contains(&n.id)));
    let near: Vec<u32> =
        usable.clone().filter(|n| !parse_list(&n.cpus).is_disjoint(cpus)).map(|n| n.id).collect();
    // CPUs can be on a node that has no memory of its own.
    if near.is_empty() { usable.map(|node| node.id).collect() } else { near }
}

/// Interleaves all that this process and its successors allocate. Safe between fork and exec.
pub fn interleave(nodes: &[u32]) -> io::Result<()> {
    let mut mask = [0u64; MAX_NODES / 64];
    for node in nodes.iter().map(|node| *node as usize).filter(|node| *node < MAX_NODES) {
        mask[node / 64] |= 1 << (node % 64);
    }
    // SAFETY: the kernel reads one bit fewer than it is told, which is all of `mask`.
    let result = unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_INTERLEAVE, mask.as_ptr(), MAX_NODES + 1)
    };
    nix::Error::result(result)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_follows_the_jobs_cpus() {
        let node = |id, cpus: &str, mem_mib| Node { id, cpus: cpus.into(), mem_mib, epc_mib: 0 };
        let nodes = [node(0, "0-3,16", 9), node(1, "4-7", 0), node(2, "8-11", 9), node(5, "", 9)];
        let chosen = |cpus, allowed: Option<&str>| {
            choose(&nodes, &parse_list(cpus), allowed.map(parse_list).as_ref())
        };
        assert_eq!(chosen("16", None), [0]);
        assert_eq!(chosen("2-9", None), [0, 2]);
        assert_eq!(chosen("2-9", Some("2,5")), [2]);
        assert_eq!(chosen("4", Some("0-2")), [0, 2]);
    }
}
