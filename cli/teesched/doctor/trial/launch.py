"""Running commands in the platform on trial, and natively on the same CPUs."""

import json
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from teesched._core import TeeschedError
from teesched.site import Platform
from teesched.system import native

MEM_MIB = 512
# Beyond the launcher's own limit on a boot.
PATIENCE_S = 900
NODES = Path("/sys/devices/system/node")


def choose_cpus() -> list[int]:
    """Return one CPU on each NUMA node, and two at least, so that memory has to spread."""
    allowed = sorted(os.sched_getaffinity(0))
    firsts = (
        next((cpu for cpu in allowed if (node / f"cpu{cpu}").exists()), None)
        for node in NODES.glob("node[0-9]*")
    )
    chosen = sorted(cpu for cpu in firsts if cpu is not None)
    return chosen if len(chosen) > 1 else allowed[:2]


class Launches(NamedTuple):
    """`folder` is each command's working directory, and takes its receipt and console."""

    platform: Platform
    config: Path | None
    folder: Path
    cpus: list[int]

    def inside(self, *options: str) -> list[str | Path]:
        """Return the words that go before a command to run it in the platform."""
        config = [f"--config={self.config.absolute()}"] if self.config else []
        sizes = [f"--cpus={len(self.cpus)}", f"--mem={MEM_MIB}"]
        chosen = f"--platform={self.platform['name']}"
        return [native.find("teesched-launch"), "run", *config, chosen, *sizes, *options, "--"]

    @contextmanager
    def running(self, argv: Sequence[str | Path]) -> Iterator[subprocess.Popen[str]]:
        """Start a command, and afterwards raise with its errors unless it succeeds."""
        with (
            (self.folder / "errors").open("w") as errors,
            subprocess.Popen(
                ["taskset", "--cpu-list", ",".join(map(str, self.cpus)), *argv],
                cwd=self.folder,
                env=os.environ | {"XDG_DATA_HOME": str(self.folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as process,
        ):
            patience_s = PATIENCE_S + (self.platform["qemu"]["boot_timeout_s"] or 0)
            deadline = threading.Timer(patience_s, process.kill)
            deadline.start()
            try:
                yield process
                process.communicate()
            finally:
                deadline.cancel()
                process.kill()
        if process.returncode:
            raise TeeschedError(self.errors() or f"it ended with status {process.returncode}")

    def output(self, argv: Sequence[str | Path]) -> str:
        with self.running(argv) as process:
            assert process.stdout
            return process.stdout.read()

    def errors(self) -> str:
        """Return what the last command said. Its console goes with the folder, so is not named."""
        text = (self.folder / "errors").read_text(errors="replace")
        text = re.sub(r"; the whole console is in .*", "", text)
        return " ".join(
            re.sub(r"(?m)^teesched: (platform [^:]*(: no protection\))?: )?", "", text).split()
        )

    def console(self) -> list[str]:
        saved = sorted(self.folder.glob("teesched/consoles/*"))
        return [line for path in saved for line in path.read_text().splitlines()]

    @property
    def receipt_path(self) -> Path:
        return self.folder / "teesched/receipts/trial-0.json"

    def receipt(self) -> dict[str, Any]:
        return dict(json.loads(self.receipt_path.read_text()))
