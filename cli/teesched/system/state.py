"""Files under state_dir: writes that a crash cannot tear, and locks that a crash releases."""

import errno
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from teesched._core import TeeschedError


def timestamp(seconds: float | None = None) -> str:
    """Return a Unix time, or now, as ISO 8601 in UTC, which sorts as text."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def make_directory(path: Path) -> None:
    """Create `path` and its parents so that slurmctld can read and trust them, under any umask."""
    if path.is_dir():
        return
    make_directory(path.parent)
    with _explained(path), suppress(FileExistsError):
        path.mkdir(mode=0o755)
        path.chmod(0o755)


def replace(path: Path, content: bytes) -> None:
    """Write `path` in one step: a reader sees the old content or the new."""
    with _staged(path, content) as staged:
        staged.replace(path)


def create(path: Path, content: bytes) -> None:
    """Write `path` in one step, unless it exists. A hard link is atomic on NFS, unlike O_APPEND."""
    with _staged(path, content) as staged, suppress(FileExistsError):
        os.link(staged, path)


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


def read_json(path: Path, version: int, remedy: str) -> dict[str, Any]:
    """Read an object whose `format` is `version`, or raise with `remedy`."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise TeeschedError(f"{path} is damaged ({error}); {remedy}") from error
    if not isinstance(value, dict) or value.get("format") != version:
        raise TeeschedError(f"{path} is not of format {version}; {remedy}")
    return value


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a POSIX lock, which NFS honours. Wait for it, or raise `busy` if that is given."""
    make_directory(path.parent)
    with _explained(path):
        # Private, because whoever can open a lock file can hold it for ever.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise TeeschedError(busy) from error
            raise TeeschedError(
                f"cannot lock {path}: {error.strerror}; put state_dir on a file system with locks"
            ) from error
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _staged(path: Path, content: bytes) -> Iterator[Path]:
    """Yield a synced, world-readable file beside `path`, and sync the directory afterwards."""
    make_directory(path.parent)
    with _explained(path):
        descriptor, name = tempfile.mkstemp(prefix=".teesched-", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fchmod(descriptor, 0o644)
                os.fsync(descriptor)
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TeeschedError(
            f"cannot write {path}: {error.strerror}; check the free space, and run this as the "
            "owner of that directory"
        ) from error
