"""Finding the receipts of many jobs, whoever owns them."""

import os
import pwd
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from teesched import _core
from teesched._core import TeeschedError
from teesched.jobs.records import Job

USUAL_FOLDER = ".local/share/teesched/receipts"


class Found(NamedTuple):
    path: Path
    content: dict[str, Any]


def of_job(job: Job, cluster: str) -> Iterator[Found]:
    """Yield a job's receipts. Ids are reused, so each must hold the decision that Slurm has."""
    for path in _folder(job.user).of_job(job.raw_id, cluster):
        with suppress(TeeschedError):
            content = _core.read_receipt(path)
            is_own = str(content["job_id"]) == job.raw_id
            if is_own and job.decision and content["decision"]["id"] == job.decision["id"]:
                yield Found(path, content)


@cache
def are_closed(user: str) -> bool:
    """Whether the caller is kept from reading this user's receipts."""
    folder = _path(user)
    return folder is not None and not os.access(folder, os.R_OK | os.X_OK)


@cache
def _folder(user: str) -> _core.Receipts:
    return _core.Receipts(_path(user))


def _path(user: str) -> Path | None:
    """None is the caller's own folder, which their environment may have moved."""
    try:
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError:
        return Path(os.devnull, USUAL_FOLDER)
    return None if entry.pw_uid == os.getuid() else Path(entry.pw_dir, USUAL_FOLDER)
