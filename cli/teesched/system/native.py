"""Finding and starting teesched's compiled programs and plugins."""

import os
import signal
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

from teesched._core import TeeschedError

_PACKAGE = Path(__file__).resolve().parents[1]


def find(name: str) -> Path:
    """Return a built file: from a checkout's build/, an installation, or a wheel's scripts."""
    folders = [
        _PACKAGE.parents[1] / "build",
        _PACKAGE.parents[1],
        Path(sysconfig.get_path("scripts")),
        Path(sys.argv[0]).resolve().parent,
        Path(sysconfig.get_path("scripts", "posix_user")),
    ]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    raise TeeschedError(
        f"{name} is not part of this installation; run `make` in a checkout, "
        "or install the teesched packages"
    )


def caller_environment() -> dict[str, str]:
    """Return the environment as the caller gave it: Python sets LC_CTYPE in a C locale."""
    environment = dict(os.environ)
    environment.pop("LC_CTYPE", None)
    for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
        if entry.startswith(b"LC_CTYPE="):
            environment["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return environment


def call(argv: Sequence[str | Path], stdout: TextIO | None) -> int:
    """Run `argv` to its end. A request to terminate goes to it, so that it is not left behind."""
    import subprocess

    with subprocess.Popen(argv, stdout=stdout, env=caller_environment()) as child:
        before = {
            number: signal.signal(number, lambda received, _: child.send_signal(received))
            for number in (signal.SIGTERM, signal.SIGHUP)
        }
        try:
            return child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def become(argv: Sequence[str | Path], extra: Mapping[str, str] | None = None) -> NoReturn:
    """Replace this process with `argv`, undoing what Python did to its signals and locale."""
    sys.stdout.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], tuple(argv), caller_environment() | dict(extra or {}))
    except OSError as error:
        raise TeeschedError(f"cannot run {argv[0]}: {error.strerror}; check its name") from error
