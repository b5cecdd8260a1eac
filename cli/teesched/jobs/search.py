"""Finding the jobs of some users, accounts or period, and saying what may be missing."""

import pwd
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from teesched._core import TeeschedError
from teesched.jobs import access, memory, records
from teesched.jobs.database import Database
from teesched.jobs.records import Job
from teesched.jobs.scope import Gap, Scope, has_login, moment, no_account
from teesched.slurm import scontrol
from teesched.slurm.scontrol import Fields

SOURCES = {"accounting": "Slurm's accounting", "controller": "what the controller still knows"}
# The controller tells accounting of a new job within five seconds.
_LAG_S = 10
_QUEUE_IS_HIDDEN = Gap(
    "hidden",
    "the controller hides other users' jobs from you (PrivateData=jobs in slurm.conf); "
    f"audit your own with --user, or {access.REMEDY}",
)


class Found(NamedTuple):
    cluster: str
    source: str
    """A key of SOURCES."""
    jobs: list[Job]
    gaps: Sequence[Gap] = ()
    """Empty only if these are all the jobs."""
    accounts: Sequence[str] = ()
    """Those that were asked for, and their sub-accounts."""


class _Past(NamedTuple):
    source: str
    scope: Scope
    """With the sub-accounts."""
    jobs: list[Job]
    gaps: list[Gap]
    accounts: set[str] | None
    """Those that are known to exist, with or without jobs. None if the caller may not know."""


def find(asked: Scope) -> Found:
    """Ask the controller, and accounting if there is any. Users may be given by name."""
    scope = asked._replace(
        users=[*map(_uid, asked.users)], accounts=[name.lower() for name in asked.accounts]
    )
    began = int(time.time())
    controller = scontrol.config()
    # The controller is asked first: a job that it forgets in between is then in accounting.
    current = records.from_controller()
    now = int(time.time())
    if "slurmdbd" in controller["AccountingStorageType"]:
        try:
            past = _from_database(scope, controller, current, now)
        except TeeschedError as error:
            gap = Gap("unrecorded", f"accounting cannot be read, so jobs may be missing: {error}")
            past = _Past("controller", scope, [], [gap], None)
    else:
        gaps = [*memory.gaps(scope, controller, current, now)]
        if not access.Viewer().sees_queue(scope, controller):
            gaps = [_QUEUE_IS_HIDDEN, *gaps]
        past = _Past("controller", scope, [], gaps, set())
    # Accounting may still have a job under an account that it has left.
    recorded = {job.raw_id for job in past.jobs}
    current = [job for job in current if past.scope.owns(job) or job.raw_id in recorded]
    # One that accounting alone shows, and that came after the controller was asked, is too new.
    runs = [r for r in records.merge(current, past.jobs) if r.is_known or r.submitted < began]
    jobs = [run for run in runs if past.scope.owns(run) and scope.spans(run, now)]
    gaps = [*past.gaps, *_doubts(asked, past.accounts, runs, jobs)]
    return Found(controller["ClusterName"], past.source, jobs, gaps, past.scope.accounts)


def _uid(user: str) -> str:
    """Slurm's commands drop a name that they do not know, and then may show everyone's jobs."""
    try:
        return str(int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid)
    except (KeyError, ValueError):
        raise TeeschedError(f"there is no user {user!r}; give a login name or a uid") from None


def _from_database(named: Scope, controller: Fields, current: Sequence[Job], now: int) -> _Past:
    database = Database(controller)
    scope, gaps = database.with_sub_accounts(named)
    accounts = None if gaps else set(database.parents if named.accounts else ())
    sees_queue = database.viewer.sees_queue(named, controller)
    # Accounting does not list a job that is held, or that has only just come.
    if not sees_queue and scope.overlaps(now - _LAG_S, None):
        gaps.append(_QUEUE_IS_HIDDEN)
    is_recent = (scope.since or 0) >= memory.horizon(controller, now)
    if not (sees_queue and is_recent and not memory.lost_runs(scope, current)):
        gaps += database.gaps(named, now)
    jobs, unasked = database.jobs(scope, now)
    return _Past("accounting", scope, jobs, gaps + unasked, accounts)


def _doubts(
    asked: Scope, accounts: set[str] | None, seen: Sequence[Job], jobs: Sequence[Job]
) -> Iterator[Gap]:
    """Yield what is wrong with the question, or with the jobs that answer it."""
    used = {job.account.lower() for job in seen if job.account}
    for name in dict.fromkeys(asked.accounts):
        if accounts is not None and name.lower() not in accounts | used:
            yield no_account(name)
    for uid in {user for user in asked.users if user.isdecimal()} - {job.uid for job in seen}:
        if not has_login(uid):
            yield Gap("user", f"there is no user {uid}, nor a job of that uid; check the number")
    if unknown := [job.id for job in jobs if not job.is_known]:
        yield Gap(
            "unknown",
            f"accounting has a job's level only after its end, and the controller does not show "
            f"you {len(unknown):,} that have not ended, such as {unknown[0]}; try again later",
        )
    if asked.since is not None and asked.until is not None and asked.since > asked.until:
        since, until = moment(asked.since), moment(asked.until)
        yield Gap("period", f"--since {since} is after --until {until}; swap them")
    elif not jobs:
        yield Gap("empty", "no job was found; check the user, account and period")
