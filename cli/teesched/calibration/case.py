"""What a calibration measures, and how hard it tries."""

from dataclasses import dataclass, field
from typing import Literal

# In a command's words, this stands for the run's own copy of teesched-suite.
SUITE = "{suite}"


@dataclass(frozen=True)
class Case:
    """One program at one size and thread count: one task of the Slurm array, and one row.

    A kernel does as many rounds as fit both `native_s` natively and `platform_s` in the platform.
    """

    kind: Literal["survey", "startup", "kernel", "command", "link"]
    family: str
    workload: str
    argv: list[str]
    timeout_s: int
    variant: str = ""
    threads: int = 1
    mem_mib: int = 256
    native_s: float = 1.0
    platform_s: float = 5.0
    prepare: list[list[str]] = field(default_factory=list)

    def __str__(self) -> str:
        return " ".join(filter(None, [self.workload, self.variant, f"threads={self.threads}"]))


@dataclass(frozen=True)
class Effort:
    """`native_s` is a kernel's length. No new repeat starts once a case has run `allowance_s`."""

    quick: bool
    repeats: int
    native_s: float
    allowance_s: int
    timeout_s: int


QUICK = Effort(quick=True, repeats=3, native_s=0.2, allowance_s=6, timeout_s=60)
FULL = Effort(quick=False, repeats=5, native_s=2.0, allowance_s=120, timeout_s=900)


@dataclass(frozen=True)
class Machine:
    """What the survey job found on a node of the platform."""

    cpus: int
    mem_mib: int
    llc_mib: int
    programs: list[str]
