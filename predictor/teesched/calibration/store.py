"""The site's measurements: a directory of CSV files that are added whole and never changed.

Appending to one file is not atomic on NFS, and linking a finished file is. So writers need no
lock, and a writer that is killed leaves either its whole row or nothing.
"""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from teesched import state
from teesched._core import TeeschedError
from teesched.table import Row, as_text, read_measurements

FORMAT = 1
SOFTWARE = ("kernel", "runtime_version")
CASE = ("platform", "tee", "emulated", "cpu", "workload", "variant", "threads")


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "measurements"

    def add(self, name: str, row: Row) -> None:
        """Store a row under `name`. Adding that name again changes nothing."""
        cells = {key: _cell(value) for key, value in ({"format": FORMAT} | row).items()}
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([cells.keys(), cells.values()])
        state.create(self.path / f"{name}.csv", text.getvalue().encode())

    def rows(self) -> list[Row]:
        """Return every stored row, oldest first."""
        rows = [row for path in sorted(self.path.glob("[!.]*.csv")) for row in _read(path)]
        return sorted(rows, key=lambda row: row.get("measured_at", ""))

    def current(self) -> list[Row]:
        """Return the rows, less those of cases measured again under another kernel or runtime."""
        rows = self.rows()
        newest = {_values(row, CASE): _values(row, SOFTWARE) for row in rows}
        return [row for row in rows if newest[_values(row, CASE)] == _values(row, SOFTWARE)]


def _values(row: Row, keys: Iterable[str]) -> tuple[object, ...]:
    return tuple(row.get(key) for key in keys)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    if isinstance(value, int):
        return str(int(value))
    return "" if value is None else as_text(str(value))


def _read(path: Path) -> list[Row]:
    rows = read_measurements(path)
    for row in rows:
        if (found := str(row.pop("format", FORMAT))) != str(FORMAT):
            raise TeeschedError(f"{path} has format {found}, not {FORMAT}; upgrade teesched")
    return rows
