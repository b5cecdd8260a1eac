"""The question that is put to Slurm's records, and the ways in which an answer falls short."""

import pwd
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from teesched.jobs.records import Job


class Scope(NamedTuple):
    """Empty lists and None select everything. Users are uids, and times are Unix times."""

    users: Sequence[str] = ()
    accounts: Sequence[str] = ()
    since: int | None = None
    until: int | None = None

    def owns(self, job: Job) -> bool:
        """Whether the job is of one of these users and accounts."""
        is_user = not self.users or job.uid in self.users
        return is_user and (not self.accounts or (job.account or "").lower() in self.accounts)

    def spans(self, job: Job, now: int) -> bool:
        """A job counts from its submission, and a later run of it from its start."""
        begin = (job.started or job.ended or now) if job.is_rerun else job.submitted
        return self.overlaps(begin, max(job.ended or now, begin))

    def overlaps(self, begin: int, end: int | None) -> bool:
        """Whether the period has a moment between these times. None is no end."""
        first = max(begin, self.since or 0)
        return all(last is None or first <= last for last in (end, self.until))


class Gap(NamedTuple):
    """A reason why there may be jobs that were not seen. `text` has the remedy too."""

    kind: Literal[
        "hidden",
        "purged",
        "unrecorded",
        "forgotten",
        "unknown",
        "account",
        "user",
        "period",
        "empty",
    ]
    text: str


def no_account(name: str) -> Gap:
    return Gap("account", f"Slurm shows no account {name!r}, nor a job of it; check the name")


def has_login(uid: str) -> bool:
    try:
        pwd.getpwuid(int(uid))
    except KeyError:
        return False
    return True


def moment(time: int) -> str:
    """Return a time as --since takes it."""
    return f"{datetime.fromtimestamp(time):%Y-%m-%dT%H:%M:%S}"
