"""Asking slurmdbd for a period's jobs, and how far back its records are whole."""

import os
import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cached_property

from teesched import slurm
from teesched.jobs import access, records
from teesched.jobs.records import Job
from teesched.jobs.scope import Gap, Scope, has_login, moment
from teesched.slurm import sacctmgr, scontrol
from teesched.slurm.scontrol import Fields

# The earliest Unix time that sacct takes. Without one it starts at midnight.
_EARLIEST = 1_000_000
# So many names fit on any command line. The caller filters too.
_MAX_ACCOUNTS = 1000
# Before it takes more slices than this, the period is cut to the cluster's life.
_MANY_SLICES = 500
# A dry run uses up an id, so a few of the first may have no record.
_FIRST_IDS = 100
_SAMPLED_IDS = 400
# The controller tries a lost connection again after ten seconds.
_BACKLOG_PATIENCE_S = 15
# Before this release a job is purged by its submission, not its end.
_PURGED_BY_END = (23, 2)
# In 26.05 sacctmgr shows slurm.conf's PrivateData as slurmdbd's. 24.11 is the last known not to.
_PRIVACY_IS_NOT_SHOWN = (25, 5)


class Database:
    """Any method, and making one, raises TeeschedError if slurmdbd does not answer."""

    def __init__(self, controller: Fields) -> None:
        self.controller = controller
        self.config = sacctmgr.config()
        self.cluster = controller["ClusterName"]
        self.viewer = access.viewer(self.cluster)
        if slurm.release() >= _PRIVACY_IS_NOT_SHOWN and not self.viewer.is_privileged(self.config):
            self.config["PrivateData"] = ",".join(self._may_be_private())

    def _may_be_private(self) -> Iterator[str]:
        """Yield each kind of record, unless the caller is shown one that PrivateData would hide."""
        if not sacctmgr.rows("users", "User", "root"):
            yield "users"
        led = set(sacctmgr.with_descendants(self.viewer.coordinates, self.parents))
        if all(job.uid == str(os.geteuid()) or job.account in led for job in self._sample):
            yield "jobs"

    @cached_property
    def parents(self) -> dict[str, str]:
        """Each account's parent. A deleted account's jobs still belong to the study."""
        columns, own = "User,Account,ParentName", f"cluster={self.cluster}"
        return sacctmgr.parents(sacctmgr.rows("associations", columns, own, "withdeleted"))

    def with_sub_accounts(self, named: Scope) -> tuple[Scope, list[Gap]]:
        """Return the scope with its accounts' descendants, and a gap if some may be hidden."""
        if not named.accounts:
            return named, []
        scope = named._replace(accounts=sacctmgr.with_descendants(named.accounts, self.parents))
        if self.viewer.is_kept_from("users", self.config) and not self.viewer.leads(named):
            text = "accounting hides sub-accounts from you (PrivateData=users in slurmdbd.conf)"
            return scope, [Gap("hidden", f"{text}; {access.REMEDY}")]
        return scope, []

    def jobs(self, scope: Scope, now: int) -> tuple[list[Job], list[Gap]]:
        """Return the period's runs, and what could not be asked. A long run may come twice."""
        questions, gaps = self.questions(scope, now)
        return [job for options in questions for job in records.from_accounting(*options)], gaps

    def questions(
        self, scope: Scope, now: int, slice_s: int | None = None
    ) -> tuple[list[list[str]], list[Gap]]:
        """Return sacct's options for each slice of the period, and what cannot be asked."""
        # sacct refuses the uid of a user who has left.
        by_user = scope.users and all(map(has_login, scope.users))
        filters = [f"--user={','.join(scope.users)}" if by_user else "--allusers"]
        if 0 < len(scope.accounts) <= _MAX_ACCOUNTS:
            filters.append(f"--account={','.join(scope.accounts)}")
        # sacct leaves the end out, and takes a start in the future for an error.
        end = max(now if scope.until is None else min(scope.until, now), _EARLIEST) + 1
        start = min(max(scope.since or 0, _EARLIEST), now - 60)
        limit_s = scontrol.seconds(self.config["MaxQueryTimeRange"])
        is_limited = limit_s is not None and not self.viewer.is_privileged(self.config)
        # sacct adds a second to a slice that ends now.
        width = max((limit_s or 0) - 1 if is_limited else end - start, 1)
        if slice_s:
            width = min(width, max(slice_s, (end - start) // (_MANY_SLICES - 1)))
        gaps = []
        if end - start > _MANY_SLICES * width:
            if self._beginning is None:
                start = end - _MANY_SLICES * width
                text = "slurmdbd answers for little at a time (MaxQueryTimeRange), so jobs before"
                remedy = "give a shorter period, or ask root to run this"
                gaps.append(Gap("period", f"{text} {moment(start)} were not asked for; {remedy}"))
            else:
                start = max(start, self._beginning)
        return [
            [f"--starttime=uts{at}", f"--endtime=uts{min(at + width, end)}", *filters]
            for at in range(start, end, width)
        ], gaps

    def gaps(self, scope: Scope, now: int) -> Iterator[Gap]:
        """Yield the reasons why accounting may not show the period's jobs that have ended."""
        if "nojobs" in self.controller["AccountingStorageEnforce"]:
            yield Gap(
                "unrecorded",
                "accounting records no jobs (AccountingStorageEnforce=nojobs), and the controller "
                "forgets them (MinJobAge); ask your administrator to record them",
            )
        elif waiting := _backlog():
            yield Gap(
                "unrecorded",
                f"the controller has {waiting:,} records that slurmdbd has not yet stored; "
                "try again later",
            )
        sees_all = self.viewer.sees_history(Scope(), self.controller, self.config)
        if not self.viewer.sees_history(scope, self.controller, self.config):
            yield Gap(
                "hidden",
                "accounting may hide jobs from you (PrivateData=jobs in slurmdbd.conf), even your "
                f"own if they ran without an association; {access.REMEDY}",
            )
        if (kept_from := self._kept_from(now)) and (scope.since or 0) < kept_from:
            yield Gap(
                "purged",
                f"jobs from before {moment(kept_from)} may have been purged or archived "
                f"(PurgeJobAfter={self.config['PurgeJobAfter'].rstrip('*')}); give a later --since",
            )
        elif sees_all and not kept_from and (scope.since or 0) < (oldest := self._late_start(now)):
            yield Gap(
                "purged",
                "accounting has no record of the cluster's first jobs, which were purged or ran "
                f"before it was set up; give --since {moment(oldest)} or later",
            )

    def _kept_from(self, now: int) -> int:
        """Return the time from which no job is purged yet, in whichever zone slurmdbd is."""
        if not (after := re.match(r"(\d+) (hour|day|month)", self.config["PurgeJobAfter"])):
            return 0
        if after[2] == "month":
            today = datetime.fromtimestamp(now) + timedelta(days=1)
            year, month = divmod(today.year * 12 + today.month - 1 - int(after[1]), 12)
            cut = int(datetime(max(year, 1971), month + 1, 2).timestamp())
        else:
            cut = now - int(after[1]) * (3600 if after[2] == "hour" else 86400)
        if slurm.release() >= _PURGED_BY_END:
            return cut
        limits = (scontrol.seconds(own["MaxTime"]) for own in scontrol.show("partition").values())
        return min(cut + max(filter(None, limits), default=0), now)

    @cached_property
    def _sample(self) -> list[Job]:
        """The cluster's first and last jobs, and some between. No limit binds a question by id."""
        first, following = int(self.controller["FirstJobId"]), int(self.controller["NEXT_JOB_ID"])
        spread = range(first, following, max((following - first) // _SAMPLED_IDS, 1))
        newest = range(max(following - _FIRST_IDS, first), following)
        ids = ",".join(map(str, sorted({*range(first, first + _FIRST_IDS), *spread, *newest})))
        return records.from_accounting("--allusers", f"--jobs={ids}")

    def _late_start(self, now: int) -> int:
        """Return a time from which there are records, if the first jobs have none; else 0."""
        beyond = int(self.controller["FirstJobId"]) + _FIRST_IDS
        if int(self.controller["NEXT_JOB_ID"]) <= beyond:
            return 0
        if any(int(job.raw_id) < beyond for job in self._sample):
            return 0
        return min((job.submitted for job in self._sample), default=now)

    @cached_property
    def _beginning(self) -> int | None:
        """A time before which accounting has no job of this cluster, if that can be told."""
        added = sacctmgr.rows("transactions", "Time,Where", "action=Add Clusters")
        times = [int(row["Time"]) for row in added if row["Where"] == self.cluster]
        beyond = int(self.controller["FirstJobId"]) + _FIRST_IDS
        if not times and not any(int(job.raw_id) < beyond for job in self._sample):
            return self._kept_from(int(time.time())) or None
        return min(times + [job.submitted for job in self._sample])


def _backlog() -> int:
    """Wait until the controller has sent slurmdbd all that it had. Return what is still waiting."""
    give_up = time.monotonic() + _BACKLOG_PATIENCE_S
    while True:
        waiting = int(re.findall(r"DBD Agent queue size: *(\d+)", slurm.ask("sdiag"))[0])
        if not waiting or time.monotonic() > give_up:
            return waiting
        time.sleep(0.2)
