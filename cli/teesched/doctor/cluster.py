"""Whether the running cluster agrees with the site file."""

from collections.abc import Iterator, Mapping

from teesched import slurm
from teesched._core import TeeschedError, group_exists
from teesched.doctor import Finding
from teesched.site import Platform, Site
from teesched.slurm import scontrol
from teesched.slurm.scontrol import Fields


def check(site: Site) -> Iterator[Finding]:
    """Compare each platform with its partition and nodes."""
    try:
        partitions, nodes = scontrol.show("partition"), scontrol.show("node")
        config = scontrol.config()
    except TeeschedError as error:
        yield Finding("fail", "cluster", f"{error}; start slurmctld and munged, then check again")
        return
    accounts = _accounts()
    for rule in site.minimums:
        unknown = [f"partition {name}" for name in rule["partitions"] if name not in partitions]
        unknown += [f"group {name}" for name in rule["groups"] if not group_exists(name)]
        unknown += [
            f"account {n}" for n in rule["accounts"] if accounts and n.lower() not in accounts
        ]
        for what in unknown:
            message = f"there is no {what}, so the rule cannot match; correct the name"
            yield Finding("fail", f"minimum {rule['level']}", message)
    for name, platform in site.platforms.items():
        faults = list(_faults(platform, partitions, nodes, config))
        yield from (Finding("fail", f"platform {name}", fault) for fault in faults)
        if not faults:
            yield Finding(
                "ok", f"platform {name}", f"agrees with partition {platform['partition']}"
            )


def _accounts() -> list[str]:
    """Without slurmdbd there is no list, and a job may name any account."""
    try:
        return slurm.ask("sacctmgr", "-nP", "list", "accounts", "format=account").splitlines()
    except TeeschedError:
        return []


def _faults(
    platform: Platform,
    partitions: Mapping[str, Fields],
    nodes: Mapping[str, Fields],
    config: Fields,
) -> Iterator[str]:
    name, feature = platform["partition"], platform["constraint"]
    if name not in partitions:
        yield f"Slurm has no partition {name}; add it, or set `partition` to one of: " + ", ".join(
            partitions
        )
        return
    own = scontrol.nodes_in(name, nodes, feature)
    if not own:
        lack = f" with feature {feature}" if feature else ""
        yield f"partition {name} has no node{lack}; correct slurm.conf, or `constraint`"
        return

    limit = scontrol.minutes(partitions[name]["MaxTime"])
    if limit is not None and (platform["max_time_min"] or limit + 1) > limit:
        yield f"raised time limits would exceed partition {name}'s; set max_time_min = {limit}"
    limits = {"max_mem_mib": platform["max_mem_mib"], "max_cpus": platform["max_cpus"]}
    for key, largest in scontrol.capacity(partitions[name], own.values()).items():
        if (limits[key] or 0) > largest:
            yield f"{key} = {limits[key]} is more than a job can get; set {key} = {largest}"
    # The controller reads the cluster's limit by itself, but not a partition's.
    most = scontrol.memory_rules(partitions[name], config).get("max_per_cpu_mib")
    known = platform["max_mem_per_cpu_mib"] or scontrol.memory_rules({}, config).get(
        "max_per_cpu_mib"
    )
    if most is not None and (known or most + 1) > most:
        yield f"Slurm would multiply a job's CPUs in {name}; set max_mem_per_cpu_mib = {most}"
    for gres, needed in (
        (platform["key_slot_gres"], 1),
        (platform["epc_gres"], platform["epc_mib"]),
    ):
        short = [
            node
            for node, fields in own.items()
            if gres and scontrol.gres(fields, gres) < (needed or 1)
        ]
        if short:
            yield (
                f"{short[0]} has fewer than {needed} of GRES {gres}; add the lines that "
                "`teesched doctor` prints on that node to slurm.conf and gres.conf"
            )
