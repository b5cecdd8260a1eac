//! `teesched-launch detect`: what a node offers, and the lines that tell Slurm so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use teesched_core::site::Tee;

use crate::command::system_program;
use crate::host::{Host, slot_pool};
use crate::{numa, qemu};

const FORMAT: u32 = 1;

/// With a `root`, the programs of this machine are left out: they say nothing about that tree.
pub fn report(root: Option<&Path>) -> Result<Value> {
    let tree = root.unwrap_or(Path::new("/"));
    ensure!(
        tree.join("proc/cpuinfo").is_file(),
        "{} holds no proc/cpuinfo; give a directory with a node's proc/, sys/ and dev/",
        tree.display()
    );
    let host = Host::at(tree);
    let mut tees = Vec::new();
    let mut unavailable = BTreeMap::new();
    for tee in Tee::HARDWARE {
        match host.obstacle(tee) {
            None => tees.push(tee),
            Some(why) => drop(unavailable.insert(tee.name(), why)),
        }
    }
    let key_slots: BTreeMap<_, _> =
        tees.iter().filter_map(|tee| Some((slot_pool(*tee)?, host.key_slots(*tee)?))).collect();
    let epc_mib = Some(host.epc_mib()).filter(|mib| *mib > 0 && tees.contains(&Tee::Sgx1));
    let mut gres = key_slots.clone();
    gres.extend(epc_mib.map(|mib| ("epc", mib)));

    let hostname = host.read("proc/sys/kernel/hostname").unwrap_or_else(|| "localhost".into());
    let node = hostname.split('.').next().unwrap_or_default();
    let program = |name: &str| root.is_none().then(|| system_program(Path::new(name)).ok())?;
    let gramine = program("gramine-sgx").or_else(|| program("gramine-direct"));
    Ok(json!({
        "format": FORMAT,
        "node": node,
        "cpu": host.cpu_field("model name").next(),
        "cpus": host.cpu_field("processor").count(),
        "sockets": host.cpu_field("physical id").collect::<BTreeSet<_>>().len().max(1),
        "kernel": host.read("proc/sys/kernel/osrelease"),
        "versions": {
            "qemu": program(qemu::BINARY).and_then(|path| qemu::version(&path).ok()),
            "gramine": gramine.and_then(|path| gramine_version(&path)),
            "microcode": host.cpu_field("microcode").next(),
        },
        "tees": tees,
        "unavailable": unavailable,
        "c_bit": host.c_bit(),
        "key_slots": key_slots,
        "epc_mib": epc_mib,
        "numa": numa::nodes(tree),
        "slurm_conf": slurm_conf(node, &tees, &gres),
        "gres_conf": gres.iter().map(|(name, count)| {
            format!("NodeName={node} Name={name} Count={count} Flags=CountOnly")
        }).collect::<Vec<_>>(),
    }))
}

fn slurm_conf(node: &str, tees: &[Tee], gres: &BTreeMap<&str, u64>) -> Vec<String> {
    if tees.is_empty() {
        return Vec::new();
    }
    let features: Vec<_> = tees.iter().map(|tee| tee.name()).collect();
    let line = format!("NodeName={node} Features={}", features.join(","));
    if gres.is_empty() {
        return vec![line];
    }
    let names: Vec<_> = gres.keys().copied().collect();
    let counts: Vec<_> = gres.iter().map(|(name, count)| format!("{name}:{count}")).collect();
    vec![format!("GresTypes={}", names.join(",")), format!("{line} Gres={}", counts.join(","))]
}

/// The first line of `--version` reads `Gramine 1.9 (commit)`.
fn gramine_version(program: &Path) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    let mut words = text.lines().next()?.split_whitespace();
    words.find(|word| word.starts_with(|c: char| c.is_ascii_digit())).map(Into::into)
}
