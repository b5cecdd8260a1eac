"""Finding and running the installed Slurm's programs."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from teesched._core import TeeschedError

# The caller's own settings would hide jobs, change the columns, or name another cluster.
_TUNING = (
    "SACCT_", "SACCTMGR_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_",
    "SBATCH_CLUSTERS", "SLURM_CLUSTERS", "SLURM_WORKING_CLUSTER",
)  # fmt: skip
_PLAIN = {
    "SLURM_TIME_FORMAT": "%s",
    # Otherwise a long list of an array's tasks is cut short.
    "SLURM_BITSTR_LEN": "0",
    # Otherwise a federation may show its other clusters too.
    **{f"{command}_LOCAL": "1" for command in ("SACCT", "SCONTROL", "SINFO", "SQUEUE")},
}


def program(name: str) -> str:
    """Return the path of a Slurm or munge program. Daemons are not on users' PATH."""
    found = shutil.which(name, path=_with_sbin())
    if found is None:
        raise TeeschedError(f"{name} is not installed; install Slurm and munge, or add it to PATH")
    return found


def is_installed(name: str) -> bool:
    return shutil.which(name, path=_with_sbin()) is not None


def ask(
    name: str,
    *arguments: str,
    remedy: str = "check that `sinfo` works here",
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    timeout_s: int = 30,
) -> str:
    """Return a command's output on this cluster, or raise with its complaint. Times are Unix's."""
    try:
        result = subprocess.run(
            [program(name), *arguments],
            input=stdin,
            env=_plain(env or os.environ),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise TeeschedError(f"{name} did not answer; {remedy}") from error
    if result.returncode != 0:
        raise _failure(name, result.stderr or result.stdout, remedy)
    return result.stdout


@contextmanager
def stream(name: str, *arguments: str, remedy: str) -> Iterator[IO[bytes]]:
    """As `ask`, for output that is too long to hold. The caller reads it to its end."""
    argv, env = [program(name), *arguments], _plain(os.environ)
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=said) as running:
            assert running.stdout
            yield running.stdout
        if running.returncode != 0:
            said.seek(0)
            raise _failure(name, said.read(), remedy)


def _plain(env: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in env.items() if not k.startswith(_TUNING)} | _PLAIN


def _failure(name: str, said: str, remedy: str) -> TeeschedError:
    return TeeschedError(f"{name} failed: {' '.join(said.strip().splitlines()[-3:])}; {remedy}")


@cache
def release() -> tuple[int, ...]:
    """Return the installed release, as (22, 5, 8). Only daemons tell it without a slurm.conf."""
    daemons = filter(is_installed, ("slurmctld", "slurmd"))
    version = ask(next(daemons, "scontrol"), "-V")
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def _with_sbin() -> str:
    return f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin"


def plugin_dir() -> Path:
    """Return the directory of Slurm's own plugins."""
    # The commands that users run most may be wrapper scripts, as in a sandbox.
    prefix = Path(program("sdiag")).resolve().parents[1]
    for pattern in ("lib/*/slurm-wlm", "lib64/slurm", "lib/slurm"):
        for plugin in prefix.glob(f"{pattern}/select_cons_tres.so"):
            return plugin.parent
    raise TeeschedError(f"Slurm's plugins are not under {prefix}; install slurm-wlm-basic-plugins")
