"""The site's measurements: a directory of CSV files that are added whole and never changed.

Appending to one file is not atomic on NFS, and linking a finished file is. So writers need no
lock, and a writer that is killed leaves either its whole row or nothing.
"""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from teesched._core import TeeschedError
from teesched.site import Site
from teesched.spreadsheet import as_text
from teesched.system import state
from teesched.table import Row, stored_value

FORMAT = 1
SOFTWARE = ("kernel", "runtime_version")
CASE = ("platform", "tee", "emulated", "cpu", "workload", "variant", "threads")


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "measurements"
        self._last: int | None = None

    def add(self, name: str, row: Row) -> None:
        """Store a row under `name`. Adding that name again changes nothing."""
        if self._last is None:
            self._last = max((_order(row)[0] for row in self.rows()), default=0)
        self._last += 1
        row = {"format": FORMAT} | row | {"sequence": self._last}
        cells = {key: _cell(value) for key, value in row.items()}
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([cells.keys(), cells.values()])
        state.create(self.path / f"{name}.csv", text.getvalue().encode())

    def rows(self) -> list[Row]:
        """Return every stored row, in the order in which they were added."""
        return sorted(map(_read, sorted(self.path.glob("[!.]*.csv"))), key=_order)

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


def _order(row: Row) -> tuple[int, str]:
    """A node's clock may be wrong, so the time orders only the rows that have no number."""
    return row.get("sequence", 0), row.get("measured_at", "")


def _read(path: Path) -> Row:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            keys, cells = csv.reader(file, strict=True)
        filled = {key: cell for key, cell in zip(keys, cells, strict=True) if cell}
        if (found := filled.pop("format")) != str(FORMAT):
            raise TeeschedError(f"{path} has format {found}, not {FORMAT}; upgrade teesched")
        row: Row = {key: stored_value(key, cell) for key, cell in filled.items()}
        if "tee" not in row or not {"slowdown", "startup_s", "link_gbit"} & row.keys():
            raise KeyError("tee, slowdown, startup_s or link_gbit")
        return {"family": row["workload"]} | row | {"sequence": int(row.get("sequence", 0))}
    except TeeschedError:
        raise
    except (ValueError, KeyError, csv.Error) as error:
        raise TeeschedError(
            f"{path} is not a row as `teesched calibrate` stores it ({error!r}); delete it, or if "
            f"it holds your own timings, move it to {path.parent.with_name('timings')}"
        ) from error


def site_rows(site: Site) -> list[Row]:
    """Return the rows to train on. A row without `cores_per_socket` takes the site file's."""
    rows = Store(site.state_dir).current()
    for row in rows:
        platform = site.platforms.get(row.get("platform", ""))
        if platform and platform["cores_per_socket"]:
            row.setdefault("cores_per_socket", platform["cores_per_socket"])
    return rows
