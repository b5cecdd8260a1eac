//! Counting what MPI's ranks send each other, in a repeat that has them use TCP for it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use nix::unistd::Pid;
use teesched_common::process::shell_code;
use teesched_common::profile::{Crossing, Traffic};

use super::whole::Repeats;
use crate::procfs;
use crate::repeat::{Call, Observer, Tracee};
use crate::traffic::{Connection, Count, Environment, Flow, connections};

/// What takes Open MPI, MPICH, Intel MPI, UCX and libfabric off shared memory and RDMA.
const TRANSPORTS: [(&str, &str); 6] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,tcp"),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("I_MPI_FABRICS", "ofi"),
    ("UCX_TLS", "self,tcp"),
    ("FI_PROVIDER", "tcp"),
];
/// What keeps that TCP on loopback, over which MPICH's UCX fails.
const LOOPBACK: [&str; 6] = [
    "MPIR_CVAR_CH4_NETMOD=ofi",
    "OMPI_MCA_btl_tcp_if_include=lo",
    "OMPI_MCA_coll_hcoll_enable=0",
    "OMPI_MCA_coll_ucc_enable=0",
    "UCX_NET_DEVICES=lo",
    "FI_TCP_IFACE=lo",
];
const RANK: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK"];
/// A rank's own connections are read whenever it closes one, and every rank's at most this often.
const WHOLE_LOOKS: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Ranks {
    processes: HashMap<Pid, u32>,
    /// Each rank's ends of connections, by inode.
    ends: HashMap<u64, (u32, Connection)>,
    last_whole_look: Option<Instant>,
    fault: Option<String>,
}

pub fn count(repeats: &mut Repeats) -> Result<Traffic> {
    let settings = TRANSPORTS.iter().map(|(name, value)| format!("{name}={value}"));
    let words = ["env", "-u", "OMPI_MCA_btl_tcp_if_exclude"].into_iter().chain(LOOPBACK);
    let words: Vec<OsString> = words.map(String::from).chain(settings).map(Into::into).collect();
    let mut ranks = Ranks::default();
    let ended = repeats.repeater.run(&repeats.command.under(&words)?, &mut ranks)?;
    let code = shell_code(ended.exit);
    ensure!(
        Some(code) == repeats.first.exit_code,
        "with its ranks on TCP, the command exited with {code}; record the job with --tee-record"
    );
    if let Some(fault) = ranks.fault {
        bail!(fault);
    }
    let count = ranks.processes.values().max().map(|last| last + 1).filter(|count| *count > 1);
    let count = count.ok_or_else(|| anyhow!("it had no two ranks; profile a run with more"))?;
    let pairs = ranks.pairs();
    ensure!(
        !pairs.is_empty(),
        "no two ranks used TCP, so they are silent or their MPI has another way"
    );
    let doublings = (1..u32::BITS).map(|power| 1 << power).take_while(|nodes| *nodes < count);
    let across = doublings.chain([count]).map(|nodes| crossing(&pairs, count, nodes)).collect();
    Ok(Traffic { ranks: Some(count), across, uncounted: None })
}

/// What would cross if the ranks were on so many nodes, in blocks as Slurm places them.
fn crossing(pairs: &[(u32, u32, Count)], ranks: u32, nodes: u32) -> Crossing {
    let node_of = |rank: u32| (u64::from(rank) * u64::from(nodes) / u64::from(ranks)) as u32;
    let busiest = |group: &dyn Fn(u32) -> u32, figure: fn(Count) -> u64| {
        let mut flows: BTreeMap<u32, Flow> = BTreeMap::new();
        for (from, to, count) in pairs.iter().filter(|(a, b, _)| node_of(*a) != node_of(*b)) {
            flows.entry(group(*from)).or_default().sent += *count;
            flows.entry(group(*to)).or_default().received += *count;
        }
        flows.values().map(|flow| figure(flow.busier())).max().unwrap_or(0)
    };
    Crossing {
        nodes,
        messages: busiest(&|rank| rank, |count| count.messages),
        bytes: busiest(&node_of, |count| count.bytes),
    }
}

impl Ranks {
    /// Who sent how much to whom. A connection to anything but a rank is left out.
    fn pairs(&self) -> Vec<(u32, u32, Count)> {
        let ranks: HashMap<_, _> =
            self.ends.values().map(|(rank, end)| ((end.local, end.peer), *rank)).collect();
        let pair = |(from, end): &(u32, Connection)| {
            Some((*from, *ranks.get(&(end.peer, end.local))?, end.flow.sent))
        };
        self.ends.values().filter_map(pair).collect()
    }

    fn look(&mut self, closing: Pid) -> Result<(), String> {
        let is_whole = self.last_whole_look.is_none_or(|last| last.elapsed() > WHOLE_LOOKS);
        let mut ranks = HashMap::new();
        for (pid, rank) in self.processes.iter().filter(|(pid, _)| is_whole || **pid == closing) {
            let sockets = procfs::open_files(*pid).filter_map(|file| procfs::socket_inode(&file));
            ranks.extend(sockets.map(|inode| (inode, *rank)));
        }
        let owned = |end: Connection| Some((end.inode, (*ranks.get(&end.inode)?, end)));
        self.ends.extend(connections()?.into_iter().filter_map(owned));
        if is_whole {
            self.last_whole_look = Some(Instant::now());
        }
        Ok(())
    }
}

impl Observer for Ranks {
    /// A connection's counts end with it.
    const STOPS_AT: &[libc::c_long] = &[libc::SYS_close, libc::SYS_shutdown, libc::SYS_exit_group];

    fn exec(&mut self, tracee: Tracee) {
        let pid = Pid::from_raw(tracee.0);
        let environment = Environment::of(pid);
        let Some(rank) = environment.number(&RANK) else { return };
        self.processes.insert(pid, rank);
        let is_changed = |(name, value): &&(&str, &str)| {
            let mut parts: Vec<_> = environment.get(name).unwrap_or("").split(',').collect();
            parts.sort_unstable();
            parts.join(",") != *value
        };
        if let Some((name, _)) = TRANSPORTS.iter().find(is_changed) {
            self.fault = Some(format!(
                "the command sets {name} itself, so its ranks may not use TCP; probe it without that"
            ));
        }
    }

    fn enter(&mut self, tracee: Tracee, call: &Call) {
        let is_socket =
            |name: std::path::PathBuf| procfs::socket_inode(&name.to_string_lossy()).is_some();
        let closes = call.number == libc::SYS_exit_group
            || (Self::STOPS_AT.contains(&call.number)
                && tracee.name_of_file(call.arguments[0]).is_ok_and(is_socket));
        let process = closes.then(|| tracee.process()).flatten().map(Pid::from_raw);
        if let Some(Err(why)) =
            process.filter(|pid| self.processes.contains_key(pid)).map(|pid| self.look(pid))
        {
            self.fault = Some(why);
        }
    }
}
