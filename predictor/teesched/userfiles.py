"""Files that a person names: reading what they saved, and writing without destroying it."""

import os
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError

MAX_TOML_BYTES = 256 << 10
# A file's maker is named near its start, or in a PDF near its end.
_MARK_BYTES = 1 << 16


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file, or standard input for `-`."""
    try:
        with open(
            sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-"
        ) as file:
            too_large = os.fstat(file.fileno()).st_size > limit
            data = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise TeeschedError(f"cannot read {path}: {error.strerror}; check the path") from error
    if too_large or len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise TeeschedError(f"{path} is larger than the limit, at over {size}; give a smaller file")
    return data


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_core.toml_text(read_bytes(path, MAX_TOML_BYTES), path))
    except tomllib.TOMLDecodeError as error:
        raise TeeschedError(f"{path} is not valid TOML: {error}; correct that line") from error


def check_replaceable(path: Path, kind: str, mark: bytes) -> None:
    """Raise if `path` is a file with content that lacks the `mark` of every file of this `kind`."""
    if path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            start = file.read(_MARK_BYTES)
            file.seek(max(0, size - _MARK_BYTES))
            if mark not in start and mark not in file.read():
                raise TeeschedError(
                    f"the {kind} would overwrite {path}, which is not a {kind}; give another "
                    "file, or remove that one"
                )


def write(path: Path, content: bytes) -> None:
    """Write a whole file in one step, so that a full disk leaves what was there before."""
    try:
        if (
            path.is_relative_to("/dev/fd")
            or str(path) == "/dev/stdout"
            or (path.exists() and not path.is_file())
        ):
            with path.open("ab") as stream:
                stream.write(content)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".teesched-", dir=target.parent) as folder:
            staged = Path(folder, "new")
            staged.write_bytes(content)
            if target.exists():
                staged.chmod(target.stat().st_mode)
            staged.replace(target)
    except OSError as error:
        raise TeeschedError(
            f"cannot write {path}: {error.strerror}; check its directory and the free space"
        ) from error
