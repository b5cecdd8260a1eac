//! The settings of the guests' Slurm. It has the site's name and defaults and the job's nodes, and
//! its one job has the real one's id. So the job's own variables describe it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::getuid;
use serde::{Deserialize, Serialize};
use teesched_common::asked::command::has;
use teesched_common::slurm;
use teesched_protocol::{Node, Nodes};

use super::prolog;
use super::state::{CONTROLLER_PORT, FOLDER, SLURMD_PORT};
use crate::environment::variable;
use crate::{proxy, system};

/// The site's settings that decide what a step does.
const COPIED: &str = "KillOnBadExit KillWait MaxStepCount MaxTasksPerNode MpiDefault MpiParams \
    PluginDir PropagatePrioProcess PropagateResourceLimits PropagateResourceLimitsExcept \
    TaskPluginParam WaitTime";
/// And of its `SelectTypeParameters`, these.
const PLACING: &str = "CR_CORE_DEFAULT_DIST_BLOCK CR_ONE_TASK_PER_CORE CR_PACK_NODES";
/// A federation puts its cluster's number above these bits of a job's id.
const LOCAL_ID: u32 = (1 << 26) - 1;
/// The nodes' own limits end a job, and their link notices a lost guest. An emulated one is slow.
const FIXED: &str = "AuthType=auth/munge ProctrackType=proctrack/linuxproc \
    SelectType=select/cons_tres SlurmdParameters=config_overrides SlurmdTimeout=0 \
    MessageTimeout=100 MailProg=/bin/true ReturnToService=2 SlurmctldDebug=error SlurmdDebug=error \
    SchedulerType=sched/builtin SchedulerParameters=sched_interval=1 MaxJobCount=2";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub srun: PathBuf,
    /// By name. munge's key is one, so they travel only over the link.
    pub files: BTreeMap<String, Vec<u8>>,
}

/// The job's id in the guests' Slurm, which can give out no federation's.
pub fn inner_job_id(real: Option<u32>) -> u32 {
    real.map_or(1, |id| id & LOCAL_ID)
}

impl Settings {
    pub fn of_job(nodes: &Nodes, srun: PathBuf) -> Result<Self> {
        let (site, real_id) = (Site::ask(nodes, &srun)?, variable("SLURM_JOB_ID"));
        let mut key = vec![0; 128];
        File::open("/dev/urandom")?.read_exact(&mut key)?;
        let files = BTreeMap::from([
            ("munge.key-file".into(), key),
            ("plugstack.conf".into(), Vec::new()),
            ("cgroup.conf".into(), format!("CgroupPlugin={}\n", site.no_cgroups()).into()),
            ("slurm.conf".into(), slurm_conf(nodes, &site, inner_job_id(real_id)).into()),
            (prolog::FILE.into(), prolog::of_real_job().into()),
        ]);
        Ok(Self { srun, files })
    }
}

/// The words of `salloc`.
pub fn allocation(nodes: usize) -> Vec<String> {
    let named = [("job-name", "SLURM_JOB_NAME"), ("account", "SLURM_JOB_ACCOUNT")];
    let named =
        named.map(|(option, name)| Some(format!("--{option}={}", variable::<String>(name)?)));
    let whole = ["--no-shell", "--exclusive", "--mem=0", "--immediate=600"].map(String::from);
    whole
        .into_iter()
        .chain([format!("--nodes={nodes}")])
        .chain(named.into_iter().flatten())
        .collect()
}

/// What the site's Slurm says of itself. Outside a job, only its version is known.
struct Site {
    version: String,
    settings: BTreeMap<String, String>,
    /// By node.
    features: BTreeMap<String, String>,
}

impl Site {
    fn ask(nodes: &Nodes, srun: &Path) -> Result<Self> {
        let table = |text: Option<String>, mark| {
            let text = text.unwrap_or_default();
            let pairs = text.lines().filter_map(|line| line.split_once(mark));
            let pairs = pairs.map(|(key, value)| (key.trim().into(), value.trim().to_owned()));
            pairs.filter(|(_, value)| !value.is_empty() && !value.starts_with("(null")).collect()
        };
        let ask = |name, words: &[&str]| {
            proxy::output(name, words).context("cannot learn the settings of the site's Slurm")
        };
        let names: Vec<&str> = nodes.list.iter().map(|node| node.name.as_str()).collect();
        let list = format!("--nodes={}", names.join(","));
        // PrivateData may hide them. A step's --constraint is then refused.
        let features = ask("sinfo", &["-ahN", "--local", "--format=%N %b", &list]);
        Ok(Self {
            version: version(srun)?,
            settings: table(ask("scontrol", &["show", "config"])?, '='),
            features: table(features.unwrap_or_default(), ' '),
        })
    }

    fn get(&self, key: &str) -> &str {
        self.settings.get(key).map_or("", String::as_str)
    }

    /// A guest mounts none. Before 24.05 slurmd cannot be told so, but version 1's plugin is lazy.
    fn no_cgroups(&self) -> &'static str {
        let year = self.version.split([' ', '.']).find_map(|word| word.parse::<u32>().ok());
        if year >= Some(24) { "disabled" } else { "cgroup/v1" }
    }
}

fn version(srun: &Path) -> Result<String> {
    if let Some(of_node) = proxy::output("srun", &["--version"])? {
        return Ok(of_node);
    }
    // Slower than the node's answer. Unlike srun, it needs no slurm.conf to say this.
    let said = Command::new(slurm::daemon("slurmd", srun)?).arg("-V").output()?.stdout;
    Ok(String::from_utf8_lossy(&said).into())
}

fn slurm_conf(nodes: &Nodes, site: &Site, job_id: u32) -> String {
    let named = |name, otherwise: &str| variable(name).unwrap_or_else(|| otherwise.to_owned());
    let select = site.get("SelectTypeParameters").to_uppercase();
    let counted = if select.contains("MEMORY") { "CR_Core_Memory" } else { "CR_Core" };
    let placing = select.split(',').filter(|word| has(PLACING, word));
    let binds = ["affinity", "cgroup"].iter().any(|kind| site.get("TaskPlugin").contains(kind));
    let own = [
        ("ClusterName", named("SLURM_CLUSTER_NAME", "guest")),
        ("SlurmctldHost", format!("{}({})", short(nodes, nodes.first), nodes.address(nodes.first))),
        ("SlurmctldPort", CONTROLLER_PORT.to_string()),
        ("SlurmdPort", SLURMD_PORT.to_string()),
        ("SlurmUser", getuid().to_string()),
        ("SlurmdUser", getuid().to_string()),
        ("FirstJobId", job_id.to_string()),
        ("MaxJobId", LOCAL_ID.to_string()),
        ("AuthInfo", format!("socket={FOLDER}/munge.socket")),
        ("PlugStackConfig", format!("{FOLDER}/plugstack.conf")),
        ("StateSaveLocation", format!("{FOLDER}/controller")),
        ("SlurmdSpoolDir", format!("{FOLDER}/spool")),
        ("SlurmctldPidFile", format!("{FOLDER}/slurmctld.pid")),
        ("SlurmdPidFile", format!("{FOLDER}/slurmd.pid")),
        ("SlurmctldLogFile", format!("{FOLDER}/slurmctld.log")),
        ("SlurmdLogFile", format!("{FOLDER}/slurmd.log")),
        ("TaskProlog", prolog::PROLOG.into()),
        ("TmpFS", format!("{FOLDER}/tmp")),
        ("TaskPlugin", if binds { "task/affinity" } else { "task/none" }.into()),
        (
            "SelectTypeParameters",
            [counted].into_iter().chain(placing).collect::<Vec<_>>().join(","),
        ),
    ];
    let mut lines: Vec<String> = FIXED.split_whitespace().map(Into::into).collect();
    lines.extend(own.map(|(key, value)| format!("{key}={value}")));
    // A unit follows some of them.
    let copied = |key| Some(format!("{key}={}", site.get(key).split_whitespace().next()?));
    lines.extend(COPIED.split_whitespace().filter_map(copied));
    for (place, node @ Node { name, cpus, .. }) in nodes.list.iter().enumerate() {
        let (host, address, mib) = (short(nodes, place), nodes.address(place), memory_mib(node));
        let features = site.features.get(name).map(|all| format!(" Features={all}"));
        lines.push(format!(
            "NodeName={name} NodeHostname={host} NodeAddr={address} CPUs={cpus} RealMemory={mib}{}",
            features.unwrap_or_default()
        ));
    }
    let partition = named("SLURM_JOB_PARTITION", "guest");
    lines.push(format!("PartitionName={partition} Nodes=ALL Default=YES\n"));
    lines.join("\n")
}

fn short(nodes: &Nodes, place: usize) -> &str {
    nodes.hostname(place).split('.').next().unwrap_or_default()
}

/// What the script was told that it has on a node.
fn memory_mib(node: &Node) -> u64 {
    let by_cpu = variable("SLURM_MEM_PER_CPU").map(|mib: u64| mib * u64::from(node.cpus));
    let told = variable("SLURM_MEM_PER_NODE").into_iter().chain(by_cpu).max();
    told.filter(|mib| *mib > 0).or_else(|| Some(system::memory_kib("MemTotal")? >> 10)).unwrap_or(1)
}
