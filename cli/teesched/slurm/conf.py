"""slurm.conf and plugstack.conf, as a restart of Slurm would read them."""

import re
from collections.abc import Iterator
from pathlib import Path

from teesched._core import TeeschedError, slurm_conf

MAX_INCLUDE_DEPTH = 8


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
    """Return slurm.conf's settings by lower-case key."""
    pairs = (line.partition("=") for line in conf_lines(slurm_conf()))
    return {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}
