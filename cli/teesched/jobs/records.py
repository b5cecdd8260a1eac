"""The runs of jobs that the controller and accounting show to the caller."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from teesched import _core, slurm
from teesched._core import TeeschedError
from teesched.jobs.decision import Decision
from teesched.slurm import sacctmgr, scontrol

# After one of these a job may go on, in another record.
INTERRUPTED = {"NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "REQUEUED", "RESIZING", "REVOKED"}
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"} | INTERRUPTED

_PATIENCE_S = 600
# What squeue and sacct call each column.
_COLUMNS = {
    "id": ("JobArrayID", "JobID"),
    "raw_id": ("JobID", "JobIDRaw"),
    "user": ("UserName", "User"),
    "uid": ("UserID", "UID"),
    "account": ("Account", "Account"),
    "state": ("State", "State"),
    "submitted": ("SubmitTime", "Submit"),
    "started": ("StartTime", "Start"),
    "ended": ("EndTime", "End"),
    "nodes": ("NodeList", "NodeList"),
    "elapsed": ("TimeUsed", "Elapsed"),
    "limit": ("TimeLimit", "Timelimit"),
    "comment": ("admin_comment", "AdminComment"),
    "name": ("Name", "JobName"),
}
_SQUEUE = {key: names[0] for key, names in _COLUMNS.items()}
_SQUEUE |= {"restarts": "RestartCnt", "is_batch": "BatchFlag", "command": "Command"}
_SACCT = {key: names[1] for key, names in _COLUMNS.items()} | {"submit_line": "SubmitLine"}
# From this release salloc tells the controller its command, and so looks like srun.
_SALLOC_HAS_COMMAND = (23, 2)


class Job(NamedTuple):
    """One run of a job, or of a task of an array. `raw_id` is the number that its receipt has."""

    id: str
    raw_id: str
    user: str
    account: str | None
    state: str
    submitted: int
    """A requeue submits the job anew."""
    ended: int | None
    elapsed_s: int
    limit_s: int | None
    decision: Decision | None
    name: str
    uid: str = ""
    started: int | None = None
    is_rerun: bool = False
    is_known: bool = True
    """Whether `decision` can be believed: accounting gets AdminComment only at a run's end."""
    was_stopped: bool = False
    """Whether a node refused this run before any step of it had started."""
    outside: bool | None = None
    """Whether it has a command that is no step, if its AdminComment says."""
    may_be_salloc: bool = False
    nodes: str = ""
    """Slurm's list of them, in its short form."""

    @property
    def runs_outside(self) -> bool:
        """Whether salloc starts a command of its own, on the submit host."""
        return self.may_be_salloc if self.outside is None else self.outside

    @property
    def is_refused(self) -> bool:
        return self.was_stopped and not self.runs_outside


def from_controller(*filters: str) -> list[Job]:
    """Return the latest run of each job. An array's waiting tasks are one record: see `tasks`."""
    end = separator()
    columns = ",".join(f"{column}:{end}" for column in _SQUEUE.values())
    options = ("--noheader", "--all", "--states=all", f"--Format={columns}", *filters)
    table = slurm.ask(
        "squeue", *options, remedy="check that slurmctld is up", timeout_s=_PATIENCE_S
    )
    return [
        _job(row)._replace(is_rerun=row["restarts"] != "0", may_be_salloc=_may_be_salloc(row))
        for row in _rows(table, end, _SQUEUE)
    ]


def _may_be_salloc(row: Mapping[str, str]) -> bool:
    return row["is_batch"] == "0" and (
        row["command"] in ("", "(null)") or slurm.release() >= _SALLOC_HAS_COMMAND
    )


def from_accounting(*filters: str) -> list[Job]:
    """Return every run of each job."""
    end = separator()
    options = ["--noheader", "--allocations", "--duplicates", "--parsable", f"--delimiter={end}"]
    options += [f"--format={','.join(_SACCT.values())}", *filters]
    table = slurm.ask("sacct", *options, remedy=sacctmgr.REMEDY, timeout_s=_PATIENCE_S)
    return [
        _job(row)._replace(
            is_known=row["state"].split()[0] in ENDED,
            may_be_salloc=bool(re.match(r"\S*salloc(\s|$)", row["submit_line"])),
        )
        for row in _rows(table, end, _SACCT)
    ]


def merge(current: Sequence[Job], past: Iterable[Job]) -> list[Job]:
    """Return each run once, in order. The controller's records, `current`, have the last word."""
    latest = {(task.id, task.uid): task for job in current for task in tasks(job)}
    # Accounting's list of an array's waiting tasks lags behind.
    arrays = {job.id.partition("_")[0] for job in current}
    fresh = (job for job in past if "_[" not in job.id or job.id.partition("_")[0] not in arrays)
    runs: dict[tuple[str, str, int], Job] = {}
    for job in sorted(fresh, key=lambda job: job.is_known):
        runs |= {(task.id, task.uid, task.submitted): task for task in tasks(job)}
    for key, run in runs.items():
        now = latest.get(key[:2])
        # A run whose end accounting missed, or a job that was resized. Else the id was used again.
        if now and not run.is_known and (now.is_rerun or run.submitted > now.submitted):
            runs[key] = run._replace(decision=now.decision, outside=now.outside, is_known=True)
    for job in latest.values():
        key = (job.id, job.uid, job.submitted)
        runs[key] = job._replace(may_be_salloc=runs.get(key, job).may_be_salloc)
    ordered = sorted(runs.values(), key=lambda job: (_place(job), job.uid, job.submitted))
    return [
        job._replace(is_rerun=True)
        if before and (before.id, before.uid) == (job.id, job.uid) and before.state in INTERRUPTED
        else job
        for before, job in zip([None, *ordered], ordered, strict=False)
    ]


def _place(job: Job) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", job.id)]


def tasks(job: Job) -> Iterator[Job]:
    """Yield the job, or each of the tasks that have not started, such as `7_[1-99:2,200%10]`."""
    array, bracket, listed = job.id.partition("_[")
    if not bracket:
        yield job
        return
    if not (indices := _core.array_indices(listed)):
        raise TeeschedError(f"Slurm lists an array's tasks as {job.id!r}; report this as a bug")
    yield from (job._replace(id=f"{array}_{index}") for index in indices)


def separator() -> str:
    """A job's name may hold anything, a line's end too, but it cannot hold this.

    It has no letter or digit, so that it stands out in a line of headings.
    """
    return f"<{''.join(secrets.choice('~!#$&*()/=?@^.;|') for _ in range(16))}>"


def _rows(table: str, end: str, keys: Mapping[str, str]) -> Iterator[dict[str, str]]:
    fields = iter(table.split(end)[:-1])
    for row in zip(*[fields] * len(keys), strict=True):
        yield dict(zip(keys, row, strict=True))


@lru_cache(maxsize=1024)
def _summary(comment: str) -> tuple[Decision | None, bool | None]:
    decision = _core.read_comment(comment)
    outside = decision.pop("outside", None) if decision else None
    return decision, outside and outside == "yes"


def _job(row: Mapping[str, str]) -> Job:
    state, submitted = row["state"].split()[0], int(row["submitted"])
    decision, outside = _summary(row["comment"])
    # A job that never had nodes has a start too: the one expected, or the time of its end.
    has_started = row["nodes"] not in ("", "None assigned") and state != "PENDING"
    return Job(
        id=row["id"].strip(),
        raw_id=row["raw_id"],
        user=row["user"],
        uid=row["uid"],
        account=None if row["account"] in ("", "(null)") else row["account"],
        state=state,
        submitted=submitted,
        started=int(row["started"]) if has_started and row["started"].isdecimal() else None,
        ended=int(row["ended"]) if state in ENDED and row["ended"].isdecimal() else None,
        elapsed_s=scontrol.seconds(row["elapsed"]) or 0,
        limit_s=scontrol.seconds(row["limit"]),
        decision=decision,
        outside=outside,
        was_stopped=_core.has_refusal(row["comment"], int(row["raw_id"]), submitted),
        name=row["name"],
        nodes=row["nodes"] if has_started else "",
    )
