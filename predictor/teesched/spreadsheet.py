"""CSV as people save it: any common separator and decimal mark, under any title."""

import csv
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from teesched import _core, userfiles
from teesched._core import TeeschedError

MAX_BYTES = 128 << 20
MAX_ROWS = 1_000_000
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30
_LINE = re.compile(r"\ufeff?([^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+)")
_COMMENT = re.compile(r"\s*(#(?!N/A)|//)")
# A row may end before these.
_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks"}
_SPACER = re.compile(r"(?<=\d)[ \u00a0\u202f\u2009'\u2019](?=\d{3}(?!\d))")
# 1,234 and 1.234 are each a whole number in some countries and a fraction in others.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
_FORMULA = re.compile(r"\s*([=@\uff1d\uff20]|[+\uff0b\uff0d-](?![\d.,]*([eE][+-]?\d+)?%?\s*\Z))")


def read_text(path: Path) -> str:
    """Read a file, or standard input for `-`."""
    return _core.table_text(userfiles.read_bytes(path, MAX_BYTES), path)


def column_key(heading: str) -> str:
    """Return `native_s` for `Native (s)` and the like."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def as_text(cell: str) -> str:
    """Return `cell` so that a spreadsheet will not run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


class Sheet:
    """A table whose heading is the early line that names the most of `known` columns."""

    def __init__(self, text: str, name: str, known: Collection[str]) -> None:
        self.name, self._text = name, text
        self._warned: set[tuple[str, str]] = set()
        if max(text.count("\n"), text.count("\r")) > MAX_ROWS + _TITLE_LINES:
            raise TeeschedError(f"{name} has more than the limit of {MAX_ROWS:,} rows; split it")
        best = (0, False)
        for number, line in islice(self._lines(), _TITLE_LINES):
            for separator in _SEPARATORS:
                cells = self._split([line[:50_000]], separator, strict=False)
                found = len({column_key(cell) for cell in cells} & set(known))
                if found and (rank := (found, not _COMMENT.match(line))) > best:
                    best, self.heading_line = rank, number
                    self.separator, self.headings = separator, cells
        if not best[0]:
            raise TeeschedError(
                f"{name} has no heading in its first {_TITLE_LINES} lines; "
                "start it with one such as workload,tee,threads,resident_mib,native_s"
            )
        while not self.headings[-1].strip():
            self.headings.pop()
        self.keys = [column_key(heading) for heading in self.headings]
        for key in known:
            if self.keys.count(key) > 1:
                raise TeeschedError(
                    f"{name}, line {self.heading_line}: column {key} appears twice; remove one"
                )

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Files that were joined have a byte-order mark at the start of each."""
        return enumerate((found[1] for found in _LINE.finditer(self._text)), 1)

    @staticmethod
    def _split(lines: Iterable[str], separator: str, *, strict: bool) -> list[str]:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict))

    def fault(self, line: int, column: int, problem: str) -> TeeschedError:
        heading = self.keys[column][:40] or column + 1
        return TeeschedError(f"{self.name}, line {line}, column {heading}: {problem}")

    def warn(self, line: int, key: str, problem: str) -> None:
        """Tell of a problem in a column, at the first line that has it."""
        if (key, problem) not in self._warned:
            self._warned.add((key, problem))
            print(f"teesched: {self.fault(line, self.keys.index(key), problem)}", file=sys.stderr)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line and cells, without comments, blank rows or repeated headings."""
        lines, width = islice(self._lines(), self.heading_line, None), len(self.headings)
        # A quoted cell may go on over further lines.
        further = (text for _, text in lines)
        for line, text in lines:
            if comment := _COMMENT.match(text):
                if text.count(self.separator) < width - 1:
                    continue
                if text[comment.end() :].startswith((" ", "#")):
                    self.warn(line, self.keys[0], "a row that is commented out is left out")
                    continue
            try:
                cells = self._split(chain([text], further), self.separator, strict=True)
            except csv.Error as error:
                message = f"{self.name}, line {line}: {error}; check its quotes"
                raise TeeschedError(message) from error
            if not "".join(cells).strip() or cells[:width] == self.headings:
                continue
            if comment:
                remedy = "delete the row, or put quotes around that cell"
                raise self.fault(
                    line, 0, f"{cells[0][:40]!r} could be a comment or a name; {remedy}"
                )
            last = cells[-1].strip() if len(cells) == width and self.separator == "," else ""
            if self.keys[-1] in _REMARKS and last.replace(".", "", 1).isdecimal():
                problem = "holds a number; check that a comma in another has not shifted the row"
                self.warn(line, self.keys[-1], problem)
            yield line, cells if len(cells) == width else self._fitted(line, cells)

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.headings)
        counts = f"{len(cells)} cells under {width} headings"
        if any(cell.strip() for cell in cells[width:]):
            raise TeeschedError(
                f"{self.name}, line {line}: {counts}; "
                f"put quotes around any cell that holds {self.separator!r}"
            )
        if not _REMARKS.issuperset(self.keys[len(cells) :]):
            remedy = f"add a {self.separator!r} for each cell that is empty"
            raise self.fault(line, len(cells), f"the row ends, with {counts}; {remedy}")
        return cells[:width] + [""] * (width - len(cells))

    def cells(self, columns: Collection[int]) -> Iterator[str]:
        """Yield every cell of these columns."""
        if columns:
            yield from (cells[i] for _, cells in self for i in columns)


class Numbers:
    """Reads numbers with the decimal mark that a file's unambiguous cells show.

    `unread` cells count only if none of `cells` shows it. If nothing does, the separator's usual
    mark is taken, but only for a `time` and only if none of the `times` is a whole number.
    """

    def __init__(
        self, cells: Iterable[str], unread: Iterable[str], times: Iterable[str], separator: str
    ) -> None:
        marks, commas = self._shown(cells)
        marks = marks or self._shown(unread)[0]
        if separator == "," and not marks and not commas:
            marks = {"."}
        self._mark = self._time_mark = next(iter(marks)) if len(marks) == 1 else None
        # Files with semicolons mostly come from countries where 1,500 is a fraction.
        if not marks and commas == (separator == ";") and not any(map(self._is_whole, times)):
            self._time_mark = "," if commas else "."

    @staticmethod
    def _is_whole(cell: str) -> bool:
        return cell.strip().isdecimal()

    @classmethod
    def _shown(cls, cells: Iterable[str]) -> tuple[set[str], bool]:
        """Return the marks that some cell can only be read with, and whether any has a comma."""
        marks: set[str] = set()
        commas = False
        for cell in cells:
            if "," in cell or ("." in cell and "." not in marks):
                commas = commas or "," in cell
                readings = cls._readings(_SPACER.sub("", cell.strip().rstrip("xX\u00d7% ")))
                if len(readings) == 1:
                    marks |= readings
        return marks, commas

    @staticmethod
    def _readings(cell: str) -> set[str]:
        return {mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(cell)}

    def __call__(self, cell: str, *, time: bool) -> float:
        """Return the cell's value, or raise ValueError with what is wrong."""
        mark = self._time_mark if time else self._mark
        if cell.isdecimal() or (mark == "." and cell.replace(".", "", 1).isdecimal()):
            return float(cell)
        bare = _SPACER.sub("", cell)
        readings = self._readings(bare)
        if _EITHER.fullmatch(bare):
            if mark is None:
                raise ValueError(
                    "could be a fraction or thousands; write it with no such mark, or with "
                    "two or four decimals"
                )
            readings = {mark}
        if not readings or not any(map(str.isdigit, bare.lower().partition("e")[0])):
            raise ValueError("is not a number; give one without a unit, or leave the cell empty")
        if "." in readings:
            return float(bare.replace(",", ""))
        return float(bare.replace(".", "").replace(",", "."))
