"""What the launcher finds on this node."""

import json
from pathlib import Path
from typing import Any, TypedDict

from teesched import slurm
from teesched.system import native


class Hardware(TypedDict):
    """The keys of `teesched-launch detect` that Python reads."""

    node: str
    cpu: str | None
    kernel: str | None
    versions: dict[str, str | None]
    tees: list[str]
    unavailable: dict[str, str]
    key_slots: dict[str, int]
    epc_mib: int | None
    numa: list[dict[str, int | str]]
    slurm_conf: list[str]
    gres_conf: list[str]


def hardware(sysfs: Path | None = None) -> Hardware:
    found: Hardware = _ask("detect", *([f"--sysfs={sysfs}"] if sysfs else []))
    return found


def missing(config: Path | None) -> dict[str, list[str]]:
    """Return the programs and files that each platform lacks here."""
    return dict(_ask("check", *([f"--config={config}"] if config else [])))


class Advice(TypedDict):
    advice: list[str]
    teardown_s: float


def advice(config: Path | None) -> dict[str, Advice]:
    """Return how each platform could do better here, and its largest guest's teardown."""
    return dict(_ask("advise", *([f"--config={config}"] if config else [])))


def _ask(*words: str) -> Any:
    launcher = str(native.find("teesched-launch"))
    return json.loads(slurm.ask(launcher, *words, remedy="this node was not checked"))
