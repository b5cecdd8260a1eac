"""slurm.conf and plugstack.conf, as a restart of Slurm would read them."""

import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from teesched import slurm
from teesched._core import TeeschedError, slurm_conf

MAX_INCLUDE_DEPTH = 8
_CONTROLLERS = ("slurmctldhost", "controlmachine", "backupcontroller")


def conf_lines(path: Path, depth: int = 0) -> Iterator[str]:
    """Yield the lines of slurm.conf or plugstack.conf without comments, following includes."""
    try:
        text = path.read_text(errors="replace")
    except OSError as error:
        raise TeeschedError(f"cannot read {path}: {error.strerror}; check SLURM_CONF") from error
    for raw in text.replace("\\\n", "").splitlines():
        line = raw.partition("#")[0].strip()
        include = re.fullmatch(r"include\s+(\S+)", line, re.IGNORECASE)
        if include and depth < MAX_INCLUDE_DEPTH:
            pattern = (path.parent / include[1]).absolute()
            for included in sorted(Path("/").glob(str(pattern.relative_to("/")))):
                yield from conf_lines(included, depth + 1)
        elif line:
            yield line


def read_conf() -> dict[str, str]:
    """Return slurm.conf's settings by lower-case key. Commas join its several controllers."""
    conf: dict[str, str] = {}
    for name, _, text in (line.partition("=") for line in conf_lines(slurm_conf())):
        key, value = name.strip().lower(), text.strip().strip('"')
        conf[key] = f"{conf[key]},{value}" if key in conf and key in _CONTROLLERS else value
    return conf


def is_controller(conf: Mapping[str, str]) -> bool:
    """Whether slurmctld may serve on this host. A node for guests has the program too."""
    # An address may follow a name, in brackets.
    listed = re.sub(r"\(.*?\)", "", ",".join(conf.get(key, "") for key in _CONTROLLERS))
    names, host = set(re.findall(r"[^,\s]+", listed)), socket.gethostname()
    is_named = not names or bool(names & {host, host.partition(".")[0], "localhost"})
    return is_named and slurm.is_installed("slurmctld")
