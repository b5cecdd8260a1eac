"""What finished jobs show of start-up and of the limits that they were given.

Receipts are their owners' to edit, so these figures are only shown: routing never reads them.
"""

import math
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from teesched import _core
from teesched._core import TeeschedError
from teesched.jobs import receipts, search
from teesched.jobs.scope import Scope
from teesched.site import label

DAYS = 30
# A limit is far too generous for a job that ended well and used under this share of it.
GENEROUS = 0.1
_CUT_SHORT = ("CANCELLED", "REQUEUED", "RESIZING", "REVOKED")
_PERIODS = {
    "accounting": f"ended in the last {DAYS} days",
    "controller": "have ended and are still known",
}
_LIMITS = {
    "jobs": "Jobs",
    "timed_out": "Out of time",
    "generous_time": f"Used under {GENEROUS:.0%}",
    "receipts": "Receipts read",
    "out_of_memory": "Out of memory",
    "generous_memory": f"Used under {GENEROUS:.0%}",
}
_STARTUP = ("up_to_gib", "jobs", "users", "median_s", "predicted_s")


class Outcomes(NamedTuple):
    source: str
    limits: list[dict[str, Any]]
    """For each platform, the counts of _LIMITS. Those of memory are among `receipts`."""
    startup: list[dict[str, Any]]
    """For each platform and size of guest."""


class Table(NamedTuple):
    title: str
    heads: list[str]
    rows: list[list[str]]


def if_known() -> Outcomes | None:
    """Look at the tagged jobs that ended in the last DAYS, where there is a cluster to ask."""
    if not _core.slurm_conf().exists():
        return None
    try:
        found = search.find(Scope(since=int(time.time()) - DAYS * 86400))
    except TeeschedError as error:
        print(f"teesched: finished jobs are left out: {error}", file=sys.stderr)
        return None
    # The table's title says that the controller forgets.
    for gap in (gap for gap in found.gaps if gap.kind in ("hidden", "purged", "unrecorded")):
        print(f"teesched: some finished jobs may be left out: {gap.text}", file=sys.stderr)
    return of(found)


def of(found: search.Found) -> Outcomes:
    limits: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)
    starts: dict[tuple[str, bool, int], list[tuple[str, float, float]]] = defaultdict(list)
    for job in found.jobs:
        if job.decision is None or job.ended is None or job.state in _CUT_SHORT or job.is_refused:
            continue
        platform, is_good = (
            (job.decision["platform"], job.decision["emulated"]),
            job.state == "COMPLETED",
        )
        limits[platform].update(
            jobs=1,
            timed_out=int(job.state == "TIMEOUT"),
            generous_time=int(is_good and job.elapsed_s < GENEROUS * (job.limit_s or 0)),
        )
        if not (result := receipts.result([*receipts.of_job(job, found.cluster)])):
            continue
        _, receipt = result
        own_mib = receipt["decision"]["native_mem_mib"] or 0
        if usage := receipt.get("usage"):
            limits[platform].update(
                receipts=1,
                out_of_memory=int(usage["out_of_memory"]),
                generous_memory=int(is_good and usage["peak_memory_mib"] < GENEROUS * own_mib),
            )
        if "startup_s" in receipt and (mib := receipt["decision"]["mem_mib"]):
            gib = 1 << max(0, math.ceil(math.log2(mib / 1024)))
            starts[*platform, gib].append(
                (job.user, receipt["startup_s"], job.decision["startup_s"])
            )
    return Outcomes(
        found.source,
        [
            {"platform": name, "emulated": emulated} | {key: counts[key] for key in _LIMITS}
            for (name, emulated), counts in sorted(limits.items())
        ],
        [
            {"platform": name, "emulated": emulated, "up_to_gib": gib} | _startup(jobs)
            for (name, emulated, gib), jobs in sorted(starts.items())
        ],
    )


def _startup(jobs: list[tuple[str, float, float]]) -> dict[str, Any]:
    """Each user has one vote, however many jobs they ran."""
    by_user = defaultdict(list)
    for user, measured_s, _ in jobs:
        by_user[user].append(measured_s)
    return {
        "jobs": len(jobs),
        "users": len(by_user),
        "median_s": round(statistics.median(map(statistics.median, by_user.values())), 1),
        "predicted_s": statistics.median(predicted_s for *_, predicted_s in jobs),
    }


def tables(outcomes: Outcomes | None) -> Iterator[Table]:
    """Yield the figures as people read them."""
    if outcomes and outcomes.limits:
        yield Table(
            f"Limits of the jobs that {_PERIODS[outcomes.source]}",
            ["Platform", *_LIMITS.values()],
            [[_platform(row), *(str(row[key]) for key in _LIMITS)] for row in outcomes.limits],
        )
    if outcomes and outcomes.startup:
        yield Table(
            "Start-up by size of guest, from users' receipts",
            ["Platform", "Up to GiB", "Jobs", "Users", "Median s", "Predicted s"],
            [[_platform(row), *(f"{row[key]:g}" for key in _STARTUP)] for row in outcomes.startup],
        )


def _platform(row: dict[str, Any]) -> str:
    return label(row["platform"], row["emulated"])
