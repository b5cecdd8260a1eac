"""The site file, as the Rust core reads and checks it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from teesched import _core


class Site(NamedTuple):
    """A checked teesched.toml. `path` is None for the built-in reference platforms."""

    path: Path | None
    state_dir: Path
    model_path: Path
    audit_log: Path
    munge_socket: str | None
    levels: dict[str, dict[str, Any]]
    platforms: dict[str, dict[str, Any]]
    minimums: list[dict[str, Any]]

    def platform(self, name: str) -> dict[str, Any]:
        """Return a platform's keys, or raise with the names that exist."""
        if name not in self.platforms:
            known = ", ".join(self.platforms)
            raise _core.TeeschedError(f"unknown platform {name!r}; the platforms here are: {known}")
        return self.platforms[name]


def load_site(config: Path | None = None) -> Site:
    """Load `config`, else $TEESCHED_CONFIG, else the file beside slurm.conf, else the reference."""
    site = json.loads(_core.load_site(config))
    return Site(
        path=Path(site["path"]) if site["path"] else None,
        state_dir=Path(site["state_dir"]),
        model_path=Path(site["model_path"]),
        audit_log=Path(site["audit_log"]),
        munge_socket=site["munge_socket"],
        levels=site["level"],
        platforms=site["platform"],
        minimums=site["minimum"],
    )


def label(name: str, emulated: bool) -> str:
    """Return a platform's name as messages give it: an emulated one always says so."""
    return f"{name} (emulated: no protection)" if emulated else name
