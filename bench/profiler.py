"""What profiling costs a job, beside `perf stat` and `strace -c`.

Each job is a fixed amount of work. A plain and a profiled copy run at the same time, each on one
CPU, which the profiler must share. They swap CPUs ten times a second, so that the machine's load
slows both alike. Start-up is included. A job's first touch of its memory is not, since in a virtual
machine its time is the hypervisor's and varies severalfold. "No tool" shows the noise that remains.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np

SOURCE = Path(__file__).resolve().parents[1] / "tests/profiler/known.c"
PROFILE = [str(Path(sys.executable).with_name("teesched")), "profile", "-o", "profile.json", "--"]
# Without its capabilities, root is refused the tracepoints as an ordinary user is.
AS_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
OTHER_TOOLS = {
    "no tool": ["env"],
    **({"profiler as root": PROFILE} if AS_USER else {}),
    "perf stat": ["perf", "stat", "--"],
    "strace -c": ["strace", "-f", "-c", "--"],
}
CPUS = sorted(os.sched_getaffinity(0))
MAX_RATIO = 1.03
MAX_PROFILER_MIB = 30
MAX_TURNOVER_ERROR = 0.25
SGX1_EPC_MIB = 93
SWAP_S = 0.1


@dataclass(frozen=True)
class Job:
    mode: tuple[str, ...]
    trial_work: int
    seconds: int
    rounds: int
    min_samples: int = 1


JOBS = {
    "compute": Job(("compute",), trial_work=500, seconds=10, rounds=6),
    "io": Job(("io",), trial_work=100, seconds=10, rounds=6),
    "1GiB": Job(("passes", "1024"), trial_work=15, seconds=10, rounds=6),
    "4GiB": Job(("passes", "4096"), trial_work=8, seconds=60, rounds=2, min_samples=5),
}


def start(argv: list[str], cpu: int, folder: Path) -> tuple[subprocess.Popen[bytes], float]:
    pinned = ["taskset", "-c", str(cpu), *argv]
    now = time.perf_counter()
    return subprocess.Popen(pinned, cwd=folder, stdout=PIPE, stderr=DEVNULL), now


def elapsed(process: subprocess.Popen[bytes], started: float) -> float:
    allocating, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"failed: {process.args!r}")
    return time.perf_counter() - started - float(allocating or 0)


def threads(pid: int) -> Iterator[int]:
    """Yield every thread of a process and of its descendants."""
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            yield int(task.name)
            for child in (task / "children").read_text().split():
                yield from threads(int(child))


def slowdown(wrapper: list[str], command: list[str], turn: int, folder: Path) -> float:
    """Return the time of the wrapped command over that of the plain one."""
    order = -1 if turn % 2 else 1
    cpus = CPUS[:2]
    argvs = [[*wrapper, *command], command][::order]
    copies = [start(argv, cpu, folder) for argv, cpu in zip(argvs, cpus, strict=True)]
    with ThreadPoolExecutor(2) as pool:
        times = [pool.submit(elapsed, *copy) for copy in copies]
        while wait(times, SWAP_S).not_done:
            cpus.reverse()
            for (process, _), cpu in zip(copies, cpus, strict=True):
                for thread in threads(process.pid):
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread, [cpu])
    wrapped, plain = (future.result() for future in times[::order])
    return wrapped / plain


def sized(job: Job, folder: Path) -> list[str]:
    """Return the command that takes about `job.seconds` on this machine."""

    def command(work: int) -> list[str]:
        return ["./known", *job.mode, str(work)]

    trial_s = elapsed(*start(command(job.trial_work), CPUS[0], folder))
    return command(round(job.seconds * job.trial_work / trial_s))


def measure_overhead(name: str, rounds: int | None, alone: bool, folder: Path) -> bool:
    job = JOBS[name]
    command = sized(job, folder)
    ratios = [
        slowdown([*AS_USER, *PROFILE], command, turn, folder)
        for turn in range(rounds or job.rounds)
    ]
    ratio = statistics.median(ratios)
    samples: int = json.loads((folder / "profile.json").read_text())["footprint"]["samples"]
    others = [
        f"{tool} {slowdown(wrapper, command, 0, folder):.3f}x"
        for tool, wrapper in OTHER_TOOLS.items()
        if shutil.which(wrapper[0]) and not alone
    ]
    met = ratio <= MAX_RATIO and samples >= job.min_samples
    figures = [
        f"{ratio:.3f}x (target {MAX_RATIO}x)",
        f"{samples} footprint samples (target {job.min_samples})",
        f"rounds {min(ratios):.3f}x to {max(ratios):.3f}x",
        *others,
    ]
    print(f"profiler, {name} job: {', '.join(figures)}{'' if met else '  MISSED'}", flush=True)
    return met


def measure_turnover(folder: Path) -> bool:
    """Compare the curve with what a sweep over 512 MiB says that it covered."""
    met = True
    for mode, pace in [("crawl", "heavy work"), ("sweep", "light work"), ("stream", "memory")]:
        command = [*PROFILE, "./known", mode, "512", "512", "15"]
        true = float(subprocess.check_output(command, cwd=folder, stderr=DEVNULL))
        curve = json.loads((folder / "profile.json").read_text())["footprint"]["turnover"]
        ratio = float(np.interp(SGX1_EPC_MIB, *np.transpose(curve))) / true
        close = abs(ratio - 1) <= MAX_TURNOVER_ERROR
        print(
            f"profiler, turnover at the speed of {pace}: {ratio:.2f}x the true {true:.0f} MiB/s "
            f"(target within {MAX_TURNOVER_ERROR:.0%}){'' if close else '  MISSED'}"
        )
        met &= close
    return met


def tools_resident_mib(pid: int) -> float:
    """Return the peak resident size of the profiler and its helpers, without the job's shell."""
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    if status["Name"].strip() == "sh":
        return 0.0
    children = (process / f"task/{pid}/children").read_text().split()
    own = int(status["VmHWM"].split()[0]) / 1024
    return own + sum(tools_resident_mib(int(child)) for child in children)


def measure_memory(folder: Path) -> bool:
    """Watch a job that starts processes without pause, which is what could make a profiler grow."""
    churn = ["sh", "-c", "while :; do ./known hold 8 0.01 | ./known hold 4 0.02; done"]
    with subprocess.Popen([*PROFILE, *churn], cwd=folder, stderr=DEVNULL) as profiler:
        try:
            time.sleep(3)
            early = tools_resident_mib(profiler.pid)
            time.sleep(27)
            late = tools_resident_mib(profiler.pid)
        finally:
            profiler.terminate()
    met = late <= MAX_PROFILER_MIB
    print(
        f"profiler, memory with perf: {late:.1f} MiB after 30 s (target {MAX_PROFILER_MIB} MiB), "
        f"{late / early:.3f}x that after 3 s{'' if met else '  MISSED'}"
    )
    return met


def main() -> int:
    checks = {"turnover": measure_turnover, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*JOBS, *checks], default=[*JOBS, *checks])
    parser.add_argument("--rounds", type=int, help="rounds for each job; an even number")
    parser.add_argument("--alone", action="store_true", help="time only the profiler")
    args = parser.parse_args()
    if len(CPUS) < 2:
        raise SystemExit("this benchmark needs two CPUs")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["cc", "-O2", "-pthread", "-o", folder / "known", SOURCE], check=True)
        met = [
            checks[part](folder)
            if part in checks
            else measure_overhead(part, args.rounds, args.alone, folder)
            for part in args.only
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
