//! What Slurm would let a job have in a platform's partition, and whether it lets the job in.

use teesched_common::load::{Association, JobLimits, Load, MemoryRules, Partition};
use teesched_common::shape::MAX_NODES;
use teesched_common::site::{Owner, Platform};

use super::{Reason, Request};

pub(super) struct Rules {
    /// The longest time limit, and whose it is.
    pub time: Option<(u32, &'static str)>,
    /// CPUs times minutes.
    pub cpu_min: Option<u64>,
    pub memory: MemoryRules,
    pub min_nodes: u32,
    /// The most that the job may have in all, and whose limit that is.
    pub nodes: (u32, &'static str),
    pub cpus: Option<(u32, &'static str)>,
    pub mem_mib: Option<(u64, &'static str)>,
}

pub(super) fn apply(platform: &Platform, request: &Request, reasons: &mut Vec<Reason>) -> Rules {
    let known = request.cluster.load.and_then(|load| Some((load, load.partition(platform)?)));
    let slurms = known.map_or(request.cluster.memory, |(_, partition)| partition.memory);
    let mut rules = Rules {
        time: platform.max_time_min.map(|minutes| (minutes, "its limit")),
        cpu_min: None,
        min_nodes: 0,
        nodes: (MAX_NODES, "teesched's limit"),
        cpus: None,
        mem_mib: None,
        memory: MemoryRules {
            default_per_cpu_mib: platform.default_mem_per_cpu_mib.max(slurms.default_per_cpu_mib),
            max_per_cpu_mib: platform.max_mem_per_cpu_mib.or(slurms.max_per_cpu_mib),
            ..slurms
        },
    };
    let Some((load, partition)) = known else { return rules };
    // The partition's own association comes before the general one.
    let association = associations(load, request)
        .filter(|a| {
            a.partition.as_ref().is_none_or(|own| own.eq_ignore_ascii_case(&partition.name))
        })
        .max_by_key(|a| a.partition.is_some());
    let account = request.owner.account.as_deref().or(association.map(|a| a.account.as_str()));
    let qos = request.placement.qos.or_else(|| association?.default_qos.as_deref());
    // Newer releases take a list, and choose from it when the job starts.
    let qos = qos.filter(|name| !name.contains(',')).map(str::to_lowercase);
    // A user with none for the account may be newer than the snapshot.
    let is_elsewhere = association.is_none() && associations(load, request).next().is_some();
    let unassociated = (load.needs_association && is_elsewhere)
        .then(|| Reason::Closed { partition: partition.name.clone(), whom: "account" });
    if partition.state != "UP" {
        let (partition, state) = (partition.name.clone(), partition.state.clone());
        reasons.push(Reason::State { partition, state });
    }
    reasons.extend(closed(partition, request, account, qos.as_deref()).or(unassociated));

    let own = qos.and_then(|name| load.qos.get(&name));
    let partitions = partition.qos.as_ref().and_then(|name| load.qos.get(name));
    let order = if own.is_some_and(|qos| qos.over_partition_qos) {
        [own, partitions]
    } else {
        [partitions, own]
    };
    // The first that sets a limit decides it, even if a later one is stricter.
    let limits: Vec<(JobLimits, &str)> = (order.into_iter().flatten())
        .map(|qos| (qos.limits, "the QOS's limit"))
        .chain(association.map(|a| (a.limits, "your account's limit")))
        .collect();
    let wall = limits.iter().find_map(|(limits, whose)| Some((limits.wall_min?, *whose)));
    let max_time = partition.max_time_min.filter(|_| !own.is_some_and(|q| q.over_partition_time));
    let all = [rules.time, max_time.map(|minutes| (minutes, "its partition's limit")), wall];
    rules.time = all.into_iter().flatten().min_by_key(|(minutes, _)| *minutes);
    rules.cpu_min = limits.iter().find_map(|(limits, _)| limits.cpu_min);
    rules.cpus = limits.iter().find_map(|(limits, whose)| Some((limits.cpus?, *whose)));
    rules.mem_mib = limits.iter().find_map(|(limits, whose)| Some((limits.mem_mib?, *whose)));
    let nodes = limits.iter().find_map(|(limits, whose)| Some((limits.nodes?, *whose)));
    let max_nodes =
        partition.max_nodes.filter(|_| !own.is_some_and(|q| q.over_partition_max_nodes));
    let all = [max_nodes.map(|nodes| (nodes, "its partition's limit")), nodes];
    rules.nodes = all.into_iter().flatten().fold(rules.nodes, Ord::min);
    if !own.is_some_and(|qos| qos.over_partition_min_nodes) {
        rules.min_nodes = partition.min_nodes;
    }
    rules
}

/// The user's associations for the job's account.
fn associations<'a>(load: &'a Load, request: &Request) -> impl Iterator<Item = &'a Association> {
    let asked = request.owner.account.as_ref();
    let all = load.associations.get(&request.placement.uid).into_iter().flatten();
    all.filter(move |a| asked.map_or(a.is_default, |name| name.eq_ignore_ascii_case(&a.account)))
}

fn closed(
    partition: &Partition,
    request: &Request,
    account: Option<&str>,
    qos: Option<&str>,
) -> Option<Reason> {
    // As in Slurm, a list of the allowed overrides one of the denied.
    let keeps_out = |allow: &[String], deny: &[String], name: &str| {
        let has = |list: &[String]| list.iter().any(|entry| entry.eq_ignore_ascii_case(name));
        if allow.is_empty() { has(deny) } else { !has(allow) }
    };
    let Partition { allow_groups, allow_accounts, deny_accounts, allow_qos, deny_qos, .. } =
        partition;
    let placement = &request.placement;
    let Owner { groups, unknown_groups, .. } = &placement.member;
    let is_outside = !allow_groups.is_empty()
        && !groups.iter().chain(unknown_groups).any(|group| allow_groups.contains(group));
    // Slurm tries a host's name with its domain and without.
    let is_barred = |host: &str| {
        let names = [host, host.split('.').next().unwrap_or(host)];
        names.iter().all(|name| keeps_out(&partition.allow_hosts, &[], name))
    };
    let whom = if partition.needs_reservation && placement.reservations.is_empty() {
        return Some(Reason::NeedsReservation);
    } else if !placement.is_admin && (partition.root_only || is_outside) {
        "user"
    } else if placement.origin.is_some_and(is_barred) {
        "host"
    } else if keeps_out(allow_accounts, deny_accounts, account.unwrap_or_default()) {
        "account"
    } else if qos.is_some_and(|qos| keeps_out(allow_qos, deny_qos, qos)) {
        "QOS"
    } else {
        return None;
    };
    Some(Reason::Closed { partition: partition.name.clone(), whom })
}
