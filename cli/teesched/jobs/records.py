"""The jobs of a user, an account or a period, as far as Slurm lets the caller see them."""

import os
import pwd
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from teesched import _core, slurm
from teesched._core import TeeschedError
from teesched.jobs.decision import Decision
from teesched.slurm import scontrol

SOURCES = {
    "accounting": "Slurm's accounting",
    "controller": "what the controller still knows, which leaves out jobs that ended earlier",
}
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}
# A job may end like this, or be requeued.
INTERRUPTED = {"NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "REQUEUED"}

_PATIENCE_S = 600
# The earliest Unix time that sacct takes. Without one it starts at midnight.
_EARLIEST = 1_000_000
_SACCT = "JobID,JobIDRaw,User,Account,State,Submit,End,Elapsed,Timelimit,AdminComment,JobName"
_SQUEUE = (
    "JobArrayID,JobID,UserName,Account,State,SubmitTime,EndTime,TimeUsed,TimeLimit,"
    "admin_comment,Name"
)


class Scope(NamedTuple):
    """Empty lists and None select everything. Times are Unix times."""

    users: Sequence[str] = ()
    accounts: Sequence[str] = ()
    since: int | None = None
    until: int | None = None


class Job(NamedTuple):
    """One job, or one task of an array. `raw_id` is the number that its receipt has."""

    id: str
    raw_id: str
    user: str
    account: str | None
    state: str
    submitted: int
    ended: int | None
    elapsed_s: int
    limit_s: int | None
    decision: Decision | None
    name: str


class Records(NamedTuple):
    cluster: str
    source: str
    """A key of SOURCES."""
    jobs: list[Job]


def find(scope: Scope) -> Records:
    """Ask accounting, if there is any, and the controller."""
    config = scontrol.config()
    filters = [f"--user={','.join(map(_uid, scope.users))}"] if scope.users else []
    filters += [f"--account={','.join(scope.accounts).lower()}"] if scope.accounts else []
    has_database = "slurmdbd" in config["AccountingStorageType"]
    # Accounting gets a job's AdminComment only when the job ends, so the controller has the last
    # word. It is asked first: a job that it forgets in between has reached accounting by then.
    current = _from_controller(filters)
    past = _from_accounting(filters, scope) if has_database else ()
    latest: dict[tuple[str, str], Job] = {}
    namesakes = []
    for job in (*sorted(past, key=lambda job: job.submitted), *current):
        earlier = latest.get((job.id, job.user))
        # Slurm has used the id again.
        if earlier and earlier.state in ENDED and earlier.decision != job.decision:
            namesakes.append(earlier)
        latest[job.id, job.user] = job
    during = (job for job in (*namesakes, *latest.values()) if _is_during(job, scope))
    jobs = sorted(during, key=_place)
    return Records(config["ClusterName"], "accounting" if has_database else "controller", jobs)


def _uid(user: str) -> str:
    """Slurm's commands drop a name that they do not know, and then may show everyone's jobs."""
    try:
        return user if user.isdecimal() else str(pwd.getpwnam(user).pw_uid)
    except (KeyError, ValueError):
        raise TeeschedError(f"there is no user {user!r}; give a login name or a uid") from None


def _place(job: Job) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", job.id)]


def _is_during(job: Job, scope: Scope) -> bool:
    too_early = job.ended is not None and job.ended < (scope.since or 0)
    return not too_early and (scope.until is None or job.submitted <= scope.until)


def _from_controller(filters: Sequence[str]) -> Iterator[Job]:
    end = _separator()
    columns = ",".join(f"{column}:{end}" for column in _SQUEUE.split(","))
    options = ("--noheader", "--local", "--all", "--states=all", f"--Format={columns}")
    return _jobs(_ask("squeue", *options, *filters, remedy="check that slurmctld is up"), end)


def _from_accounting(filters: Sequence[str], scope: Scope) -> Iterator[Job]:
    end = _separator()
    options = ["--noheader", "--local", "--allocations", "--duplicates", "--parsable"]
    options += [f"--delimiter={end}", f"--format={_SACCT}", *["--allusers"] * (not scope.users)]
    # A start in the future is an error.
    options += [f"--starttime=uts{min(max(scope.since or 0, _EARLIEST), int(time.time()) - 60)}"]
    remedy = "check that slurmdbd is up, or ask for a shorter period with --since"
    return _jobs(_ask("sacct", *options, *filters, remedy=remedy), end)


def _separator() -> str:
    """A job's name may hold anything, a line's end too, but it cannot hold this."""
    return f"~{secrets.token_hex(8)}~"


def _ask(command: str, *options: str, remedy: str) -> str:
    # Otherwise a long list of an array's tasks is cut short.
    whole = os.environ | {"SLURM_BITSTR_LEN": "0"}
    return slurm.ask(command, *options, remedy=remedy, env=whole, timeout_s=_PATIENCE_S)


_decision = lru_cache(maxsize=1024)(_core.read_comment)


def _jobs(table: str, separator: str) -> Iterator[Job]:
    fields = iter(table.split(separator)[:-1])
    for row in zip(*[fields] * len(_SACCT.split(",")), strict=True):
        ids, raw_id, user, account, state, submitted, ended, elapsed, limit, comment, name = row
        state = state.split()[0]
        job = Job(
            id=ids.strip(),
            raw_id=raw_id,
            user=user,
            account=None if account in ("", "(null)") else account,
            state=state,
            submitted=int(submitted),
            ended=int(ended) if ended.isdecimal() and state in ENDED | INTERRUPTED else None,
            elapsed_s=scontrol.seconds(elapsed) or 0,
            limit_s=scontrol.seconds(limit),
            decision=_decision(comment),
            name=name,
        )
        array, bracket, tasks = job.id.partition("_[")
        if bracket:
            yield from (job._replace(id=f"{array}_{index}") for index in _indices(tasks))
        else:
            yield job


def _indices(tasks: str) -> Iterator[int]:
    """Read the tasks that have not started, such as `1-99:2,200%10]`."""
    for part in re.split(r"[%\]]", tasks)[0].split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+)(?::(\d+))?)?", part)):
            raise TeeschedError(f"Slurm lists an array's tasks as {part!r}; report this as a bug")
        yield from range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
