"""Replay jobs on two sandboxes at once: one routes by the queue, and one has no snapshot of it.

The jobs are real, but only sleep. The platforms pass them through, so a job stretches its own
sleep by its platform's predicted slowdown.
"""

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from controller import TEESCHED, Cluster, cluster
from teesched.sandbox.settings import NODE_CPUS

SITE = """
[level.replay]
needs = ["replay"]
""" + "".join(
    f"""
[platform.{name}]
tee = "{tee}"
launcher = "command"
command = ["env"]
emulated = true
provides = ["replay"]
"""
    for name, tee in (("one", "sev"), ("two", "sev-snp"))
)
# A job sleeps this long for each hour that it asks for.
HOUR_S = 1.0
CPUS, HOURS = (1, 1, 1, 2, 2, 4), (1, 1, 1, 2, 2, 5)
SNAPSHOT_EVERY_S = 3
# Jobs, the work that arrives over what the favoured platform can do, and the target.
SCENARIOS = {"saturated": (1000, 1.2, 0.7), "not saturated": (200, 0.3, 1.05)}


class Job(NamedTuple):
    arrival_s: float
    cpus: int
    hours: int


def trace(count: int, load: float) -> list[Job]:
    draw = random.Random(1)
    gap_s = statistics.mean(CPUS) * statistics.mean(HOURS) * HOUR_S / NODE_CPUS / load
    jobs, now = [], 0.0
    for _ in range(count):
        now += draw.expovariate(1 / gap_s)
        jobs.append(Job(now, draw.choice(CPUS), draw.choice(HOURS)))
    return jobs


def replay(folder: Path, jobs: list[Job], *, snapshots: bool) -> tuple[float, Counter[str]]:
    """Return the mean seconds from submission to the end, and how many jobs each platform ran."""
    folder.mkdir()
    (folder / "site.toml").write_text(SITE)
    ends, over = folder / "ends", threading.Event()
    ends.touch()

    def keep_loading(running: Cluster) -> None:
        while snapshots and not over.wait(SNAPSHOT_EVERY_S):
            running.output(TEESCHED, "load")

    with (
        cluster(folder / "sandbox", additions=folder / "site.toml") as running,
        ThreadPoolExecutor(1) as timer,
    ):
        forecast = json.loads(running.output(TEESCHED, "predict", "--json", "--time=2:00:00"))
        slowdowns = {p["name"]: max(1, p["slowdown"]) for p in forecast["platforms"]}
        loading = timer.submit(keep_loading, running)
        try:
            start = time.time()
            for job in jobs:
                time.sleep(max(0, start + job.arrival_s - time.time()))
                one, two = (job.hours * HOUR_S * slowdowns[name] for name in ("one", "two"))
                work = f'if [ "$TEESCHED_PLATFORM" = one ]; then sleep {one}; else sleep {two}; fi'
                note = f'echo "$TEESCHED_PLATFORM {start + job.arrival_s} $(date +%s.%N)" >> {ends}'
                size = (f"-c{job.cpus}", f"--time={job.hours}:00:00", "--mem=100")
                running.time(
                    ["sbatch", "-Q", "--tee=replay", *size, "-o/dev/null", f"--wrap={work}; {note}"]
                )
            while running.output("squeue", "-h"):
                time.sleep(1)
        finally:
            over.set()
        loading.result()
    rows = [line.split() for line in ends.read_text().splitlines()]
    if len(rows) != len(jobs):
        raise SystemExit(f"only {len(rows)} of {len(jobs)} jobs ended well")
    mean_s = statistics.mean(float(end) - float(submitted) for _, submitted, end in rows)
    return mean_s, Counter(platform for platform, *_ in rows)


def main() -> int:
    missed = False
    for name, (count, load, target) in SCENARIOS.items():
        with (
            tempfile.TemporaryDirectory(prefix="teesched-bench-") as top,
            ThreadPoolExecutor() as pool,
        ):
            sides = [
                pool.submit(replay, Path(top, str(on)), trace(count, load), snapshots=on)
                for on in (False, True)
            ]
            (blind_s, _), (seeing_s, spread) = (side.result() for side in sides)
        ratio = seeing_s / blind_s
        missed |= ratio > target
        print(
            f"{name}, {count} jobs: {seeing_s:.1f} s against {blind_s:.1f} s, {ratio:.2f}x "
            f"(at most {target}); {dict(spread)}{'  MISSED' * (ratio > target)}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
