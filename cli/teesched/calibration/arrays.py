"""Submitting, watching and cancelling one run's job arrays, which share a job name."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from teesched._core import LEVEL_VARIABLES
from teesched.site import Platform
from teesched.slurm import ask

# Far below any ordinary job, and within the range that sbatch accepts.
NICE = 1_000_000
CANCEL_WAIT_S = 60
# These would tag the job, tie it to one that we are running in, or change what the commands do.
INHERITED = (
    *LEVEL_VARIABLES, "TEESCHED_PLATFORM", "SLURM_", "_SLURM_", "OMP_", "GOMP_",
    "SBATCH_WAIT", "SQUEUE_", "SCANCEL_",
)  # fmt: skip
KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class Queued(NamedTuple):
    running: bool
    reason: str


@dataclass(frozen=True)
class Arrays:
    """`extra` holds further sbatch options, which win over ours."""

    name: str
    platform: Platform
    max_nodes: int = 1
    extra: Sequence[str] = ()

    def submit(self, directory: Path, tasks: Sequence[int], limit_s: int) -> None:
        minutes = math.ceil(limit_s / 60)
        options = [
            f"--job-name={self.name}",
            f"--array={','.join(map(str, tasks))}%{self.max_nodes}",
            f"--partition={self.platform['partition']}",
            f"--time={min(minutes, self.platform['max_time_min'] or minutes)}",
            f"--nice={NICE}",
            f"--chdir={directory}",
            "--output=cases/%a.log",
            "--nodes=1",
            "--exclusive",
            "--mem=0",
            "--export=ALL",
            "--parsable",
        ]
        if self.platform["constraint"]:
            options.append(f"--constraint={self.platform['constraint']}")
        # One unit finds a node that has the resource, and an exclusive job gets all of it.
        if gres := [*filter(None, (self.platform["key_slot_gres"], self.platform["epc_gres"]))]:
            options.append(f"--gres={','.join(f'{name}:1' for name in gres)}")
        _slurm("sbatch", *options, *self.extra, str(directory / "job.sh"))

    def queued(self) -> list[Queued]:
        """Return the jobs that are pending, running or completing."""
        lines = _slurm("squeue", "--all", "--noheader", f"--name={self.name}", "--format=%t %r")
        states = (line.partition(" ") for line in lines.splitlines())
        return [Queued(state != "PD", reason) for state, _, reason in states]

    def cancel(self) -> None:
        """Cancel the jobs, and wait until they no longer write to the run's directory."""
        give_up = time.monotonic() + CANCEL_WAIT_S
        _slurm("scancel", "--quiet", f"--name={self.name}")
        while self.queued() and time.monotonic() < give_up:
            time.sleep(0.2)


def _slurm(*argv: str) -> str:
    own = {k: v for k, v in os.environ.items() if k in KEPT or not k.startswith(INHERITED)}
    remedy = "check the partition with sinfo, and pass what your site requires with --sbatch"
    return ask(*argv, env=own, remedy=remedy)
