"""A run's directory, which is all that `teesched calibrate` and its jobs share. See job.sh."""

import json
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from teesched.calibration.case import SUITE, Case, Effort, Machine
from teesched.site import Platform
from teesched.system import native, state
from teesched.system.launcher import Hardware

NO_DEADLINE = 1 << 40


class Pair(NamedTuple):
    """One native run and one in the platform. `overhead_s` is start-up inside `platform_s`."""

    native_s: float
    platform_s: float
    launch_s: float
    overhead_s: float


@dataclass(frozen=True)
class WorkDir:
    path: Path

    def create(self) -> None:
        """Copy the suite in, so that guests can reach it and an upgrade cannot change it."""
        for folder in ("cases", "done"):
            state.make_directory(self.path / folder)
        shutil.copy(native.find("teesched-suite"), self.path)
        for script in ("job.sh", "link.sh"):
            shutil.copy(Path(__file__).with_name(script), self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def configure(
        self,
        config: Path | None,
        platform: Platform,
        effort: Effort,
        deadline: float | None,
    ) -> None:
        settings = _assignments(
            launcher=native.find("teesched-launch"),
            profiler=native.find("teesched-profile"),
            config=config.resolve() if config else "",
            platform=platform["name"],
            enclave="yes" if platform["tee"].startswith("sgx") else "no",
            repeats=effort.repeats,
            allowance_s=effort.allowance_s,
        )
        state.replace(self.path / "settings.sh", settings.encode())
        state.replace(self.path / "deadline", f"{int(deadline or NO_DEADLINE)}\n".encode())

    def describe(self, task: int, case: Case) -> None:
        """Write what the task is to run, and forget any earlier attempt."""
        steps = " && ".join(f"timed {self._quote(words)}" for words in case.prepare) or ":"
        script = _assignments(
            kind=case.kind,
            threads=case.threads,
            mem_mib=case.mem_mib,
            timeout_s=case.timeout_s,
            native_s=case.native_s,
            platform_s=case.platform_s,
        )
        script += f"prepare() {{ {steps}; }}\nset -- {self._quote(case.argv)}\n"
        (self.path / "cases" / f"{task}.sh").write_text(script)
        shutil.rmtree(self._output(task), ignore_errors=True)
        (self.path / "done" / str(task)).unlink(missing_ok=True)

    def _quote(self, words: Sequence[str]) -> str:
        return shlex.join(word.replace(SUITE, str(self.path / "teesched-suite")) for word in words)

    def done(self) -> set[int]:
        # Listing makes NFS look again, where asking for one name could get a cached "no".
        return {int(file.name) for file in (self.path / "done").iterdir() if file.name.isdecimal()}

    def started(self, task: int) -> bool:
        return self._output(task).exists()

    def fault(self, task: int) -> str | None:
        """Return why a task that is done has no result."""
        outcome = (self.path / "done" / str(task)).read_text(errors="replace").strip()
        return None if outcome == "ok" else outcome or "its outcome was lost"

    def fail(self, task: int, fault: str) -> None:
        state.replace(self.path / "done" / str(task), fault.encode())

    def log(self, task: int) -> Path:
        return self.path / "cases" / f"{task}.log"

    def machine(self, task: int) -> Machine:
        programs = self._read(task, "programs").splitlines()
        return Machine(programs=programs, **json.loads(self._read(task, "machine.json")))

    def detected(self, task: int) -> Hardware:
        found: Hardware = json.loads(self._read(task, "detect.json"))
        return found

    def profile(self, task: int) -> Path:
        return self._output(task) / "profile.json"

    def pairs(self, task: int) -> list[Pair]:
        return [Pair(*map(float, line.split())) for line in self._read(task, "times").splitlines()]

    def link(self, task: int, side: str) -> list[tuple[float, float]]:
        """Return each repeat's round trip and Gbit/s, `native` or `inside` the platform."""
        lines = map(str.split, self._read(task, side).splitlines())
        return [(float(trip), float(gbit)) for _, _, trip, _, gbit in lines]

    def has_rdma(self, task: int) -> bool:
        return bool(self._read(task, "rdma"))

    def stamp(self, task: int) -> tuple[int, str]:
        """Return when the task ended, and on which node."""
        _, ended, node = self._read(task, "stamp").split()
        return int(ended), node

    def _output(self, task: int) -> Path:
        return self.path / "cases" / str(task)

    def _read(self, task: int, name: str) -> str:
        return (self._output(task) / name).read_text()


def _assignments(**values: object) -> str:
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())
