//! Slurm's part in a job on several nodes: one real step, which takes the first node's invitation to
//! the others.
//!
//! For a batch script, each task of that step starts its node's guest and holds it. The tasks of an
//! `srun` from outside have started theirs already, so it only hands the invitation over.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use teesched_common::held;
use teesched_common::order::Order;
use teesched_common::site::PortRange;
use teesched_common::slurm::hostlist;

use super::commands::Commands;
use crate::job::Job;
use crate::link::{Convener, Invitation, Plan};

/// The word after this program's name, in that step.
pub const JOIN: &str = "join-guests";
/// Unlike a command line, a process's environment is closed to other users.
const VARIABLE: &str = "TEESCHED_SUMMONS";

/// What the step's tasks are told.
#[derive(Serialize, Deserialize)]
pub struct Summons {
    pub invitation: Invitation,
    /// The step whose guests are to meet. `None` if there are none yet.
    pub step: Option<u32>,
    /// The job's `--tee-record`.
    pub record: Option<PathBuf>,
}

impl Summons {
    /// For a task of that step.
    pub fn take(job: &mut Job) -> Result<Self> {
        let text = job.env.remove(OsStr::new(VARIABLE)).unwrap_or_default();
        serde_json::from_slice(text.as_bytes()).context("only teesched itself starts this step")
    }
}

pub struct FirstNode {
    commands: Commands,
    job_id: u32,
    own: String,
    list: String,
    ports: Option<PortRange>,
    step: Option<u32>,
    record: Option<PathBuf>,
    cwd: PathBuf,
    /// What decides which files a guest may write, and where its receipt goes.
    variables: Vec<(OsString, OsString)>,
}

impl FirstNode {
    /// `list` is Slurm's, of all the nodes. `step` is as in [`Summons`].
    pub fn new(job: &Job, order: &Order, list: String, step: Option<u32>) -> Self {
        let own = ["HOME", "PATH", "XDG_DATA_HOME"].map(|name| Some((name, job.variable(name)?)));
        let tmpdir = job.users_tmpdir();
        let variables = own.into_iter().flatten().chain(tmpdir.map(|dir| ("TMPDIR", dir.as_ref())));
        let hold = |name: &str| OsStr::from_bytes(&held::hold(name.as_bytes())).to_owned();
        Self {
            commands: Commands::of(job, order),
            job_id: order.job_id,
            own: job.variable("SLURMD_NODENAME").unwrap_or_default().to_string_lossy().into(),
            list,
            ports: job.platform.qemu.link_ports,
            step,
            record: order.record.clone(),
            cwd: job.cwd.clone(),
            variables: variables.map(|(name, value)| (hold(name), value.into())).collect(),
        }
    }

    /// The address from which this node reaches another. Its own name may stand for loopback.
    fn address_towards(&self, node: &str) -> Result<IpAddr> {
        // PrivateData may hide the node's record. The way to the controller is the last resort.
        let record = self.commands.scontrol(&["show", "node", node]).unwrap_or_default();
        let record = String::from_utf8_lossy(&record);
        let listed = record.split_whitespace().find_map(|word| word.strip_prefix("NodeAddr="));
        let resolve =
            |name: &str| (name, 1).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
        let controller = || {
            let host = self.commands.setting("SlurmctldHost[0]").ok()??;
            resolve(host.trim_end_matches(')').rsplit('(').next()?)
        };
        let towards = resolve(listed.unwrap_or(node)).or_else(controller);
        let towards = towards.with_context(|| format!("node {node} has no address"))?;
        let any: IpAddr = if towards.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // Connecting it sends nothing.
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(towards).with_context(|| format!("no route leads to node {node}"))?;
        Ok(socket.local_addr()?.ip())
    }

    /// A site with a firewall has opened these between its nodes.
    fn srun_ports(&self) -> Result<Option<PortRange>> {
        let range = |text: String| {
            let (first, last) = text.split_once('-')?;
            Some(PortRange { first: first.parse().ok()?, last: last.parse().ok()? })
        };
        Ok(self.commands.setting("SrunPortRange")?.and_then(range).filter(|ports| ports.first > 0))
    }
}

impl Convener for FirstNode {
    fn plan(&self) -> Result<Plan> {
        let names = hostlist::expand(&self.list)
            .with_context(|| format!("Slurm's list of nodes, {}, cannot be read", self.list))?;
        let other = names.iter().find(|name| **name != self.own).context("the job has one node")?;
        let ports = if self.ports.is_some() { self.ports } else { self.srun_ports()? };
        Ok(Plan { address: self.address_towards(other)?, names, ports })
    }

    fn invite(&self, plan: &Plan, invitation: &Invitation) -> Result<Box<dyn Read + Send>> {
        let others: Vec<&str> =
            plan.names.iter().map(String::as_str).filter(|name| *name != self.own).collect();
        let summons = Summons {
            invitation: invitation.clone(),
            step: self.step,
            record: self.record.clone(),
        };
        let mut srun = self.commands.own_step(self.job_id, "teesched-guests", others.len())?;
        srun.args([
            "--whole",
            "--ntasks-per-node=1",
            "--cpu-bind=none",
            "--kill-on-bad-exit=1",
            "--wait=0",
        ])
        .arg(format!("--nodelist={}", others.join(",")))
        .arg("--chdir")
        .arg(&self.cwd)
        .arg(std::env::current_exe()?)
        .arg(JOIN)
        .envs(self.variables.iter().cloned())
        // Slurm does not tell a step that is started by the job's id, and `--tee-record` asks.
        .env(OsStr::from_bytes(&held::hold(b"SLURM_JOB_NUM_NODES")), plan.names.len().to_string())
        .env(VARIABLE, serde_json::to_string(&summons)?);
        let (said, says) = os_pipe::pipe()?;
        srun.stdin(Stdio::null()).stdout(says.try_clone()?).stderr(says);
        let mut srun = srun.spawn().context("cannot run srun")?;
        std::thread::spawn(move || srun.wait());
        Ok(Box::new(said))
    }
}
