"""Choosing the cases for one platform, and their order."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from teesched._core import TeeschedError
from teesched.calibration import link
from teesched.calibration.case import Case, Effort, Machine
from teesched.calibration.programs import Program
from teesched.site import Platform

STARTUP = "empty"
MEMORY_KERNELS = (
    "read", "stencil", "histogram", "bfs", "hash-join", "scan",
    "cg", "write", "sort", "pagerank", "radix-join", "sssp",
)  # fmt: skip
# Steps of arithmetic between two system calls, about a nanosecond each. The middle comes first.
WORK = {
    "filter": (6_000, 700, 60_000, 2_000, 20_000),
    "metadata": (20_000, 2_000, 200_000, 500, 6_000),
    "mixed": (3_000, 40_000, 600, 12_000, 150_000),
    "pipe": (30_000, 4_000, 300_000),
}
KERNELS = (STARTUP, "compute", "syscall", *WORK, "file", "fork", "heap", "locks", *MEMORY_KERNELS)
BUILT_IN = (*KERNELS, link.NAME)

# Slurm's default MaxArraySize, less the survey.
MAX_CASES = 1000
USUAL_LLC_MIB = 32
MAX_SIZE_MIB = 131_072
QUICK_MAX_SIZE_MIB = 192
# Above this, only the kernels whose rounds stay short are run.
LARGE_MIB = 4096
LARGE_KERNELS = ("scan", "read", "write")
# The share of the usual length for kernels that are all system calls: counting those takes ptrace.
BRIEF = 0.25
# In the platform, a kernel may take this many times the usual length.
STRETCH = 5


def check_names(only: Sequence[str], programs: Sequence[Program]) -> None:
    known = [*BUILT_IN, *(program.name for program in programs)]
    for name in only:
        if name not in known:
            raise TeeschedError(f"--only: unknown kernel {name!r}; choose from: {', '.join(known)}")


def plan(
    platform: Platform,
    machine: Machine,
    effort: Effort,
    programs: Sequence[Program],
    only: Sequence[str],
    has_link: bool = False,
) -> list[Case]:
    """Return one case of every family, then a second of each, so that any budget covers all."""
    planner = _Planner(platform, machine, effort)
    groups = {name: _unique(planner.kernel_cases(name)) for name in KERNELS}
    if not platform["can_fork"]:
        del groups["fork"]
    if has_link:
        groups[link.NAME] = [link.case(effort)]
    for program in programs:
        if set(program.needs) <= set(machine.programs):
            groups[program.name] = _unique(program.cases(planner.cpus, effort))
    chosen = [cases for name, cases in groups.items() if not only or name in only]
    cases = [case for turn in itertools.zip_longest(*chosen) for case in turn if case]
    if not cases:
        raise TeeschedError(f"none of {', '.join(only)} can run on this platform; name others")
    if len(cases) > MAX_CASES:
        raise TeeschedError(f"{len(cases)} cases are over the limit of {MAX_CASES}; use --only")
    return cases


def _unique(cases: Iterable[Case]) -> list[Case]:
    return list({str(case): case for case in cases}.values())


class _Planner:
    def __init__(self, platform: Platform, machine: Machine, effort: Effort) -> None:
        self.effort = effort
        self.cpus: int = min(machine.cpus, platform["max_cpus"] or machine.cpus)
        self.llc_mib: float = platform["llc_mib"] or machine.llc_mib or USUAL_LLC_MIB
        self.epc_mib: int | None = platform["epc_mib"]
        # Leaves room for a guest's overhead, and for an enclave rounded up to a power of two.
        memory = min(machine.mem_mib, platform["max_mem_mib"] or machine.mem_mib)
        self.max_mib: int = max(1, min(memory * 2 // 5, MAX_SIZE_MIB))
        self.threads = [1, self.cpus] if effort.quick else [1, math.isqrt(self.cpus), self.cpus]

    def sizes(self) -> list[int]:
        """Return ascending sizes on both sides of the last-level cache and of the EPC."""
        if self.effort.quick:
            small_epc = self.epc_mib if self.epc_mib and self.epc_mib < QUICK_MAX_SIZE_MIB else 0
            beyond = 1.5 * max(self.llc_mib, small_epc)
            wanted = [min(self.llc_mib / 8, 16), min(beyond, QUICK_MAX_SIZE_MIB)]
        else:
            wanted = [1, self.llc_mib / 4, self.llc_mib * 2, self.llc_mib * 8]
            if self.epc_mib:
                wanted += [self.epc_mib / 2, self.epc_mib * 1.5]
        return sorted({min(max(1, round(size)), self.max_mib) for size in wanted})

    def kernel_cases(self, name: str) -> Iterator[Case]:
        if name == STARTUP:
            return self._startup_cases()
        if name in MEMORY_KERNELS:
            return self._memory_cases(name)
        if name in WORK:
            return self._mixed_cases(name)
        return self._plain_cases(name)

    def _startup_cases(self) -> Iterator[Case]:
        for wanted in (256, 2048) if self.effort.quick else (256, 4096, 1024, 16_384):
            mib = min(wanted, self.max_mib)
            case = Case("startup", "startup", "suite-empty", [STARTUP], self._timeout_s(mib))
            yield replace(case, variant=f"mem={mib}", mem_mib=mib)

    def _memory_cases(self, name: str) -> Iterator[Case]:
        sizes = [size for size in self.sizes() if size <= LARGE_MIB or name in LARGE_KERNELS]
        # Neighbouring kernels start at opposite ends, so that a short budget still sees both.
        if MEMORY_KERNELS.index(name) % 2 == 0:
            sizes.reverse()
        for turn in range(1 if self.effort.quick else len(self.threads)):
            for place, size in enumerate(sizes):
                threads = self.threads[(turn + place) % len(self.threads)]
                yield self._case(name, threads, size=size)

    def _mixed_cases(self, name: str) -> Iterator[Case]:
        sizes = [size for size in self.sizes() if size <= LARGE_MIB] or [LARGE_MIB]
        threaded = name in ("mixed", "metadata") and not self.effort.quick
        for threads in self.threads if threaded else [1]:
            for place, work in enumerate(WORK[name]):
                if name == "mixed":
                    size, touch = sizes[place % len(sizes)], (2_000, 200, 20_000)[place % 3]
                    yield self._case(name, threads, size=size, work=work, touch=touch)
                else:
                    case = self._case(name, threads, work=work)
                    yield replace(case, threads=2) if name == "pipe" else case

    def _plain_cases(self, name: str) -> Iterator[Case]:
        if name == "locks":
            yield from (self._case(name, max(2, n), BRIEF) for n in reversed(self.threads))
        elif name in ("compute", "syscall"):
            length = BRIEF if name == "syscall" else 1
            yield from (self._case(name, threads, length) for threads in self.threads)
        else:
            small, large = (1, 64) if name == "fork" else (16, 64 if self.effort.quick else 1024)
            yield self._case(name, 1, size=small)
            yield self._case(name, min(self.cpus, 4), size=min(large, self.max_mib))

    def _timeout_s(self, mib: int) -> int:
        return self.effort.timeout_s + mib // 16

    def _case(self, name: str, threads: int, length: float = 1, **options: int) -> Case:
        size = options.get("size", 16)
        # Making the data takes longer as it grows, and must not be all that is timed.
        usual_s = self.effort.native_s * max(1, size / 512)
        words = [word for key, value in options.items() for word in (f"--{key}", str(value))]
        return Case(
            kind="kernel",
            family=f"suite-{name}",
            workload=f"suite-{name}",
            variant=" ".join(f"{key}={value}" for key, value in options.items()),
            argv=[name, "--threads", str(threads), *words],
            threads=threads,
            mem_mib=size + size // 8 + 192,
            native_s=usual_s * length,
            platform_s=usual_s * STRETCH,
            timeout_s=self._timeout_s(size),
        )
