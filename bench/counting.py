"""What the probe's counting run costs, whether one job gets one answer, and how wide that is.

A counting run's time is the CPU time of `--probe --no-ssbd`, less that of its two native runs.
It includes the profiler's own, and does not grow with other work on the machine.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL

import teesched
from teesched.system import native

SUITE = str(native.find("teesched-suite"))
MULTIPLY = "import numpy; a = numpy.ones((1200, 1200), '{}'); [a @ a for _ in range({})]"
# By the most that counting may take, as a multiple of the native time.
JOBS = {
    8: {
        "gzip": ["gzip", "--stdout", "numbers"],
        "sort": ["sort", "--parallel=1", "numbers"],
        "hash join": [SUITE, "hash-join", "--size", "256", "--rounds", "4"],
        "breadth-first search": [SUITE, "bfs", "--size", "128", "--rounds", "8"],
    },
    25: {
        "stencil": [SUITE, "stencil", "--size", "64", "--rounds", "200"],
        "OpenBLAS, doubles": [sys.executable, "-c", MULTIPLY.format("f8", 12)],
        "OpenBLAS, floats": [sys.executable, "-c", MULTIPLY.format("f4", 24)],
    },
}
# Eight processes at any size. Only the last one's work grows.
SCRIPT = 'for n in 1 2 3 4 5 6 7; do /bin/true; done; "$0" stencil --size 160 --rounds "$1"; true'
MAX_DISAGREEMENT = 1.25
MAX_VM_WIDTH = 1.5


def children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def profile(folder: Path, command: list[str], *options: str) -> float:
    """Write profile.json, and return the CPU seconds that it took."""
    argv = [str(native.find("teesched-profile")), *options, "--", *command]
    before = children_cpu_s()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(argv, cwd=folder, env=environment, stdout=DEVNULL, stderr=DEVNULL, check=True)
    return children_cpu_s() - before


def verdict(name: str, ratio: float, target: float) -> bool:
    print(f"{name}: {ratio:.2f}x (target {target}x){'  MISSED' * (ratio > target)}", flush=True)
    return ratio <= target


def measure_cost(folder: Path, name: str, command: list[str], target: float) -> bool:
    whole_s = profile(folder, command, "--probe", "--no-ssbd")
    saved = json.loads((folder / "profile.json").read_text())
    if "uncounted" in saved:
        raise SystemExit(f"{name} was not counted: {saved['uncounted']}")
    return verdict(f"counting {name}", whole_s / saved["cpu_s"] - 2, target)


@contextmanager
def busy_machine() -> Iterator[None]:
    """Keep two other processes on each CPU."""
    count = 2 * len(os.sched_getaffinity(0))
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def measure_agreement(folder: Path) -> list[bool]:
    def predicted(rounds: int) -> dict[str, float]:
        profile(folder, ["sh", "-c", SCRIPT, SUITE, str(rounds)], "--probe")
        forecast = teesched.predict(folder / "profile.json", mem="200M", cpus=1, time="1:00:00")
        return {p.name: p.slowdown for p in forecast.platforms if p.slowdown}

    def agree(name: str, one: dict[str, float], other: dict[str, float]) -> bool:
        ratio, worst = max((max(one[p] / other[p], other[p] / one[p]), p) for p in one)
        return verdict(f"{name}, at worst on {worst}", ratio, MAX_DISAGREEMENT)

    trial = [SUITE, "stencil", "--size", "160", "--seconds", "1"]
    in_a_second = int(subprocess.check_output(trial).split()[2])
    short, long = predicted(in_a_second), predicted(12 * in_a_second)
    with busy_machine():
        disturbed = predicted(in_a_second)
    return [
        agree("samples of 1 and 12 s", short, long),
        agree("a quiet and a busy machine", short, disturbed),
    ]


def measure_width(folder: Path) -> bool:
    profile(folder, [SUITE, "stencil", "--size", "64", "--rounds", "200"], "--probe")
    forecast = teesched.predict(folder / "profile.json", mem="2G", cpus=4, time="1:00:00")
    guests = [p for p in forecast.platforms if not p.tee.startswith("sgx")]
    width, widest = max((p.high / p.low, p.name) for p in guests if p.high and p.low)
    return verdict(f"a computing job's interval, widest on {widest}", width, MAX_VM_WIDTH)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        numbers = (f"{n * 2_654_435_761 % 2**32}\n" for n in range(2_000_000))
        (folder / "numbers").write_text("".join(numbers))
        met = [
            measure_cost(folder, job, command, target)
            for target, jobs in JOBS.items()
            for job, command in jobs.items()
        ]
        met += [*measure_agreement(folder), measure_width(folder)]
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
