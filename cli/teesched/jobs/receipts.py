"""Finding the receipts of many jobs, whoever owns them."""

import glob
import math
import os
import pwd
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
# Slurm's number for the shell of an salloc, which holds the job's guests as a batch script does.
_INTERACTIVE = 0xFFFF_FFFA

Stored = tuple[Path, dict[str, Any]]


def of_job(job: Job, cluster: str) -> Iterator[Stored]:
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


def node_fault(job: Job, contents: Iterable[Mapping[str, Any]]) -> str | None:
    """Say how the nodes that a run's receipts are from differ from those in Slurm's record."""
    if (held := _core.hostnames(job.nodes)) is None:
        return f"Slurm's record lists its nodes as {job.nodes!r}, which cannot be read"
    seen: set[str] = set()
    # No report covers an unlinked guest's node, so each launch counts as one, whatever it names.
    unlinked: dict[int | None, str] = {}
    for receipt in contents:
        if roster := receipt.get("roster"):
            names = [guest["node"] for guest in roster["guests"]]
            if strangers := set(names).difference(held):
                return f"its roster lists {min(strangers)}, which is not in Slurm's record"
            seen.update(names)
        else:
            launch = None if receipt["decision"]["script_sha256"] else receipt["step_id"]
            unlinked.setdefault(launch, receipt["node"])
    seen.update(name if name in held else name.partition(".")[0] for name in unlinked.values())
    missing = [name for name in held if name not in seen]
    if len(held) < 2 or not missing:
        return None
    more = f" and {len(missing) - 1} more" if missing[1:] else ""
    return f"Slurm's record has the node {missing[0]}{more}, which left no receipt"


def result(found: Sequence[Stored]) -> Stored | None:
    """Return the receipt that tells how a job ended, with what all of its guests used."""
    if not found:
        return None
    found = sorted(found, key=lambda each: (not _is_whole_job(each[1]), each[1]["step_id"] or 0))
    path, first = found[0]
    decision = first["decision"]
    # The step that holds a batch job's other guests ends well whatever the script did.
    if not _is_whole_job(first) and decision["script_sha256"] and decision.get("nodes"):
        return None
    if "roster" in first and "usage" in first:
        return path, first | {"usage": _usage(first, [receipt for _, receipt in found])}
    return path, first


def _is_whole_job(receipt: Mapping[str, Any]) -> bool:
    step = receipt["step_id"]
    return step is None or (step == _INTERACTIVE and "roster" in receipt)


def _usage(first: Mapping[str, Any], found: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Put together what `first`'s guest and those linked to it used. `found` is in step order."""
    guests = first["roster"]["guests"]
    linked = [each for each in found if each.get("roster", {}).get("guests") == guests]
    if _is_whole_job(first):
        # A later step only enters a guest, whose own receipt counts what it used.
        linked = [*{each["roster"]["own"]: each for each in reversed(linked)}.values()]
    else:
        linked = [each for each in linked if each["step_id"] == first["step_id"]]
    used = [each["usage"] for each in linked if "usage" in each]
    seen = {each["roster"]["own"] for each in linked if "usage" in each}
    return {
        "peak_memory_mib": max(each["peak_memory_mib"] for each in used),
        "cpu_s": sum(each["cpu_s"] for each in used),
        "out_of_memory": any(each["out_of_memory"] for each in used),
        "nodes": len(guests),
        "unmeasured": [guest["node"] for place, guest in enumerate(guests) if place not in seen],
    }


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
