"""`predict --table`: a user's table, written out again with a prediction on each row."""

import csv
import io
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from teesched import _core, spreadsheet, table
from teesched.site import load_site
from teesched.spreadsheet import as_text

ADDED = ("predicted", "low", "high")


def _warn(message: str) -> None:
    print(f"teesched: {message}", file=sys.stderr)


def write(path: Path, config: Path | None, *, as_json: bool) -> None:
    """Print the table. Nothing is printed unless every row can be read."""
    sheet = table.open_sheet(spreadsheet.read_text(path), str(path))
    unsized = []

    def rows() -> Iterator[table.Row]:
        for line, _, row in table.rows_of(sheet, load_site(config).platforms, results=False):
            if row["tee"] == "sgx1" and not row.get("resident_mib"):
                unsized.append(line)
            yield row

    values = table.predictions(_core.Model.live(config), rows())
    if unsized:
        _warn(
            f"{len(unsized)} sgx1 rows, from line {unsized[0]}, are taken to fit the EPC, and "
            "would be far slower if they do not; give their resident_mib"
        )
    if missing := sum(map(math.isnan, values[::3])):
        _warn(
            f"{missing} rows are left empty, as their platform has no model; "
            "`teesched calibrate` and `teesched train --promote` make one"
        )
    headings = [*_own_headings(sheet.headings, unique=as_json), *ADDED]
    figures = (None if math.isnan(value) else float(f"{value:.6g}") for value in values)
    lines = ((cells, [next(figures) for _ in ADDED]) for _, cells in sheet)
    if as_json:
        sys.stdout.write("[")
        for index, (own, added) in enumerate(lines):
            row = dict(zip(headings, [*own, *added], strict=True))
            sys.stdout.write(", " * bool(index) + json.dumps(row))
        print("]")
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(as_text, headings))
    writer.writerows([*map(as_text, own), *added] for own, added in lines)


def _own_headings(headings: list[str], *, unique: bool) -> list[str]:
    """Return the user's headings, renamed where one would hide a column."""
    given = [heading.strip() for heading in headings]
    kept: list[str] = []
    for heading in given:
        name = heading
        if heading.lower() in ADDED or (unique and heading in kept):
            while name in given or name in kept:
                name = f"input_{name}"
            _warn(f"your column {heading[:40]!r} is kept as {name[:60]!r}")
        kept.append(name)
    return kept
