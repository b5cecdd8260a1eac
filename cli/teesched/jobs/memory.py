"""How far back the controller's own records are whole."""

from collections.abc import Iterator, Sequence
from itertools import count

from teesched.jobs.records import Job
from teesched.jobs.scope import Gap, Scope, moment
from teesched.slurm.scontrol import Fields

_REMEDY = "ask your administrator for accounting (slurmdbd)"


def horizon(controller: Fields, now: int) -> int:
    """Return the time from which the controller still has every job that ended."""
    age_s = int(controller["MinJobAge"].split()[0])
    return now - age_s + 1 if age_s else 0


def lost_runs(scope: Scope, current: Sequence[Job]) -> list[Job]:
    """Return the requeued jobs whose earlier runs may have been unprotected, and in the period."""
    reruns = (job for job in current if job.is_rerun and scope.owns(job))
    exposed = (job for job in reruns if not job.decision or job.decision["emulated"])
    return [job for job in exposed if scope.overlaps(0, job.submitted)]


def gaps(scope: Scope, controller: Fields, current: Sequence[Job], now: int) -> Iterator[Gap]:
    """Yield what a cluster without accounting has lost. `current` is all that it shows."""
    kept_from, lost_from = horizon(controller, now), _first_loss(controller, current, now)
    if lost_from is not None and lost_from < kept_from and scope.overlaps(lost_from, kept_from - 1):
        yield Gap(
            "forgotten",
            f"with no accounting, the controller forgets jobs that ended before "
            f"{moment(kept_from)} (MinJobAge); give a later --since, or {_REMEDY}",
        )
    if lost := lost_runs(scope, current):
        yield Gap(
            "forgotten",
            f"with no accounting, the earlier runs of a requeued job such as {lost[0].id} are "
            f"forgotten; {_REMEDY}",
        )


def _first_loss(controller: Fields, current: Sequence[Job], now: int) -> int | None:
    """Return a time before which no missing job can have been submitted; None if none is missing.

    Ids are given out in order, so such a job is younger than all those with lower ids.
    """
    first, following = int(controller["FirstJobId"]), int(controller["NEXT_JOB_ID"])
    jobs = {int(job.raw_id): job for job in current}
    have_wrapped = any(n >= following and job.submitted < now - 60 for n, job in jobs.items())
    if have_wrapped or following < first:
        return 0
    missing = next(n for n in count(first) if n not in jobs)
    if missing >= following:
        return None
    return max(
        (jobs[n].submitted for n in range(first, missing) if not jobs[n].is_rerun), default=0
    )
