"""Reading the controller's audit log."""

import gzip
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from teesched._core import TeeschedError

FORMAT = 1
MAX_LINE_BYTES = 1 << 20


def entries(path: Path, containing: str = "") -> Iterator[dict[str, Any] | None]:
    """Yield each entry whose line holds `containing`, or None for a line that is not an entry."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as log:
            while line := log.readline(MAX_LINE_BYTES):
                if line.strip() and containing.encode() in line:
                    yield _entry(line, path)
    except (OSError, EOFError) as error:
        raise TeeschedError(
            f"cannot read the audit log {path}: {getattr(error, 'strerror', None) or error}; "
            "it is on the controller, for root and SlurmUser"
        ) from error


def _entry(line: bytes, path: Path) -> dict[str, Any] | None:
    try:
        entry: dict[str, Any] = json.loads(line)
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


def count(paths: Iterable[Path]) -> Counts:
    """Count the decisions in audit logs."""
    counts = Counts()
    for path in paths:
        for entry in entries(path):
            if entry is None:
                counts.unreadable += 1
            elif decision := entry["decision"]:
                emulated = bool(decision.get("emulated"))
                counts.routed[decision["platform"], entry["level"], emulated] += 1
            else:
                counts.refused["+".join(entry["reasons"]), entry["level"]] += 1
    return counts
