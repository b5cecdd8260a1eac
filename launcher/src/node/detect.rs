//! `teesched-launch detect`: what a node offers, and the lines that tell Slurm so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use teesched_common::site::Tee;

use super::hardware::Hardware;
use super::numa;

const FORMAT: u32 = 1;

/// `tree` holds the node's proc/, sys/ and dev/. The others are the versions of its runtimes.
pub fn report(tree: &Path, qemu: Option<&str>, gramine: Option<&str>) -> Result<Value> {
    ensure!(
        tree.join("proc/cpuinfo").is_file(),
        "{} holds no proc/cpuinfo; give a directory with a node's proc/, sys/ and dev/",
        tree.display()
    );
    let hardware = Hardware::at(tree);
    let mut tees = Vec::new();
    let mut unavailable = BTreeMap::new();
    for tee in Tee::HARDWARE {
        match hardware.obstacle(tee) {
            None => tees.push(tee),
            Some(why) => drop(unavailable.insert(tee.name(), why)),
        }
    }
    let key_slots: BTreeMap<_, _> = tees
        .iter()
        .filter_map(|tee| Some((tee.key_slot_pool()?, hardware.key_slots(*tee)?)))
        .collect();
    let epc_mib = Some(hardware.epc_mib()).filter(|mib| *mib > 0 && tees.contains(&Tee::Sgx1));
    let mut gres = key_slots.clone();
    gres.extend(epc_mib.map(|mib| ("epc", mib)));

    let hostname = hardware.read("proc/sys/kernel/hostname").unwrap_or_else(|| "localhost".into());
    let node = hostname.split('.').next().unwrap_or_default();
    Ok(json!({
        "format": FORMAT,
        "node": node,
        "cpu": hardware.cpu_field("model name").next(),
        "cpus": hardware.cpu_field("processor").count(),
        "sockets": hardware.cpu_field("physical id").collect::<BTreeSet<_>>().len().max(1),
        "kernel": hardware.read("proc/sys/kernel/osrelease"),
        "versions": {
            "qemu": qemu,
            "gramine": gramine,
            "microcode": hardware.cpu_field("microcode").next(),
        },
        "tees": tees,
        "unavailable": unavailable,
        "c_bit": hardware.c_bit(),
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
