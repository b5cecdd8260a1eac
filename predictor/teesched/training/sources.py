"""The published measurements, what is left out of them, and the reference profiles they gain."""

import json
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from teesched import _core
from teesched.table import Row, read_measurements

DATA = Path(__file__).resolve().parents[1] / "data"
SHIPPED = DATA / "model.json"

# The reason for each exclusion, and the rows it applies to.
EXCLUSIONS: dict[str, Callable[[Row], bool]] = {
    "the slowdown is a software fault that the authors' tuned build removes (Hyrise)": lambda row: (
        "untuned" in row.get("variant", "")
    ),
    "polling is on in the TEE but not in its baseline": lambda row: (
        "polling on the TEE side only" in row.get("note", "")
    ),
    "the time includes start-up, and the run is under 10 s (libsvm)": lambda row: (
        "INCLUDES start-up" in row.get("note", "") and row["native_s"] < 10
    ),
}


@cache
def all_published() -> list[Row]:
    """Return every published row, with its program's reference profile where there is one."""
    files = sorted((DATA / "measurements").glob("*.csv"))
    return [_with_reference(row) for file in files for row in read_measurements(file)]


def published() -> list[Row]:
    """Return the published rows that models are trained and scored on."""
    return [row for row in all_published() if not any(rule(row) for rule in EXCLUSIONS.values())]


@cache
def _reference(family: str) -> Row | None:
    path = DATA / "profiles" / f"{family}.json"
    if not path.exists():
        return None
    # The runs had one thread on a shared machine, so their CPU time is their own elapsed time.
    profile: Row = json.loads(path.read_text())
    return profile | {"elapsed_s": profile["cpu_s"]}


@cache
def _timed_regions() -> dict[str, float]:
    return dict(tomllib.loads((DATA / "profiles/timed-regions.toml").read_text())["cpu_s"])


def _with_reference(row: Row) -> Row:
    """Scale the reference profile to the row's size, threads and time, as a user's would be."""
    profile = _reference(row["family"]) if row["study"] == "tee-hpc" else None
    if profile is None:
        return row
    platform = {"epc_mib": int(row["epc_mib"])} if "epc_mib" in row else {}
    scaled = _core.signals(
        profile, platform, row["resident_mib"], int(row["threads"]), row["native_s"]
    )
    # On the same input, the pages turned over in all carry between machines better than their rate.
    if "epc_mib" in row and (cpu_s := _timed_regions().get(row["workload"])):
        scaled["native_epc_turnover"] *= cpu_s / (row["native_s"] * row["threads"])
    # Reading the input and first touching memory come before the region that the study timed.
    del scaled["native_io_mib"], scaled["native_minor_faults"]
    return {key: value for key, value in scaled.items() if value is not None} | row
