"""The one reader of measurement files. models/measurements/SOURCES.md describes the columns."""

import difflib
import re
import sys
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError
from teesched.site import Platform
from teesched.spreadsheet import Numbers, Sheet, from_text, read_text

# A row by column. An empty cell is absent, and a column that teesched does not know stays text.
Row = dict[str, Any]
Platforms = Mapping[str, Platform]

TEES = (*dict(_core.tees()), "vm", "custom")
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
_CHUNK = 5000
_PERCENT = "is a percentage, which is ambiguous; give a factor, such as 1.09 for 9% slower"
# As alike as resident_mb and resident_mib, and more than two different counters.
_MISSPELT = 0.9

_FLAGS = ("edmm", "emulated", "idle_poll", "native_rdma")
_WORDS = ("platform", "tee", "runtime", "numa_policy", "baseline")
# The columns that prediction reads. None names a program or a study.
PROFILE_COLUMNS = ("platform", *_core.platform_columns({}), *_core.signal_names())
# How a reference profile was scaled to its row. No file's heading reads as this key.
SCALE = "profile scale"
_RESULTS = ("tee_s", "slowdown", "startup_s", "mem_mib", "repeats")
LINK_COLUMNS = ("link_round_trip_s", "link_gbit", "native_round_trip_s", "native_gbit")
_NUMBERS = frozenset((*PROFILE_COLUMNS, *_RESULTS, *LINK_COLUMNS)).difference(_WORDS, _FLAGS)
_POSITIVE = {"threads", "native_s", "tee_s", "slowdown", "native_ssbd_s", "native_ssbd_slowdown"}
_POSITIVE |= set(LINK_COLUMNS)
_TIMES = frozenset(key for key in _NUMBERS if key.endswith(("_s", "slowdown")))
# A slowdown may differ from tee_s / native_s by this factor, for rounding.
_ROUNDING = 1.05
# No published run is this much faster in a TEE, so a lower figure is an overhead such as 0.09.
_FASTEST = 0.3
# Headings under which people put what a column is for. A number there would be ignored.
_LOOKS_LIKE = {
    "epc_mib": re.compile(r"(^|_)epc(_(size|[kmgt]i?b|bytes))*$"),
    "llc_mib": re.compile(r"(^|_)(llc|l3)(_(cache|size|[kmgt]i?b|bytes))*$"),
    "resident_mib": re.compile(
        r"((^|_)(max|peak|req|ave|v)?(mem|memory|ram|rss|heap|resident|footprint|working_set)"
        r"|^((max|peak|input|data|job)_)?size)(_?(set|size|usage|used|utili[sz]ed|peak|max|avg|in"
        r"|per|cpu|limit|req|requested|[kmgt]i?b?|k?bytes))*$|(^|_)size_[kmgt]i?b$|^[kmgt]i?b$"
    ),
    "threads": re.compile(
        r"(^|_)(n|num|alloc|req)?(threads?|v?cpus|vcpu|cores|procs?|tasks|workers)(_|$)"
        r"|^(cpu_count|n_jobs)$"
    ),
}
# Any other number under such a heading gets a warning, in a row without a size or thread count.
_MAY_HOLD = {
    "resident_mib": re.compile(r"^(?!native_|tee_).*(mem|ram(_|$)|rss|resident|size|[mg]i?b$)"),
    "threads": re.compile(r"^(?!native_|tee_).*(cpu|core|thread|rank|parallel)"),
}
_FIGURE = re.compile(r"[~<>\u2248\s]*[.,]?\d")
_KNOWN = (*PROFILE_COLUMNS, *_RESULTS, "study", "workload", "family")


def open_sheet(text: str, name: str) -> Sheet:
    """Find the table in the text of a file."""
    sheet = Sheet(text, name, _KNOWN)
    if not {"tee", "platform"} & set(sheet.keys):
        raise TeeschedError(f"{name} has neither a tee nor a platform column; add one")
    absent = [key for key in _KNOWN if key not in sheet.keys]
    for column, (heading, key) in enumerate(zip(sheet.headings, sheet.keys, strict=True)):
        if key in _NUMBERS and "%" in heading and not key.endswith("pct"):
            raise sheet.fault(sheet.heading_line, column, f"{heading.strip()[:40]!r} {_PERCENT}")
        near = key not in _KNOWN and difflib.get_close_matches(key, absent, 1, _MISSPELT)
        if near and near[0] not in _LOOKS_LIKE:
            problem = f"{heading.strip()[:40]!r} is not read; if it holds {near[0]}, name it so"
            sheet.warn(sheet.heading_line, key, problem)
    return sheet


@lru_cache
def _misplaced(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the unread columns that seem to hold a size or a thread count, and the remedy."""
    found = {}
    absent = set(_LOOKS_LIKE) - set(keys) - ({"resident_mib"} if "mem_mib" in keys else set())
    for key in set(keys) - set(_KNOWN):
        near = difflib.get_close_matches(key, _LOOKS_LIKE, 1, _MISSPELT)
        meant = next((name for name, form in _LOOKS_LIKE.items() if form.search(key)), None)
        if (name := meant or next(iter(near), None)) in absent:
            found[key] = (
                f"is under a heading that is not read; name that column {name}"
                f"{', in MiB' * name.endswith('mib')}, "
                f"or add an empty {name} column if it is something else"
            )
    return found


def read_measurements(path: Path, platforms: Platforms | None = None) -> list[Row]:
    """Read rows to train on. `platforms` are the site's, which fill in what a row leaves out."""
    return parse_measurements(read_text(path), str(path), platforms)


def parse_measurements(text: str, name: str, platforms: Platforms | None = None) -> list[Row]:
    """Do what `read_measurements` does, on text. Each row has a slowdown or a start-up time."""
    rows = []
    for line, _, row in rows_of(open_sheet(text, name), platforms or {}, results=True):
        where = f"{name}, line {line}, column"
        if "tee_s" in row and "native_s" in row:
            ratio = row["tee_s"] / row["native_s"]
            if not 1 / _ROUNDING <= row.setdefault("slowdown", ratio) / ratio <= _ROUNDING:
                raise TeeschedError(
                    f"{where} slowdown: {row['slowdown']:g} contradicts tee_s / native_s, which "
                    f"is {ratio:.3g}; correct one of them, or leave the slowdown empty"
                )
        elif row.get("slowdown", 1) < _FASTEST:
            raise TeeschedError(
                f"{where} slowdown: {row['slowdown']:g} would be far faster than native; give a "
                "factor, such as 1.09 for 9% slower, or give native_s and tee_s"
            )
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
    unread = () if results else tuple(key for key in _RESULTS if key != "mem_mib")
    read = [(i, key) for i, key in enumerate(sheet.keys) if key and key not in unread]

    def cells_under(keys: Collection[str]) -> Iterator[str]:
        return sheet.cells([i for i, key in enumerate(sheet.keys) if key in keys])

    numeric = cells_under(_NUMBERS.difference(unread))
    number = Numbers(numeric, cells_under(unread), cells_under(_TIMES), sheet.separator)
    misplaced = _misplaced(tuple(sheet.keys))
    doubtful = [
        (key, meant)
        for meant, form in _MAY_HOLD.items()
        for key in sheet.keys
        if key not in _KNOWN and form.match(key)
    ]
    defaults = {name: platform_columns(platform) for name, platform in platforms.items()}
    for line, cells in sheet:
        row: Row = {}
        try:
            for i, key in read:
                if (cell := cells[i].strip()) and key in misplaced and _FIGURE.match(cell):
                    raise ValueError(misplaced[key])
                if cell and (value := _value(key, cell, number)) is not None:
                    row[key] = value
            key, cell = "platform" if "platform" in row else "tee", row.get("platform", "")
            _complete(row, defaults)
            if "mem_mib" in row and (not results or "slowdown" in row or "tee_s" in row):
                row.setdefault("resident_mib", row["mem_mib"])
        except ValueError as error:
            shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
            raise TeeschedError(
                f"{sheet.name}, line {line}, column {key}: {shown} {error}"
            ) from None
        if (policy := row.get("numa_policy")) and policy not in _NUMA_POLICIES:
            known = ", ".join(_NUMA_POLICIES)
            problem = f"{policy[:40]!r} is not known, and is read as local; give one of {known}"
            sheet.warn(line, "numa_policy", problem)
        for key, meant in doubtful:
            if meant not in row and _FIGURE.match(row.get(key, "")):
                sheet.warn(line, key, f"is not read; if it holds {meant}, name it so")
        if "slowdown" in row and row.get("unit") == "%":
            raise sheet.fault(line, sheet.keys.index("slowdown"), _PERCENT)
        yield line, cells, row


def _value(key: str, cell: str, number: Numbers) -> float | bool | str | None:
    if key in _NUMBERS:
        try:
            if key.endswith("slowdown") and "%" in cell:
                raise ValueError(_PERCENT)
            unit = "xX\u00d7 " if key.endswith("slowdown") else "% " * key.endswith("pct")
            value = number(cell.rstrip(unit), time=key in _TIMES)
        except ValueError:
            if cell.lower() in _NOT_MEASURED:
                return None
            raise
        if not 0 <= value <= _LARGEST or (value == 0 and key in _POSITIVE):
            raise ValueError("is out of range; give a positive number, or leave the cell empty")
        if key == "threads" and not value.is_integer():
            raise ValueError("is not a whole number; give one, with no mark between thousands")
        return value
    if key in _FLAGS:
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


def stored_value(key: str, cell: str) -> float | bool | str:
    """Read a cell that teesched wrote itself, or raise ValueError."""
    if key in _FLAGS:
        return bool(("0", "1").index(cell))
    if key not in _NUMBERS:
        return from_text(cell)
    if not 0 <= (value := float(cell)) <= _LARGEST or (value == 0 and key in _POSITIVE):
        raise ValueError(cell)
    return value


def checked(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a row that a program gave, with the rules for sizes that hold for a file's rows."""
    for key, problem in _misplaced(tuple(row)).items():
        if isinstance(row[key], int | float):
            raise TeeschedError(f"{row[key]} in column {key} {problem}")
    if row.get("resident_mib") is None and "mem_mib" in row:
        return {**row, "resident_mib": row["mem_mib"]}
    return row


def platform_columns(platform: Platform) -> Row:
    """Return the columns that describe a platform of the site file."""
    return {k: value for k, value in _core.platform_columns(platform).items() if value is not None}


def to_core(rows: Iterable[Mapping[str, Any]]) -> _core.Rows:
    """Hand rows to the Rust core, without any column that names a program or a study."""
    read = {*PROFILE_COLUMNS, SCALE}
    core, remaining = _core.Rows(), iter(rows)
    while chunk := list(islice(remaining, _CHUNK)):
        core.extend([{k: v for k, v in row.items() if k in read} for row in chunk])
    return core


def predictions(model: _core.Model, rows: Iterable[Mapping[str, Any]]) -> "array[float]":
    """Return predicted, low and high for each row in turn, holding only a few rows at a time."""
    values, remaining = array("d"), iter(rows)
    while chunk := list(islice(remaining, _CHUNK)):
        values.frombytes(model.predict_rows(to_core(chunk)))
    return values
