"""A survey of the jobs that have run: from accounting, or from a file that sacct wrote."""

import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple, TypedDict

from teesched import _core, slurm
from teesched._core import TeeschedError
from teesched.jobs import records
from teesched.jobs.database import Database
from teesched.jobs.scope import Gap, Scope, moment, no_account
from teesched.slurm import sacctmgr, scontrol
from teesched.slurm.scontrol import Fields
from teesched.units import printable

USUAL_DAYS = 365
_DAY_S = 86400
# slurmdbd and sacct each hold a whole answer in memory.
_SLICE_S = 31 * _DAY_S
_PIECE_BYTES = 1 << 18
_OPTIONS = ("--duplicates", f"--format={_core.SURVEY_COLUMNS}")


class NotTaken(TypedDict):
    reason: str
    text: str
    jobs: int
    cpu_hours: float


class Total(TypedDict):
    name: str
    tee: str
    emulated: bool
    typical_hardware: str | None
    levels: list[str]
    jobs: int
    cpu_hours: float
    extra_cpu_hours: float
    extra_cpu_hours_range: tuple[float, float]
    gib_hours: float
    extra_gib_hours: float
    extra_gib_hours_range: tuple[float, float]
    unproven: bool
    not_taken: list[NotTaken]


class Program(TypedDict):
    name: str
    has_other_names: bool
    jobs: int
    cpu_hours: float


class Figures(TypedDict):
    """As predictor/survey gives them."""

    jobs: int
    cpu_hours: float
    platforms: list[Total]
    other_tees: list[Total]
    programs: list[Program]
    missing: dict[str, int]
    left_out: dict[str, int]
    has_gpu_jobs: bool
    requeued: int
    repeated: int
    other_lines: int
    first_other_line: str | None
    sacct_errors: int
    first_sacct_error: str | None
    unreadable_cells: int
    first_unreadable_cell: str | None
    unreadable_rows: int
    first_unreadable_row: str | None
    accounts: list[str]
    users: list[str]
    period: tuple[str, str] | None
    model: str


class Survey(NamedTuple):
    source: str
    figures: Figures
    gaps: Sequence[Gap]
    """Empty only if it saw all the jobs that were asked for."""
    command: str
    """What saves a file with all that a survey reads."""


def of_file(path: Path, asked: Scope, config: Path | None) -> Survey:
    """Read a file, or standard input for `-`."""
    is_piped = str(path) == "-"
    name, command = "standard input" if is_piped else printable(str(path)), _command(asked)
    reader = _reader(asked, config)
    with (
        nullcontext(sys.stdin.buffer) if is_piped else path.open("rb") as file,
        _explained(name, f"save it with `{command}`"),
    ):
        _read(file, reader)
        figures = _finish(reader)
    gaps = [
        Gap("account", f"{name} has no job of account {account!r}; check the name")
        for account in asked.accounts
        if account not in figures["accounts"]
    ]
    return Survey(
        name, figures, [*_losses(figures, f"save the jobs with `{command}`"), *gaps], command
    )


def of_accounting(asked: Scope, config: Path | None) -> Survey:
    now, command = int(time.time()), _command(asked)
    controller = _controller(f"give a file that was saved with `{command}`")
    database = Database(controller)
    named = asked._replace(since=now - USUAL_DAYS * _DAY_S) if asked.since is None else asked
    scope, gaps = database.with_sub_accounts(named)
    unknown = [] if gaps else [name for name in asked.accounts if name not in database.parents]
    # With no --since, the survey is of what accounting has kept.
    gaps += [g for g in database.gaps(named, now) if g.kind != "purged" or asked is named]
    questions, unasked = database.questions(scope, now, _SLICE_S)
    reader = _reader(scope, config)
    for question in questions:
        options = (*_OPTIONS, "--parsable", f"--delimiter={records.separator()}", *question)
        with (
            slurm.stream("sacct", *options, remedy=sacctmgr.REMEDY) as output,
            _explained("sacct's answer", "report this as a bug"),
        ):
            _read(output, reader)
    remedy = "check those jobs with sacct, or narrow --since"
    with _explained("sacct's answer", remedy):
        figures = _finish(reader)
    # Accounting repeats a job only because it was asked in slices.
    figures["repeated"] = 0
    gaps += _losses(figures, remedy)
    gaps += [no_account(name) for name in unknown if name not in figures["accounts"]]
    source = f"the accounting of cluster {database.cluster} since {moment(named.since or 0)[:10]}"
    return Survey(source, figures, [*gaps, *unasked, *_untracked_gpus(controller)], command)


def _losses(figures: Figures, remedy: str) -> Iterator[Gap]:
    """Yield what the rows themselves show to be lost."""
    if error := figures["first_sacct_error"]:
        yield Gap("unknown", f"sacct may have left jobs out, since it said {error!r}; {remedy}")
    if first := figures["first_unreadable_row"]:
        rows = f"{figures['unreadable_rows']:,} (the first: {first})"
        yield Gap("unknown", f"left out the jobs' rows that are unreadable: {rows}; {remedy}")
    if count := figures["left_out"].get("only_steps"):
        yield Gap("unknown", f"left out the jobs with rows only for steps: {count:,}; {remedy}")


def _controller(remedy: str) -> Fields:
    if not slurm.is_installed("sacct"):
        raise TeeschedError(f"sacct is not installed here; {remedy}")
    try:
        controller = scontrol.config()
    except TeeschedError as error:
        raise TeeschedError(f"{error}, or {remedy}") from error
    if "slurmdbd" not in controller["AccountingStorageType"]:
        raise TeeschedError(f"this cluster has no accounting (slurmdbd); set it up, or {remedy}")
    return controller


def _untracked_gpus(controller: Fields) -> Iterator[Gap]:
    has_gpus = "gpu" in controller["GresTypes"].split(",")
    if has_gpus and "gres/gpu" not in controller["AccountingStorageTRES"]:
        yield Gap(
            "unrecorded",
            "accounting does not record GPUs, so jobs that used one count as jobs that a TEE could "
            "take; add gres/gpu to AccountingStorageTRES in slurm.conf",
        )


def _command(asked: Scope) -> str:
    since = f"now-{USUAL_DAYS}days" if asked.since is None else moment(asked.since)
    accounts = [f"--account={','.join(asked.accounts)}"] if asked.accounts else []
    words = ["sacct", "--allusers", "--parsable2", f"--starttime={since}", *accounts, *_OPTIONS]
    return f"{shlex.join(words)} > jobs.txt"


def _reader(scope: Scope, config: Path | None) -> _core.Survey:
    offset_s = time.localtime(scope.since).tm_gmtoff
    selection = {"accounts": set(scope.accounts), "since": scope.since, "offset_s": offset_s}
    return _core.Survey(selection, config)


def _read(file: IO[bytes], reader: _core.Survey) -> None:
    while piece := file.read(_PIECE_BYTES):
        reader.read(piece)


def _finish(reader: _core.Survey) -> Figures:
    # Python's own handler would wait until every job had been predicted.
    handler = signal.getsignal(signal.SIGINT)
    if callable(handler):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        figures: Figures = reader.finish()
    finally:
        signal.signal(signal.SIGINT, handler)
    return figures


@contextmanager
def _explained(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except TeeschedError as error:
        raise TeeschedError(f"{name}: {error}; {remedy}") from error
