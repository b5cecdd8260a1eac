"""Starting and stopping the sandbox's processes, and no others."""

import hashlib
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from teesched.sandbox.layout import Layout

NAMESPACE = "namespace"
GRACE_S = 10


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Return whether `condition` came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.03)
    return True


def _birth(pid: int) -> str | None:
    """Return what tells this process from a later one with its pid, or None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{boot}/{fields[18]}"


class Daemons:
    """The processes of one sandbox, by name."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._folder = layout.run / "pids"
        # Slurm's steps leave their parents, and a job may clear its environment. But every process
        # inherits its resource limits, and Linux ignores the one on file locks, so it is a label.
        self._label = int(hashlib.sha256(bytes(layout.root)).hexdigest()[:15], 16)

    def names(self) -> list[str]:
        """Return the daemons that are running."""
        return sorted(file.name for file in self._folder.glob("*") if self.pid(file.name))

    def pid(self, name: str) -> int | None:
        try:
            pid, birth = (self._folder / name).read_text().split()
        except (OSError, ValueError):
            return None
        return int(pid) if _birth(int(pid)) == birth else None

    def entry(self) -> list[str]:
        """Return the words that put a command in the sandbox's namespaces, if it has any."""
        pid = self.pid(NAMESPACE)
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return ["nsenter", *user, "--net", "--uts", f"--target={pid}", "--"] if pid else []

    def start(self, name: str, command: Sequence[str | Path]) -> None:
        argv = ["prlimit", f"--locks={self._label}:", *self.entry(), *map(str, command)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        pid = os.posix_spawnp(
            argv[0],
            argv,
            inherited | self.layout.environment(),
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, str(self.layout.log / f"{name}.out"), append, 0o644),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setsid=True,
            setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
        )
        self._folder.mkdir(exist_ok=True)
        (self._folder / name).write_text(f"{pid} {_birth(pid)}")

    def descendants(self) -> list[int]:
        """Return every process that a daemon started, jobs included, and the daemons."""
        label = re.compile(rf"Max file locks +{self._label} ")
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if label.search((process / "limits").read_text()) and _birth(int(process.name)):
                    found.append(int(process.name))
        return [pid for pid in found if pid != os.getpid()]

    def stop(self, *names: str) -> None:
        end(lambda: list(filter(None, map(self.pid, names))))


def end(processes: Callable[[], list[int]]) -> bool:
    """Ask processes to end, then kill them and any that they start. Return whether all ended."""

    def signalled(*numbers: signal.Signals) -> bool:
        pids = processes()
        for pid, number in product(pids, numbers):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return bool(pids)

    signalled(signal.SIGTERM, signal.SIGCONT)
    return wait_until(lambda: not processes(), GRACE_S) or wait_until(
        lambda: not signalled(signal.SIGKILL), GRACE_S
    )
