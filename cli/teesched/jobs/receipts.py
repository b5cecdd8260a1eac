"""Finding the receipts of many jobs, whoever owns them."""

import glob
import math
import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError
from teesched.jobs.records import INTERRUPTED, Job

USUAL_FOLDER = ".local/share/teesched/receipts"
# The decimal places that AdminComment keeps of each figure.
_PLACES = {"slowdown": 2, "low": 2, "high": 2, "startup_s": 0, "wait_s": 0}


def of_job(job: Job, cluster: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a run's receipts. Ids are reused, so each must name the decision that Slurm has."""
    paths = list(_folder(job.user).of_job(job.raw_id, cluster))
    is_one_of_several = job.is_rerun or job.state in INTERRUPTED
    if is_one_of_several:
        paths += [old for p in paths for old in p.parent.glob(f"{glob.escape(p.stem)}.earlier-*")]
    for path in paths:
        with suppress(TeeschedError):
            content = _core.read_receipt(path)
            is_own = str(content["job_id"]) == job.raw_id
            if is_one_of_several:
                is_own &= job.submitted <= content["started_at"] <= (job.ended or math.inf)
            if is_own and job.decision and content["decision"]["id"] == job.decision["id"]:
                yield path, content


def difference(job: Job, cluster: str, receipt: Mapping[str, Any]) -> str | None:
    """Return a key of the receipt's decision that is not as in Slurm's record: a node writes it."""
    own = dict(receipt["decision"])
    own |= {key: round(own[key], places) for key, places in _PLACES.items() if key in own}
    held: dict[str, Any] = {**(job.decision or {}), "cluster": cluster, "uid": int(job.uid)}
    if script := held.pop("sealed_script", None):
        held["script_sha256"] = script
    # AdminComment words the reasons anew.
    return next((key for key in held if key != "why" and own.get(key) != held[key]), None)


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
