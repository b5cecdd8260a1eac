"""Asking the installed Slurm."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path

from teesched._core import TeeschedError

TIMEOUT_S = 30
MAX_INCLUDE_DEPTH = 8


def program(name: str) -> str:
    """Return the path of a Slurm or munge program. Daemons are not on users' PATH."""
    found = shutil.which(name, path=_with_sbin())
    if found is None:
        raise TeeschedError(f"{name} is not installed; install Slurm and munge, or add it to PATH")
    return found


def is_installed(name: str) -> bool:
    return shutil.which(name, path=_with_sbin()) is not None


def ask(name: str, *arguments: str, remedy: str = "check that `sinfo` works here") -> str:
    """Return a command's output, or raise with its complaint."""
    try:
        result = subprocess.run(
            [program(name), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise TeeschedError(f"{name} did not answer; check that slurmctld is up") from error
    if result.returncode != 0:
        complaint = (result.stderr or result.stdout).strip().rpartition("\n")[2]
        raise TeeschedError(f"{name} failed: {complaint}; {remedy}")
    return result.stdout


@cache
def release() -> tuple[int, ...]:
    """Return the installed release, as (22, 5, 8). Only daemons tell it without a slurm.conf."""
    daemons = filter(is_installed, ("slurmctld", "slurmd"))
    version = ask(next(daemons, "scontrol"), "-V")
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def _with_sbin() -> str:
    return f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin"


def plugin_dir() -> Path:
    """Return the directory of Slurm's own plugins."""
    prefix = Path(program("scontrol")).resolve().parents[1]
    for pattern in ("lib/*/slurm-wlm", "lib64/slurm", "lib/slurm"):
        for plugin in prefix.glob(f"{pattern}/auth_munge.so"):
            return plugin.parent
    raise TeeschedError(f"Slurm's plugins are not under {prefix}; install slurm-wlm-basic-plugins")


def conf_path() -> Path:
    """Return slurm.conf, looking where Slurm's own commands do."""
    usual = (Path("/etc/slurm/slurm.conf"), Path("/run/slurm/conf/slurm.conf"))
    return Path(os.environ.get("SLURM_CONF") or next(filter(Path.exists, usual), usual[0]))


def conf_lines(path: Path, depth: int = 0) -> Iterator[str]:
    """Yield the lines of slurm.conf or plugstack.conf without comments, following includes."""
    try:
        text = path.read_text(errors="replace")
    except OSError as error:
        raise TeeschedError(f"cannot read {path}: {error.strerror}; check SLURM_CONF") from error
    for raw in text.replace("\\\n", "").splitlines():
        line = raw.partition("#")[0].strip()
        include = re.fullmatch(r"include\s+(\S+)", line, re.IGNORECASE)
        if include and depth < MAX_INCLUDE_DEPTH:
            pattern = (path.parent / include[1]).absolute()
            for included in sorted(Path("/").glob(str(pattern.relative_to("/")))):
                yield from conf_lines(included, depth + 1)
        elif line:
            yield line


def read_conf() -> dict[str, str]:
    """Return slurm.conf's settings by lower-case key: what a restart would load."""
    pairs = (line.partition("=") for line in conf_lines(conf_path()))
    return {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}


def show(entity: str) -> dict[str, dict[str, str]]:
    """Return the fields of each `partition` or `node` of the running cluster, by name."""
    records = {}
    for line in ask("scontrol", "--oneliner", "--all", "show", entity).splitlines():
        # A node's free-text fields come last, so the first of each key is Slurm's own.
        if pairs := re.findall(r"(?:^| )(\w+)=(\S*)", line):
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
    return {name: int(n) << 10 * " KMGT".index(unit or " ") for name, n, unit in items}
