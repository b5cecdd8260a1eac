"""The running cluster's nodes and partitions, as scontrol shows them."""

import re
from collections.abc import Collection, Mapping

from teesched.slurm import ask

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def show(entity: str) -> dict[str, dict[str, str]]:
    """Return the fields of each `partition` or `node` of the running cluster, by name."""
    records = {}
    for line in ask("scontrol", "--oneliner", "--all", "show", entity).splitlines():
        # A node's free-text fields come last, so the first of each key is Slurm's own.
        if pairs := re.findall(r"(?:^| )(\w+)=((?:(?<= OS=)Linux )?\S*)", line):
            records[pairs[0][1]] = dict(reversed(pairs))
    return records


def minutes(limit: str) -> int | None:
    """Read `[D-]HH:MM:SS` as scontrol prints it. None is no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit)
    return (int(match[1] or 0) * 24 + int(match[2])) * 60 + int(match[3]) if match else None


def nodes_in(
    partition: str, nodes: Mapping[str, Mapping[str, str]]
) -> dict[str, Mapping[str, str]]:
    """Return those of `show("node")` that are in a partition."""
    return {
        n: node for n, node in nodes.items() if partition in node.get("Partitions", "").split(",")
    }


def capacity(partition: Mapping[str, str], nodes: Collection[Mapping[str, str]]) -> dict[str, int]:
    """Return the most that a job can have on one of these nodes, by teesched.toml's keys."""

    def most(field: str, cap: str) -> int:
        largest = max(int(node[field]) for node in nodes)
        return min(largest, int(partition[cap])) if partition.get(cap, "").isdigit() else largest

    return {
        "max_mem_mib": most("RealMemory", "MaxMemPerNode"),
        "max_cpus": most("CPUTot", "MaxCPUsPerNode"),
    }


def gres(node: Mapping[str, str]) -> dict[str, int]:
    """Return a node's GRES counts. Slurm prints 65536 as 64K."""
    items = re.findall(r"(?:^|,)([\w.-]+)(?::[\w.-]+)*:(\d+)([KMGT]?)", node.get("Gres", ""))
    return {name: int(n) * _UNITS[unit] for name, n, unit in items}


def kernels(partition: str) -> dict[str, str]:
    """Return the kernel release that each node of a partition last reported to Slurm."""
    systems = {name: node.get("OS", "") for name, node in nodes_in(partition, show("node")).items()}
    return {name: os.removeprefix("Linux ") for name, os in systems.items() if "Linux " in os}
