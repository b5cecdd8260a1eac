//! What the receipts of a job on several nodes must show together.
//!
//! A linked guest's report covers its roster, so a changed or removed roster breaks the binding.
//! A key that the host swapped in has no report, which only the other nodes' receipts can show.
//! These checks compare the receipts alone, so they also name the faults of emulated guests.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use teesched_common::receipt::{LINKED_FORMAT, Member, Receipt, Roster};

use crate::verification::{Check, Status, Topic, Verification};

/// A job that lost all of its nodes still gets a line that can be read.
const MAX_NAMED: usize = 8;

/// A receipt, and how it fared by itself.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub receipt: &'a Receipt,
    pub alone: &'a Verification,
}

/// Whether these checks apply. A roster may have been removed, so each sign of one counts.
pub fn concern(receipt: &Receipt) -> bool {
    receipt.roster.is_some() || receipt.format == LINKED_FORMAT || *job_nodes(receipt).end() > 1
}

/// Whether `receipt` is left over from a run before the one whose batch script left `batch`.
/// To pass it over hides nothing, since that run still needs a receipt from each of its guests.
pub fn is_of_earlier_run(receipt: &Receipt, batch: &Receipt) -> bool {
    concern(batch)
        && receipt.job_id == batch.job_id
        && receipt.decision == batch.decision
        && receipt.started_at < batch.started_at
        && !share_a_key(guests(receipt), guests(batch))
}

/// The checks of each of the first `named` parts. The other parts only serve those.
pub fn checks<'a>(parts: &[Part<'a>], named: usize) -> Vec<Vec<Check>> {
    let mut jobs = BTreeMap::<u32, Vec<Part>>::new();
    for part in parts {
        jobs.entry(part.receipt.job_id).or_default().push(*part);
    }
    // The receipts of one launch get one answer, so it is worked out once.
    let mut known = BTreeMap::new();
    let of_part = |&Part { receipt, .. }: &Part<'a>| {
        if !concern(receipt) {
            return Vec::new();
        }
        if let Some(fault) = fault_of_its_own(receipt) {
            return vec![Check { name: Topic::Nodes, status: Status::Failed, detail: fault }];
        }
        let launches: &mut Vec<(&Receipt, Vec<Check>)> =
            known.entry((receipt.job_id, launch(receipt))).or_default();
        if let Some((_, checks)) = launches.iter().find(|(first, _)| agree(first, receipt)) {
            return checks.clone();
        }
        let checks = together(receipt, &jobs[&receipt.job_id]);
        launches.push((receipt, checks.clone()));
        checks
    };
    parts[..named].iter().map(of_part).collect()
}

/// How many nodes the controller let the job have.
fn job_nodes(receipt: &Receipt) -> RangeInclusive<usize> {
    let most = receipt.decision.nodes.unwrap_or(1);
    receipt.decision.fewest_nodes.unwrap_or(most) as usize..=most as usize
}

fn in_words(nodes: &RangeInclusive<usize>) -> String {
    let (fewest, most) = (nodes.start(), nodes.end());
    if fewest == most { most.to_string() } else { format!("{fewest} to {most}") }
}

fn is_of_batch_job(receipt: &Receipt) -> bool {
    receipt.step_id.is_none() || receipt.decision.script_sha256.is_some()
}

/// The step whose guests these are. All steps of a batch job share the job's.
fn launch(receipt: &Receipt) -> Option<u32> {
    receipt.step_id.filter(|_| !is_of_batch_job(receipt))
}

pub fn guests(receipt: &Receipt) -> &[Member] {
    receipt.roster.as_ref().map_or(&[], |roster| &roster.guests)
}

fn place(receipt: &Receipt) -> Option<usize> {
    receipt.roster.as_ref().map(|roster| roster.own as usize)
}

/// Slurm's name for the receipt's node, or else its host name.
fn node(receipt: &Receipt) -> &str {
    place(receipt).and_then(|own| guests(receipt).get(own)).map_or(&receipt.node, |own| &own.node)
}

fn agree(one: &Receipt, other: &Receipt) -> bool {
    one.decision == other.decision && guests(one) == guests(other)
}

fn share_a_key(one: &[Member], other: &[Member]) -> bool {
    let keys: BTreeSet<_> = one.iter().map(|guest| guest.key).collect();
    other.iter().any(|guest| keys.contains(&guest.key))
}

fn fault_of_its_own(receipt: &Receipt) -> Option<String> {
    let (name, nodes) = (node(receipt), job_nodes(receipt));
    let fewest = if is_of_batch_job(receipt) { *nodes.start() } else { 1 };
    let Some(Roster { own, guests }) = &receipt.roster else {
        return (receipt.format == LINKED_FORMAT || fewest > 1).then(|| {
            format!("{name}'s receipt has no roster: its guest was never linked, or it was removed")
        });
    };
    let (mut names, mut keys, listed) = (BTreeSet::new(), BTreeMap::new(), guests.len());
    for Member { node, key } in guests {
        if !names.insert(node) {
            return Some(format!("{name}'s roster lists {node} twice"));
        }
        if let Some(first) = keys.insert(key, node) {
            return Some(format!("{name}'s roster gives {first} and {node} the same key"));
        }
    }
    if *own as usize >= listed {
        Some(format!("{name}'s roster of {listed} has no place {own} for its own guest"))
    } else if !(fewest..=*nodes.end()).contains(&listed) {
        let names = listing(guests.iter().map(|guest| guest.node.clone()).collect(), ", ");
        let count = in_words(&nodes);
        Some(format!("{name}'s roster lists {listed} ({names}), but the job's nodes were {count}"))
    } else {
        None
    }
}

/// `job` has every receipt with this one's job id, this one too.
fn together(receipt: &Receipt, job: &[Part]) -> Vec<Check> {
    let (mut absent, mut unverified) = (Vec::new(), Vec::new());
    for (index, Member { node, .. }) in guests(receipt).iter().enumerate() {
        let is_its_own =
            |part: &&Part| place(part.receipt) == Some(index) && agree(part.receipt, receipt);
        match job.iter().filter(is_its_own).max_by_key(|part| part.alone.verified) {
            None => absent.push(absence(node, receipt, job)),
            Some(Part { alone, .. }) if !alone.verified => {
                let faults = alone.checks.iter().filter(|check| check.status != Status::Passed);
                let names: BTreeSet<_> = faults.map(|check| check.name.to_string()).collect();
                let names = Vec::from_iter(names).join(", ");
                unverified.push(format!("{node}'s receipt {} fails {names}", alone.file));
            }
            Some(_) => {}
        }
    }
    let own_job: Vec<_> =
        job.iter().copied().filter(|part| part.receipt.decision == receipt.decision).collect();
    let fault = if absent.is_empty() { fault_of_launch(receipt, &own_job) } else { None };
    absent.extend(fault);
    let seen: BTreeSet<_> = own_job.iter().map(|part| node(part.receipt)).collect();
    let (seen, nodes, linked) = (seen.len(), job_nodes(receipt), guests(receipt).len());
    let (status, detail) = if !absent.is_empty() {
        (Status::Failed, listing(absent, "; "))
    } else if seen < *nodes.start() {
        let count = in_words(&nodes);
        // The controller signs the size of a job, but not that of a step.
        let why = "a step may use fewer; `sacct` shows what each used";
        (Status::Warning, format!("the receipts are from {seen} of the job's {count} nodes: {why}"))
    } else if linked == 0 {
        (Status::Passed, "it ran on one node, and was linked to no other".into())
    } else {
        (Status::Passed, format!("each of the {linked} guests left a receipt with the same keys"))
    };
    let mut checks = vec![Check { name: Topic::Nodes, status, detail }];
    if !unverified.is_empty() && !receipt.decision.emulated {
        let detail = listing(unverified, "; ");
        checks.push(Check { name: Topic::Peers, status: Status::Failed, detail });
    }
    checks
}

/// What can still be wrong when no guest of the roster is missing.
fn fault_of_launch(receipt: &Receipt, job: &[Part]) -> Option<String> {
    if is_of_batch_job(receipt) {
        let is_batch = |part: &Part| part.receipt.step_id.is_none() && agree(part.receipt, receipt);
        return (!job.iter().any(is_batch)).then(|| "the batch script has no receipt".into());
    }
    let mut tasks = job.iter().filter(|part| part.receipt.step_id == receipt.step_id);
    if let Some(other) = tasks.clone().find(|part| guests(part.receipt) != guests(receipt)) {
        let (name, file) = (node(other.receipt), &other.alone.file);
        return Some(format!("{name}'s receipt {file} {}", difference(receipt, other.receipt)));
    }
    let (here, is_linked) = (&receipt.node, receipt.roster.is_some());
    let there = &tasks.find(|part| !is_linked && part.receipt.node != *here)?.receipt.node;
    Some(format!("the step ran on {here} and {there}, but their receipts have no roster"))
}

/// Says that a guest of `receipt`'s roster has no receipt, and what lies in its stead.
fn absence(name: &str, receipt: &Receipt, job: &[Part]) -> String {
    let of_launch = || job.iter().filter(|part| launch(part.receipt) == launch(receipt));
    let nearest = of_launch()
        .filter(|part| node(part.receipt) == name)
        .max_by_key(|part| share_a_key(guests(part.receipt), guests(receipt)))
        // Without a roster a receipt has only a host name, which need not be Slurm's.
        .or_else(|| of_launch().find(|part| part.receipt.roster.is_none()));
    nearest.map_or(format!("{name} has no receipt"), |other| {
        let why = difference(receipt, other.receipt);
        format!("{name} has no receipt that agrees: {} {why}", other.alone.file)
    })
}

/// How `other` departs from `receipt`.
fn difference(receipt: &Receipt, other: &Receipt) -> String {
    let (ours, theirs) = (guests(receipt), guests(other));
    let named = |list: &[Member], guest: &Member| list.iter().any(|each| each.node == guest.node);
    let changed: Vec<_> = ours.iter().filter(|guest| !theirs.contains(guest)).collect();
    if other.decision != receipt.decision {
        "has another decision".into()
    } else if theirs.is_empty() {
        "has no roster".into()
    } else if ours.is_empty() {
        "has a roster, and this one has none".into()
    } else if !share_a_key(ours, theirs) {
        "has the keys of another run".into()
    } else if let Some(guest) = changed.iter().find(|guest| !named(theirs, guest)) {
        format!("does not list {}", guest.node)
    } else if let Some(guest) = theirs.iter().find(|guest| !named(ours, guest)) {
        format!("also lists {}", guest.node)
    } else if changed.is_empty() {
        "lists the guests in another order".into()
    } else {
        let nodes = changed.iter().map(|guest| guest.node.clone()).collect();
        format!("has another key for {}", listing(nodes, " and "))
    }
}

fn listing(mut items: Vec<String>, separator: &str) -> String {
    if items.len() > MAX_NAMED {
        let more = items.split_off(MAX_NAMED).len();
        items.push(format!("{more} more"));
    }
    items.join(separator)
}
