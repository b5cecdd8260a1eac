"""The CPU time and memory of `teesched survey` for a million made-up jobs, with their steps."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from controller import TEESCHED
from teesched._core import SURVEY_COLUMNS

JOBS = 1_000_000
TARGET_S = 60
TARGET_MIB = 500
HEADINGS = SURVEY_COLUMNS.split(",")
PROGRAMS = ("bwa", "gatk", "star", "blastn", "gromacs", "relion", "rstan", "train", "plink")
STATES = ("COMPLETED",) * 16 + ("FAILED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED by 1000")


def clock(seconds: float) -> str:
    days, rest = divmod(int(seconds), 86400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def job(number: int, dice: random.Random) -> Iterator[dict[str, object]]:
    """Yield a job's own row and its steps'. Half of the jobs have a name like no other's."""
    nodes = dice.choice((2, 4, 16)) if dice.random() < 0.04 else 1
    cpus = nodes * dice.choice((1, 1, 1, 2, 4, 8, 16, 32, 64))
    mib, elapsed_s = cpus * dice.randrange(500, 8000), min(dice.lognormvariate(6.5, 2.2), 1e6)
    gpus = ",gres/gpu=1" * (dice.random() < 0.06)
    program, start = dice.choice(PROGRAMS), datetime(2026, 1, 1) + timedelta(seconds=30 * number)
    cpu_s = cpus * elapsed_s * dice.random()
    own: dict[str, object] = {
        "JobID": f"{number - number % 100 + 1}_{number % 100}" if number // 100 % 2 else number,
        "JobName": f"{program}_{''.join(dice.choices('klmnopqrst', k=9))}"
        if number % 2
        else program,
        "Account": f"lab{dice.randrange(80)}",
        "State": dice.choice(STATES),
        "Start": start.isoformat(),
        "End": (start + timedelta(seconds=int(elapsed_s))).isoformat(),
        "Elapsed": clock(elapsed_s),
        "AllocCPUS": cpus,
        "NNodes": nodes,
        "AllocTRES": f"billing={cpus},cpu={cpus}{gpus},mem={mib}M,node={nodes}",
        "TotalCPU": clock(cpu_s),
        "SystemCPU": clock(cpu_s * dice.random() / 10),
    }
    yield own | {"User": f"user{dice.randrange(900)}", "Partition": "normal"}
    steps = ["batch", "extern", *map(str, range(dice.choice((0, 0, 0, 1, 3))))]
    for step in steps:
        part = 0.0001 if step == "extern" else 1 / (len(steps) - 1)
        yield own | {
            "JobID": f"{own['JobID']}.{step}",
            "JobName": program if step.isdigit() else step,
            "NTasks": 1,
            "TotalCPU": clock(cpu_s * part),
            "MaxRSS": f"{int(1024 * mib * part * dice.random())}K",
            "MaxDiskRead": f"{part * dice.lognormvariate(6, 2):.2f}M",
            "MaxDiskWrite": f"{part * dice.lognormvariate(4, 2):.2f}M",
        }


def write(whole: Path, bare: Path) -> None:
    """`bare` is as `sacct -X` has it: no steps, and so no usage."""
    dice = random.Random(1)
    with whole.open("w") as steps, bare.open("w") as allocations:

        def line(row: dict[str, object]) -> str:
            return "|".join([str(row.get(heading, "")) for heading in HEADINGS]) + "\n"

        for file in (steps, allocations):
            file.write("|".join(HEADINGS) + "\n")
        for number in range(1, JOBS + 1):
            rows = list(job(number, dice))
            steps.writelines(map(line, rows))
            allocations.write(line(rows[0] | {"TotalCPU": "00:00:00", "SystemCPU": "00:00:00"}))


def measure(title: str, path: Path) -> bool:
    argv = [str(TEESCHED), "survey", "--json", f"--html={path}.html", str(path)]
    # With no site file, it asks every kind of TEE.
    env = os.environ | {"TEESCHED_CONFIG": "", "SLURM_CONF": f"{path}.absent/slurm.conf"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE) as running:
        assert running.stdout
        found = json.load(running.stdout)
        _, status, usage = os.wait4(running.pid, 0)
    if status or found["jobs"] != JOBS:
        raise SystemExit(f"a wrong survey: status {status}, {found['jobs']} jobs")
    cpu_s, mib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    is_met = cpu_s < TARGET_S and mib < TARGET_MIB
    print(
        f"{JOBS:,} jobs {title}, {path.stat().st_size >> 20} MiB, {len(found['platforms'])} TEEs: "
        f"{cpu_s:.1f} s of CPU time (under {TARGET_S}), {mib:.0f} MiB (under {TARGET_MIB})"
        f"{'  MISSED' * (not is_met)}"
    )
    return is_met


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="teesched-bench-") as top:
        whole, bare = Path(top, "whole.txt"), Path(top, "bare.txt")
        write(whole, bare)
        return int(not all([measure("with steps", whole), measure("without usage", bare)]))


if __name__ == "__main__":
    sys.exit(main())
