"""The site file, as the Rust core reads and checks it."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from teesched import _core
from teesched._core import label as label


class Platform(TypedDict):
    """The keys of `[platform.NAME]` that Python reads, with their defaults filled in."""

    name: str
    tee: str
    launcher: Literal["qemu", "gramine", "command"]
    command: list[str]
    emulated: bool
    partition: str
    constraint: str | None
    key_slot_gres: str | None
    epc_gres: str | None
    can_fork: bool
    epc_mib: int | None
    idle_poll: bool
    cores_per_socket: int | None
    llc_mib: float | None
    max_time_min: int | None
    max_mem_mib: int | None
    max_cpus: int | None
    max_mem_per_cpu_mib: int | None
    qemu: dict[str, Any]
    gramine: dict[str, Any]


class Minimum(TypedDict):
    level: str
    accounts: list[str]
    partitions: list[str]
    groups: list[str]


class Site(NamedTuple):
    """A checked teesched.toml. `path` is None for the built-in reference platforms."""

    path: Path | None
    state_dir: Path
    model_path: Path
    audit_log: Path
    munge_socket: str | None
    platforms: dict[str, Platform]
    minimums: list[Minimum]
    load_path: Path
    has_rules_by_account: bool

    def platform(self, name: str) -> Platform:
        """Return a platform's keys, or raise with the names that exist."""
        if name not in self.platforms:
            known = ", ".join(self.platforms)
            raise _core.TeeschedError(f"unknown platform {name!r}; the platforms here are: {known}")
        return self.platforms[name]


def load_site(config: Path | None = None) -> Site:
    """Load `config`, else $TEESCHED_CONFIG, else the file beside slurm.conf, else the reference."""
    path, model_path, load_path, by_account, site = _core.load_site(config)
    return Site(
        path=Path(path) if path else None,
        state_dir=Path(site["state_dir"]),
        model_path=Path(model_path),
        audit_log=Path(site["audit_log"]),
        munge_socket=site["munge_socket"],
        platforms=site["platform"],
        minimums=site["minimum"],
        load_path=Path(load_path),
        has_rules_by_account=by_account,
    )


def short_label(name: str, emulated: bool) -> str:
    """Return what stands for `label` in a table's cell, and in the registry's JSON."""
    return f"{name} (emulated)" if emulated else name
