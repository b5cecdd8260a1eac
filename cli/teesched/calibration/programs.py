"""Real programs that join the suite: two aligners, and the site's own from a TOML file."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from teesched._core import TeeschedError
from teesched.calibration.case import SUITE, Case, Effort
from teesched.userfiles import read_toml

FORMAT = 1
FILE_NAME = "calibration.toml"


@dataclass(frozen=True)
class Program:
    """A `[command.NAME]` table. It is left out on nodes that lack a program in `needs`."""

    name: str
    run: list[str]
    family: str | None = None
    prepare: list[list[str]] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    threads: list[int | str] = field(default_factory=lambda: [1])
    mem_mib: int = 1024
    timeout_s: int | None = None

    def cases(self, cpus: int, effort: Effort) -> Iterator[Case]:
        for wanted in self.threads:
            threads = min(wanted, cpus) if isinstance(wanted, int) else cpus
            argv, *prepare = (
                [word.replace("{threads}", str(threads)) for word in words]
                for words in (self.run, *self.prepare)
            )
            yield Case(
                kind="command",
                family=self.family or self.name,
                workload=self.name,
                argv=argv,
                prepare=prepare,
                threads=threads,
                mem_mib=self.mem_mib,
                timeout_s=self.timeout_s or effort.timeout_s,
            )


def aligners(effort: Effort) -> list[Program]:
    """Return Bowtie2 and BLASTN, on a synthetic genome that the job makes."""
    bases, reads = (500_000, 10_000) if effort.quick else (20_000_000, 200_000)
    genome = [SUITE, "genome", str(bases), str(reads)]
    threads: list[int | str] = ["all"] if effort.quick else ["all", 1]
    bowtie2 = "bowtie2 --quiet -p {threads} -x index -f -U reads.fa -S hits.sam"
    blastn = "blastn -num_threads {threads} -db genome.fa -query reads.fa -outfmt 6 -out hits.tsv"
    indexers = {
        bowtie2: "bowtie2-build --quiet --threads {threads} genome.fa index",
        blastn: "makeblastdb -in genome.fa -dbtype nucl",
    }
    return [
        Program(
            name=run.split()[0],
            run=run.split(),
            prepare=[genome, index.split()],
            needs=[run.split()[0], index.split()[0]],
            threads=threads,
        )
        for run, index in indexers.items()
    ]


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\w[\w.+-]{0,63}", value) is not None


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 22


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(check, value))


_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "run": (_list_of(_is_word), 'a list of words, such as ["xz", "-k", "/data/sample"]'),
    "prepare": (_list_of(_list_of(_is_word)), 'a list of commands, such as [["cp", "/a", "."]]'),
    "needs": (_list_of(_is_word), 'a list of programs, such as ["xz"]'),
    "family": (_is_name, "a name of letters, digits and . + - _"),
    "threads": (_list_of(lambda n: n == "all" or _is_count(n)), 'a list such as [1, 4, "all"]'),
    "mem_mib": (_is_count, "a whole number of MiB"),
    "timeout_s": (_is_count, "a whole number of seconds"),
}


def read_programs(path: Path) -> list[Program]:
    """Read the site's commands, or raise with the key that is wrong."""
    document = read_toml(path)
    if (found := document.pop("format", FORMAT)) != FORMAT:
        raise TeeschedError(f"{path}: format {found!r} is unknown; write format = {FORMAT}")
    tables = document.pop("command", {})
    if document or not isinstance(tables, dict):
        stray = next(iter(document), "command")
        raise TeeschedError(f"{path}: {stray!r} is out of place; write [command.NAME] tables")
    for name, table in tables.items():
        _check_table(f"{path}: [command.{name}]", name, table)
    return [Program(name=name, **table) for name, table in tables.items()]


def _check_table(where: str, name: str, table: Any) -> None:
    if not _is_name(name):
        raise TeeschedError(f"{where}: the name must be {_KEYS['family'][1]}")
    for key, value in table.items() if isinstance(table, dict) else ():
        if key not in _KEYS:
            raise TeeschedError(f"{where}: unknown key {key!r}; the keys are: {', '.join(_KEYS)}")
        check, expected = _KEYS[key]
        if not check(value):
            raise TeeschedError(f"{where}: {key} = {value!r} must be {expected}")
    if not isinstance(table, dict) or "run" not in table:
        raise TeeschedError(f"{where} needs `run`, {_KEYS['run'][1]}")
