"""What the running and waiting jobs take of each node."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from teesched import _core, slurm
from teesched.slurm import scontrol
from teesched.slurm.scontrol import Fields

# A job with no time limit counts as this long.
ENDLESS_S = 24 * 3600
# A job that waits for any other reason, such as a hold or a quota, is in nobody's way.
_IN_LINE = ("None", "Resources", "Priority", "Nodes required", "ReqNodeNotAvail")
_COLUMNS = "State Reason Partition NodeList Feature tres-alloc tres-per-node TimeLeft admin_comment"


class _Jobs(NamedTuple):
    """Jobs that squeue shows alike, such as an array's tasks."""

    running: bool
    partitions: str
    nodes: str
    features: str
    # Over all of their nodes.
    amounts: dict[str, float]
    seconds: float


def stock(
    nodes: Mapping[str, Fields],
    all_nodes: Mapping[str, Fields],
    resources: Sequence[str],
    *,
    counts_memory: bool,
) -> list[dict[str, Any]]:
    """Return the snapshot's record of each of `nodes`."""
    stocks = {name: _idle(fields, resources) for name, fields in nodes.items()}
    shared = {name for fields in nodes.values() for name in fields["Partitions"].split(",")}
    # Jobs with the same choice of nodes are added up first, since both lists can be long.
    totals: Counter[tuple[str, str, str, str, str]] = Counter()
    for jobs in _jobs(shared, resources) if shared else ():
        where = (jobs.nodes, jobs.partitions, jobs.features)
        for resource in set(resources) - (set() if counts_memory else {"mem_mib"}):
            amount = jobs.amounts[resource]
            totals[*where, resource, "work"] += round(amount * jobs.seconds)
            if not jobs.running:
                totals[*where, resource, "asked"] += round(amount)
            elif resource not in ("cpus", "mem_mib"):
                totals[*where, resource, "free"] -= round(amount)

    @cache
    def choice(partitions: str, features: str) -> list[str]:
        wanted = set(_core.needed_features(features))
        return [
            name
            for name, fields in all_nodes.items()
            if set(partitions.split(",")) & set(fields.get("Partitions", "").split(","))
            and wanted <= set(scontrol.features(fields))
            and not _is_down(fields)
        ]

    @cache
    def held(hostlist: str) -> list[str]:
        return [name for name in _core.hostnames(hostlist) or () if name in all_nodes]

    for (hostlist, partitions, features, resource, key), total in totals.items():
        names = held(hostlist) or choice(partitions, features)
        for name in filter(stocks.__contains__, names):
            stocks[name][resource][key] += total / len(names)
    return [
        {
            "name": name,
            "features": scontrol.features(fields),
            "down": _is_down(fields),
            "stock": list(stocks[name].values()),
        }
        for name, fields in nodes.items()
    ]


def _idle(node: Fields, resources: Sequence[str]) -> dict[str, dict[str, float]]:
    sizes = {
        "cpus": int(node.get("CPUEfctv", node["CPUTot"])),
        "mem_mib": int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0)),
    }
    used = {"cpus": int(node["CPUAlloc"]), "mem_mib": int(node["AllocMem"])}
    return {
        name: {"size": size, "free": size - used.get(name, 0), "asked": 0, "work": 0}
        for name in resources
        for size in [sizes.get(name, scontrol.gres(node, name))]
    }


def _is_down(node: Fields) -> bool:
    state = node["State"]
    return "REBOOT" not in state and bool(re.search("DRAIN|FAIL|FUTURE|INVAL|^DOWN", state))


def _jobs(partitions: set[str], resources: Sequence[str]) -> Iterator[_Jobs]:
    columns = ",".join(f"{name}:\t" for name in _COLUMNS.split())
    table = slurm.ask(
        *("squeue", "--noheader", "--all", "--array", "--states=PD,R,CF,S"),
        *(f"--partition={','.join(partitions)}", f"--Format={columns}"),
    )
    for line, count in Counter(table.split("\n")).items():
        # Another plugin's part of AdminComment may have several lines.
        if line.count("\t") < len(_COLUMNS.split()):
            continue
        state, reason, partition, nodes, features, tres, gres, left, comment = line.split("\t", 8)
        if state == "PENDING" and not reason.startswith(_IN_LINE):
            continue
        own = scontrol.tres(tres)
        amounts = {name: _core.gres_total(gres, name) * own.get("node", 1) for name in resources}
        amounts |= {"cpus": own.get("cpu", 0), "mem_mib": own.get("mem", 0)}
        seconds: float = ENDLESS_S if left == "UNLIMITED" else scontrol.seconds(left) or 0
        # A tagged job's limit allows for the worst slowdown, and not the expected one.
        if decision := _core.read_comment(comment):
            seconds *= decision["slowdown"] / max(decision["high"], decision["slowdown"], 1)
        yield _Jobs(
            running=state != "PENDING",
            partitions=partition,
            nodes=nodes,
            features=features.removeprefix("(null)"),
            amounts={name: amount * count for name, amount in amounts.items()},
            seconds=seconds,
        )
