"""CSV as people save it: any common encoding, separator and decimal mark, under any title."""

import codecs
import csv
import io
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from teesched._core import TeeschedError

MAX_BYTES = 128 << 20
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30
_SPACERS = str.maketrans(dict.fromkeys(" \u00a0\u202f\u2009'\u2019"))
# 1,234 and 1.234 are each a whole number in some countries and a fraction in others.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
_FORMULA = re.compile(r"\s*([=@]|[+-].*[(|!])", re.DOTALL)


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    """Read a file, or standard input for `-`."""
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TeeschedError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(data) > MAX_BYTES:
        raise TeeschedError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB; split it")
    return data


def decode(data: bytes, path: Path) -> str:
    """Return the text of a file in UTF-8, UTF-16 or Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise TeeschedError(f"{path} is not a CSV file; in a spreadsheet, save it as CSV")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def column_key(heading: str) -> str:
    """Return `native_s` for `Native (s)` and the like."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def as_text(cell: str) -> str:
    """Return `cell` so that a spreadsheet will not run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


class Sheet:
    """A table whose heading is the early line that names the most of `known` columns."""

    def __init__(self, text: str, name: str, known: Collection[str]) -> None:
        self.name = name
        self._lines = list(io.StringIO(text.removeprefix("\ufeff"), newline=""))
        best = 0
        for number, line in enumerate(self._lines[:_TITLE_LINES]):
            for separator in _SEPARATORS:
                cells = next(
                    csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True)
                )
                if (found := len({column_key(cell) for cell in cells} & set(known))) > best:
                    best, self._start, self.separator, self.headings = (
                        found,
                        number,
                        separator,
                        cells,
                    )
        if not best:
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
                    f"{name}, line {self._start + 1}: column {key} appears twice; remove one"
                )

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and cells, without blank rows or repeated headings."""
        first = self._start + 1
        reader = csv.reader(
            self._lines[first:], delimiter=self.separator, skipinitialspace=True, strict=True
        )
        width, line = len(self.headings), first + 1
        try:
            for cells in reader:
                if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                    raise TeeschedError(
                        f"{self.name}, line {line}: {len(cells)} cells under {width} headings; "
                        f"put quotes around any cell that holds {self.separator!r}"
                    )
                if any(map(str.strip, cells)) and cells[:width] != self.headings:
                    yield line, cells[:width] + [""] * (width - len(cells))
                line = first + reader.line_num + 1
        except csv.Error as error:
            raise TeeschedError(f"{self.name}, line {line}: {error}; check its quotes") from error

    def cells(self, columns: Collection[int]) -> Iterator[str]:
        """Yield every cell of these columns."""
        if columns:
            yield from (cells[i] for _, cells in self for i in columns)


class Numbers:
    """Reads numbers with the decimal mark that a file's unambiguous cells show.

    `unread` cells count only if none of `cells` shows it.
    """

    def __init__(self, cells: Iterable[str], unread: Iterable[str], separator: str) -> None:
        marks, commas = self._shown(cells)
        marks = marks or self._shown(unread)[0]
        if not marks and separator == ";":
            # Such files mostly come from countries where 1,500 is a fraction and 1.500 is not.
            marks = {","} if commas else set()
        elif not commas and "," not in marks:
            marks = {"."}
        self._mark = marks.pop() if len(marks) == 1 else None

    @classmethod
    def _shown(cls, cells: Iterable[str]) -> tuple[set[str], bool]:
        """Return the marks that some cell can only be read with, and whether any has a comma."""
        marks: set[str] = set()
        commas = False
        for cell in cells:
            if "," in cell or ("." in cell and "." not in marks):
                commas = commas or "," in cell
                readings = cls._readings(cell.strip().translate(_SPACERS))
                if len(readings) == 1:
                    marks |= readings
        return marks, commas

    @staticmethod
    def _readings(cell: str) -> set[str]:
        return {mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(cell)}

    def __call__(self, cell: str) -> float:
        """Return the cell's value, or raise ValueError with what is wrong."""
        if self._mark == "." and cell.replace(".", "", 1).isdecimal():
            return float(cell)
        bare = cell.translate(_SPACERS)
        readings = self._readings(bare)
        if _EITHER.fullmatch(bare):
            if self._mark is None:
                raise ValueError("could be a fraction or thousands; write it with no such mark")
            readings = {self._mark}
        if not readings or not any(map(str.isdigit, bare.lower().partition("e")[0])):
            raise ValueError("is not a number; give one without a unit, or leave the cell empty")
        if "." in readings:
            return float(bare.replace(",", ""))
        return float(bare.replace(".", "").replace(",", "."))
