"""The published measurements, what is left out of them, and the reference profiles they gain."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from teesched.table import Row, read_measurements
from teesched.training.references import References

DATA = Path(__file__).resolve().parents[1] / "data"
SHIPPED = DATA / "model.json"

# A job always has a size. SGX v1 rows that give none are taken to fit the EPC, as SOURCES.md says.
_FITS_EPC_MIB = 64.0

# The reason for each exclusion, and the rows it applies to.
EXCLUSIONS: dict[str, Callable[[Row], bool]] = {
    "the slowdown is a fault that the authors then removed (Hyrise, MariaDB)": lambda row: (
        "untuned" in row.get("variant", "")
    ),
    "the time includes start-up, and the run is under 10 s (libsvm, SeBS)": lambda row: (
        ("INCLUDES start-up" in row.get("note", "") or "after boot" in row.get("variant", ""))
        and row["native_s"] < 10
    ),
}


@cache
def all_published() -> list[Row]:
    """Return every published row, with its program's reference profile where there is one."""
    files = sorted((DATA / "measurements").glob("*.csv"))
    references = References(DATA / "profiles")
    rows = (references.join(row) for file in files for row in read_measurements(file))
    return [{"resident_mib": _FITS_EPC_MIB} | row if row["tee"] == "sgx1" else row for row in rows]


def published() -> list[Row]:
    """Return the published rows that models are trained and scored on."""
    return [row for row in all_published() if not any(rule(row) for rule in EXCLUSIONS.values())]
