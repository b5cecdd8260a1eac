"""One launch, looked at from both sides: its start, files, locks, memory and tuning."""

import fcntl
import re
import secrets
import time
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from teesched.doctor.trial.launch import MEM_MIB, NODES, Launches
from teesched.doctor.trial.step import EMULATED, Step

# Only a guest starts other programs, since some enclave runtimes cannot.
SCRIPT = """
echo started
read -r word < given && echo "$word" > returned
if [ "$1" = qemu ]; then
    exec 9> held-inside
    flock -n 9
    flock -n -E 7 held-outside true; echo "lock $?"
    echo "idle $(cat /sys/devices/system/cpu/cpuidle/current_driver)"
    for round in first again; do
        rm -f /dev/shm/filled
        echo "before-$round"
        head -c "$2" /dev/zero > /dev/shm/filled
        echo "after-$round"
    done
fi
echo waiting
read -r word || :
"""


class Visit(NamedTuple):
    startup_s: float
    files_agree: bool
    locks_agree: bool
    idle_driver: str | None
    # What each NUMA node has gained since before the launch.
    grown_mib: dict[int, float]
    # Seconds for each GiB that a guest fills, the first time and the second.
    fill_s: list[float]


def visit(launches: Launches) -> Visit:
    folder, word = launches.folder, secrets.token_hex()
    (folder / "given").write_text(f"{word}\n")
    # Its spread over NUMA nodes shows only if it outweighs the rest of the launch.
    fill_mib = MEM_MIB * 3 // 4 if len(_used_mib()) > 1 else 32
    argv = [*launches.inside("--receipt"), "/bin/sh", "-c", SCRIPT, "trial"]
    before, began = _used_mib(), time.monotonic()
    with (
        (folder / "held-outside").open("w") as held,
        (folder / "held-inside").open("w") as other,
    ):
        fcntl.flock(held, fcntl.LOCK_EX)
        with launches.running([*argv, launches.platform["launcher"], f"{fill_mib}M"]) as job:
            assert job.stdout
            job.stdout.readline()
            startup_s = time.monotonic() - began
            seen, heard_at = {}, {}
            for line in takewhile(lambda line: line != "waiting\n", job.stdout):
                key, _, value = line.strip().partition(" ")
                seen[key], heard_at[key] = value, time.monotonic()
            grown = {node: mib - before[node] for node, mib in _used_mib().items()}
            locks_agree = seen.get("lock") == "7" and not _can_lock(other.fileno())
            files_agree = _holds(folder / "returned", f"{word}\n")
    fill_s = [
        (heard_at[f"after-{name}"] - heard_at[f"before-{name}"]) * 1024 / fill_mib
        for name in ("first", "again")
        if f"after-{name}" in heard_at
    ]
    return Visit(startup_s, files_agree, locks_agree, seen.get("idle"), grown, fill_s)


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_text() == text


def _can_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _used_mib() -> dict[int, float]:
    """No process maps the private pages of SNP and TDX, so only the nodes' totals show them."""
    used = {}
    for path in NODES.glob("node[0-9]*/meminfo"):
        figures = {key: int(n) for key, n in re.findall(r"(\w+): +(\d+)", path.read_text())}
        from_pool = figures.get("HugePages_Total", 0) - figures.get("HugePages_Free", 0)
        kib = figures["FilePages"] + figures["AnonPages"]
        used[int(path.parent.name.removeprefix("node"))] = kib / 1024 + 2 * from_pool
    return used


def files(seen: Visit) -> Step:
    if seen.files_agree:
        return Step("ok", "files", "it read the node's file, and the node read its file at once")
    remedy = "check that TMPDIR is on a file system that jobs may write"
    return Step("fail", "files", "a file did not pass from the node into it and back", remedy)


def locks(seen: Visit) -> Step:
    if seen.locks_agree:
        return Step("ok", "locks", "the guest and the node respect each other's")
    remedy = "check that flock is installed, and works on the file system of TMPDIR"
    return Step("fail", "locks", "the guest and the node do not see each other's", remedy)


def numa(seen: Visit, settings: Mapping[str, Any]) -> Step:
    nodes = settings["interleave_nodes"]
    if len(seen.grown_mib) < 2 or len(nodes) == 1:
        return Step("skip", "numa", "the trial's CPUs are on one NUMA node")
    if not nodes:
        return Step("warn", "numa", "memory is not interleaved", "remove `numa_policy`")
    grown = {node: max(seen.grown_mib[node], 0) for node in nodes}
    shown = ", ".join(f"{mib:.0f} MiB on node {node}" for node, mib in grown.items())
    if min(grown.values()) > 0.6 * max(grown.values()):
        return Step("ok", "numa", f"the guest's memory is spread: {shown}")
    remedy = "try again while the node is idle, and turn cpuset.memory_spread_page off"
    return Step("warn", "numa", f"the guest's memory is uneven: {shown}", remedy)


def memory(seen: Visit, *, emulated: bool) -> Step:
    """SNP and TDX guests accept most of their pages only when they first touch them."""
    first_s, again_s = seen.fill_s
    took = f"filling it took {first_s:.1f} s for each GiB at first, and then {again_s:.1f} s"
    return Step("ok", "memory", f"{took} {EMULATED}" if emulated else took)


def tuning(seen: Visit, settings: Mapping[str, Any]) -> Step:
    polls = seen.idle_driver == "haltpoll"
    if settings["idle_poll"] and not polls:
        fault = f"the guest should poll when idle, but its driver is {seen.idle_driver!r}"
        return Step("warn", "tuning", fault, "use a kernel with HALTPOLL_CPUIDLE=y")
    facts = (
        f"idle polling {'on' if polls else 'off'}",
        f"vCPUs {'pinned' if settings['pinned_cpus'] else 'not pinned'}",
        f"huge pages {settings['huge_pages']}",
    )
    return Step("ok", "tuning", ", ".join(facts))
