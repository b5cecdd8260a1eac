"""The running cluster's nodes and partitions, as scontrol shows them."""

import re
from collections.abc import Collection, Mapping

from teesched import _core
from teesched.slurm import ask

Fields = Mapping[str, str]

# A value may hold spaces, and text that looks like a key, so each kind has its own end.
_FIELD = re.compile(
    r"""
      \A(PartitionName) = (.*)
    | \A(ReservationName) = (.*) (?=\ StartTime=)
    | ^\ {3} (AvailableFeatures|ActiveFeatures|Partitions|OS) = (.*)
    | ^\ {3} (Reason|Comment|Extra) = ((?s:.*?)) (?=\n\ {3}[A-Z]\w*= | \Z)
    | (?<!\S) (\w+) = (.*?) (?=\ +[A-Z]\w*= | $)
    """,
    re.MULTILINE | re.VERBOSE,
)


def show(entity: str) -> dict[str, dict[str, str]]:
    """Return the fields of each `partition`, `node` or `reservation`, by name."""
    name, records = f"{entity.capitalize()}Name", {}
    text = ask("scontrol", "--all", "show", entity)
    for record in re.split(rf"(?:\A|\n\n)(?={name}=)", text)[1:]:
        pairs = [
            [group for group in m.groups() if group is not None] for m in _FIELD.finditer(record)
        ]
        # Free text comes last, so the first of each key is Slurm's own.
        fields = {key: value.rstrip() for key, value in reversed(pairs)}
        records[fields[name]] = fields
    return records


def config() -> dict[str, str]:
    """Return the running controller's settings."""
    return dict(re.findall(r"(?m)^(\w+) += (.*)", ask("scontrol", "show", "config")))


def seconds(time: str) -> int | None:
    """Read `[[D-]HH:]MM:SS` as Slurm prints it. None is no limit."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", time)
    units = (86400, 3600, 60, 1)
    return match and sum(int(n) * s for n, s in zip(match.groups("0"), units, strict=True))


def minutes(limit: str) -> int | None:
    total = seconds(limit)
    return None if total is None else total // 60


def features(node: Fields) -> list[str]:
    return node.get("AvailableFeatures", "").split(",")


def nodes_in(
    partition: str, nodes: Mapping[str, Fields], feature: str | None = None
) -> dict[str, Fields]:
    """Return those of `show("node")` that are in a partition, and have the feature if any."""
    return {
        name: node
        for name, node in nodes.items()
        if partition in node.get("Partitions", "").split(",") and feature in (None, *features(node))
    }


def memory_rules(partition: Fields, config: Fields) -> dict[str, int]:
    """Return the default memory and the most for each CPU: the partition's, else the cluster's."""
    keys = {
        "DefMemPerCPU": "default_per_cpu_mib",
        "DefMemPerNode": "default_per_node_mib",
        "MaxMemPerCPU": "max_per_cpu_mib",
    }
    rules: dict[str, int] = {}
    for kind in ("DefMem", "MaxMem"):
        own, general = (
            {k: int(v) for k, v in fields.items() if k.startswith(kind) and v.isdigit() and int(v)}
            for fields in (partition, config)
        )
        rules |= {keys[key]: mib for key, mib in (own or general).items() if key in keys}
    return rules


def capacity(partition: Fields, nodes: Collection[Fields]) -> dict[str, int]:
    """Return the most that a job can have on one of these nodes, by teesched.toml's keys."""

    def most(field: str, cap: str) -> int:
        largest = max(int(node[field]) for node in nodes)
        return min(largest, int(partition[cap])) if partition.get(cap, "").isdigit() else largest

    return {
        "max_mem_mib": most("RealMemory", "MaxMemPerNode"),
        "max_cpus": most("CPUTot", "MaxCPUsPerNode"),
    }


def gres(node: Fields, name: str) -> int:
    return _core.gres_total(node.get("Gres", ""), name)


def kernels(partition: str) -> dict[str, str]:
    """Return the kernel release that each node of a partition last reported to Slurm."""
    systems = {name: node.get("OS", "") for name, node in nodes_in(partition, show("node")).items()}
    return {name: os.split()[1] for name, os in systems.items() if os.startswith("Linux ")}


def tres(listed: str) -> dict[str, int]:
    """Return the `cpu`, `node` and `mem`, in MiB, of a list such as `cpu=4,mem=1.50G,node=2`."""
    amounts = {}
    for name, number, unit in re.findall(r"(?:^|,)(cpu|node|mem)=([\d.]+)([KMGTP]?)", listed):
        plain = "M" if name == "mem" else " "
        power = " KMGTP".index(unit or plain) - " KMGTP".index(plain)
        amounts[name] = round(float(number) * 1024.0**power)
    return amounts
