"""The one reader of measurement files. models/measurements/SOURCES.md describes the columns."""

import difflib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError
from teesched.spreadsheet import Numbers, Sheet, as_text, read_text

__all__ = [
    "PROFILE_COLUMNS",
    "Row",
    "as_text",
    "open_sheet",
    "parse_measurements",
    "platform_columns",
    "read_measurements",
    "rows_of",
    "to_core",
]

# A row by column. An empty cell is absent, and a column that teesched does not know stays text.
Row = dict[str, Any]
Platforms = Mapping[str, Mapping[str, Any]]

TEES = ("sev", "sev-es", "sev-snp", "tdx", "sgx1", "sgx2", "vm", "custom")
_SPELLINGS = {tee.replace("-", ""): tee for tee in TEES} | {
    "snp": "sev-snp",
    "sgxv1": "sgx1",
    "sgxv2": "sgx2",
}
_TRUTH = dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y", "on", "wahr", "vrai"], True)
_TRUTH |= dict.fromkeys(["0", "0.0", "0,0", "false", "no", "n", "off", "falsch", "faux"], False)
_NOT_MEASURED = {"-", "\u2013", "\u2014", "na", "nan", "n/a", "#n/a", "null", "none"}
_NUMA_POLICIES = ("default", "interleave", "local", "half-local", "remote")
_LARGEST = 1e18
# As alike as resident_mb and resident_mib, and more than two different counters.
_MISSPELT = 0.9

_HOST_NUMBERS = ("epc_mib", "numa_nodes", "llc_mib")
_SIGNALS = (
    "threads",
    "resident_mib",
    "native_s",
    "native_cpu_s",
    "native_system_s",
    "native_cpu_util_pct",
    "native_syscalls",
    "native_syscalls_min",
    "native_voluntary_switches",
    "native_minor_faults",
    "native_forks",
    "native_io_mib",
    "native_instructions",
    "native_loads",
    "native_mem_accesses",
    "native_llc_misses",
    "native_dtlb_misses",
    "native_epc_turnover",
    "native_cache_turnover",
    "native_ssbd_s",
    "native_ssbd_slowdown",
)
_HOST = ("tee", "emulated", "runtime", "edmm", "numa_policy", *_HOST_NUMBERS)
PROFILE_COLUMNS = ("platform", *_HOST, *_SIGNALS)
_RESULTS = ("tee_s", "slowdown", "startup_s", "mem_mib", "repeats")
_NUMBERS = frozenset((*_HOST_NUMBERS, *_SIGNALS, *_RESULTS))
_POSITIVE = {"threads", "native_s", "tee_s", "slowdown", "native_ssbd_s", "native_ssbd_slowdown"}
_KNOWN = (*PROFILE_COLUMNS, *_RESULTS, "study", "workload", "family", "baseline")


def open_sheet(text: str, name: str) -> Sheet:
    """Find the table in the text of a file."""
    sheet = Sheet(text, name, _KNOWN)
    if not {"tee", "platform"} & set(sheet.keys):
        raise TeeschedError(f"{name} has neither a tee nor a platform column; add one")
    absent = [key for key in _KNOWN if key not in sheet.keys]
    for heading, key in zip(sheet.headings, sheet.keys, strict=True):
        if key not in _KNOWN and (near := difflib.get_close_matches(key, absent, 1, _MISSPELT)):
            print(
                f"teesched: {name}: column {heading.strip()[:40]!r} is not read; "
                f"if it holds {near[0]}, name it so",
                file=sys.stderr,
            )
    return sheet


def read_measurements(path: Path, platforms: Platforms | None = None) -> list[Row]:
    """Read rows to train on. `platforms` are the site's, which fill in what a row leaves out."""
    return parse_measurements(read_text(path), str(path), platforms)


def parse_measurements(text: str, name: str, platforms: Platforms | None = None) -> list[Row]:
    """Do what `read_measurements` does, on text. Each row has a slowdown or a start-up time."""
    rows = []
    for line, _, row in rows_of(open_sheet(text, name), platforms or {}, results=True):
        where = f"{name}, line {line}, column"
        if "slowdown" not in row and "tee_s" in row and "native_s" in row:
            row["slowdown"] = row["tee_s"] / row["native_s"]
        if "slowdown" not in row and "startup_s" not in row:
            absent = "native_s" if "tee_s" in row else "tee_s"
            raise TeeschedError(f"{where} {absent}: empty; give native_s and tee_s, or slowdown")
        if not 0.01 <= row.get("slowdown", 1) <= 1e5:
            raise TeeschedError(
                f"{where} {'tee_s' if 'tee_s' in row else 'slowdown'}: a slowdown of "
                f"{row['slowdown']:g} is not between 0.01 and 100,000; check the units"
            )
        if "family" not in row:
            if "workload" not in row:
                raise TeeschedError(f"{where} workload: empty; name the program")
            row["family"] = row["workload"]
        rows.append(row)
    return rows


def rows_of(
    sheet: Sheet, platforms: Platforms, *, results: bool
) -> Iterator[tuple[int, list[str], Row]]:
    """Yield each row's line, cells and values. Without `results`, timings in the TEE are unread."""
    read = [
        (i, key) for i, key in enumerate(sheet.keys) if key and (results or key not in _RESULTS)
    ]
    numeric = [i for i, key in read if key in _NUMBERS]
    unread = [i for i, key in enumerate(sheet.keys) if key in _NUMBERS and i not in numeric]
    number = Numbers(sheet.cells(numeric), sheet.cells(unread), sheet.separator)
    policies = set(_NUMA_POLICIES)
    defaults = {name: platform_columns(platform) for name, platform in platforms.items()}
    for line, cells in sheet:
        row: Row = {}
        try:
            for i, key in read:
                if (cell := cells[i].strip()) and (value := _value(key, cell, number)) is not None:
                    row[key] = value
            key, cell = "platform" if "platform" in row else "tee", row.get("platform", "")
            _complete(row, defaults)
        except ValueError as error:
            shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
            raise TeeschedError(
                f"{sheet.name}, line {line}, column {key}: {shown} {error}"
            ) from None
        if (policy := row.get("numa_policy")) and policy not in policies:
            policies.add(policy)
            print(
                f"teesched: {sheet.name}, line {line}, column numa_policy: {policy[:40]!r} is not "
                f"known, and is read as local; give one of {', '.join(_NUMA_POLICIES)}",
                file=sys.stderr,
            )
        yield line, cells, row


def _value(key: str, cell: str, number: Numbers) -> float | bool | str | None:
    if key in _NUMBERS:
        try:
            value = number(cell.rstrip("xX\u00d7%") if key.endswith(("slowdown", "pct")) else cell)
        except ValueError:
            if cell.lower() in _NOT_MEASURED:
                return None
            raise
        if not 0 <= value <= _LARGEST or (value == 0 and key in _POSITIVE):
            raise ValueError("is out of range; give a positive number, or leave the cell empty")
        return value
    if key in ("edmm", "emulated"):
        if cell.lower() not in _TRUTH and cell.lower() not in _NOT_MEASURED:
            raise ValueError("is neither true nor false; give 1 or 0")
        return _TRUTH.get(cell.lower())
    if key == "tee":
        if (tee := _SPELLINGS.get(re.sub(r"[-_ ]", "", cell.lower()))) is None:
            raise ValueError(f"is not a TEE; give one of {', '.join(TEES)}")
        return tee
    return sys.intern(cell.lower() if key in ("runtime", "numa_policy", "baseline") else cell)


def _complete(row: Row, platforms: Mapping[str, Row]) -> None:
    """Fill in what the site file says of the row's platform. What the row says stands."""
    if "platform" not in row:
        if row.get("tee", "custom") == "custom":
            raise ValueError(f"names no TEE; give a platform, or one of {', '.join(TEES[:-1])}")
        return
    typed = row["platform"]
    name = (
        typed
        if typed in platforms
        else next((p for p in platforms if p.lower() == typed.lower()), None)
    )
    if name is not None:
        row["platform"] = name
        if row.get("tee", platforms[name]["tee"]) == platforms[name]["tee"]:
            for key, value in platforms[name].items():
                row.setdefault(key, value)
    elif "tee" not in row:
        known = ", ".join(platforms) or "none"
        raise ValueError(
            f"is not a platform here (those are: {known}); correct it, or give its tee"
        )


def platform_columns(platform: Mapping[str, Any]) -> Row:
    """Return the columns that describe a platform of the site file."""
    return {key: platform[key] for key in _HOST if platform.get(key) is not None}


def to_core(rows: Iterable[Mapping[str, Any]]) -> _core.Rows:
    """Hand rows to the Rust core, without any column that names a program or a study."""
    read = {*PROFILE_COLUMNS, "baseline"}
    core, remaining = _core.Rows(), iter(rows)
    while chunk := list(islice(remaining, 5000)):
        core.extend(json.dumps([{k: v for k, v in row.items() if k in read} for row in chunk]))
    return core
