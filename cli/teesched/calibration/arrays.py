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
LINK_MIB = 512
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
        array = f"--array={','.join(map(str, tasks))}%{self.max_nodes}"
        options = [array, "--output=cases/%a.log", "--nodes=1", *self._native()]
        self._sbatch(directory, limit_s, options, "job.sh")

    def submit_link(self, directory: Path, task: int, limit_s: int, level: str) -> None:
        """Submit a job on two nodes, and then the same tagged: only Slurm can link guests."""
        both = [f"--output=cases/{task}.log", "--open-mode=append", "--nodes=2"]
        first = self._sbatch(
            directory, limit_s, [*both, *self._native()], "link.sh", str(task), "native"
        )
        tagged = [f"--tee={level}", f"--tee-platform={self.platform['name']}", "--tee-keep-time"]
        tagged += [f"--mem={LINK_MIB}", f"--dependency=afterany:{first.strip().partition(';')[0]}"]
        self._sbatch(directory, limit_s, [*both, *tagged], "link.sh", str(task), "inside")

    def _native(self) -> list[str]:
        """Return what puts an untagged job on whole nodes of the platform."""
        options = ["--mem=0"]
        if self.platform["constraint"]:
            options.append(f"--constraint={self.platform['constraint']}")
        # One unit finds a node that has the resource, and an exclusive job gets all of it.
        if gres := [*filter(None, (self.platform["key_slot_gres"], self.platform["epc_gres"]))]:
            options.append(f"--gres={','.join(f'{name}:1' for name in gres)}")
        return options

    def _sbatch(
        self, directory: Path, limit_s: int, options: Sequence[str], script: str, *words: str
    ) -> str:
        minutes = math.ceil(limit_s / 60)
        common = [
            f"--job-name={self.name}",
            f"--partition={self.platform['partition']}",
            f"--time={min(minutes, self.platform['max_time_min'] or minutes)}",
            f"--nice={NICE}",
            f"--chdir={directory}",
            "--exclusive",
            "--export=ALL",
            "--parsable",
        ]
        return _slurm("sbatch", *common, *options, *self.extra, str(directory / script), *words)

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
