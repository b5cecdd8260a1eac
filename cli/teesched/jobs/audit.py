"""Reading the controller's audit log."""

import bz2
import glob
import gzip
import json
import lzma
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from teesched._core import TeeschedError
from teesched.jobs.decision import AuditEntry

FORMAT = 1
MAX_LINE_BYTES = 1 << 20
# A line that a full disk tore may have the next entry joined to it.
_ENTRY_START = re.compile(rb'(?=\{"format":\d+,"id":"\w+","time":)')
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def logs(live: Path) -> list[Path]:
    """Return the live log and those that logrotate made of it, the most recently written first."""
    if not live.parent.is_dir() or not os.access(live.parent, os.R_OK | os.X_OK):
        return [live]
    # logrotate's `extension` puts the number before the suffix, and its `olddir` is one level down.
    name, stem, suffix = map(glob.escape, (live.name, live.stem, live.suffix))
    forms = (f"{name}[._-][0-9]*", f"{stem}[._-][0-9]*{suffix}*")
    rotated = {path for form in forms for at in ("", "*/") for path in live.parent.glob(at + form)}
    newest_first = sorted(rotated, key=lambda path: -path.stat().st_mtime)
    # The controller creates the live log with its next decision.
    return [*filter(Path.exists, [live]), *newest_first]


class Reader:
    """Reads logs. Damage costs only what it destroyed, and is kept in `unreadable` and `damage`."""

    def __init__(self) -> None:
        self.unreadable = 0
        self.damage: list[str] = []

    def entries(self, paths: Iterable[Path], containing: str = "") -> Iterator[AuditEntry]:
        """Yield each entry whose line holds `containing`."""
        for path in paths:
            lines = (line for line in self._lines(path) if containing.encode() in line)
            for text in filter(bytes.strip, chain.from_iterable(map(_ENTRY_START.split, lines))):
                if entry := _entry(text, path):
                    yield entry
                else:
                    self.unreadable += 1

    def _lines(self, path: Path) -> Iterator[bytes]:
        if path.suffix in (".zst", ".lz4", ".Z", ".zip"):
            self.damage.append(f"{path} is not read; unpack it, or have logrotate use gzip")
            return
        try:
            log = _OPENERS.get(path.suffix, open)(path, "rb")
        except OSError as error:
            raise TeeschedError(
                f"cannot read the audit log {path}: {error.strerror}; "
                "it is on the controller, for root and SlurmUser"
            ) from error
        try:
            with log:
                while line := log.readline(MAX_LINE_BYTES):
                    yield line
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            self.damage.append(f"{path} is damaged ({error}), so part of it is lost; restore it")


def _entry(line: bytes, path: Path) -> AuditEntry | None:
    try:
        entry: AuditEntry = json.loads(line)
        if entry["format"] != FORMAT:
            raise TeeschedError(f"{path} has format {entry['format']!r}; upgrade teesched")
        names = [entry["id"], entry["level"], entry["message"], *entry["reasons"]]
        if entry["decision"] is not None:
            names.append(entry["decision"]["platform"])
    except TeeschedError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return entry if all(isinstance(name, str) for name in names) else None


@dataclass
class Counts:
    """Decisions, counted."""

    routed: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    """By platform, level and whether the platform is emulated."""
    refused: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By reason and level. Several reasons are joined by `+`, so each refusal counts once."""
    unreadable: int = 0
    damage: list[str] = field(default_factory=list)


def count(paths: Iterable[Path]) -> Counts:
    """Count the decisions in audit logs, but for dry runs. One that is in two logs counts once."""
    counts, reader, seen = Counts(), Reader(), set()
    for entry in reader.entries(paths):
        if entry["id"] in seen or entry.get("test_only"):
            continue
        seen.add(entry["id"])
        if decision := entry["decision"]:
            counts.routed[decision["platform"], entry["level"], bool(decision.get("emulated"))] += 1
        else:
            counts.refused["+".join(entry["reasons"]), entry["level"]] += 1
    counts.unreadable, counts.damage = reader.unreadable, reader.damage
    return counts
