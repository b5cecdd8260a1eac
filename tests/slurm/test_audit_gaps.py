"""What accounting's settings keep from `teesched audit`, and what they do not."""

import os
import re
import shutil
import time
from datetime import date, timedelta
from pathlib import Path

import pytest

from auditing import AS_USER, ON_HARDWARE, SITE, Audit, configured, manage
from cluster import TEESCHED, USER, started, wait_for

pytestmark = pytest.mark.skipif(
    not shutil.which("slurmdbd", path="/usr/sbin"), reason="no slurmdbd"
)
two_users = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
ME = USER.pw_name
DAY_S = 86400


@pytest.fixture(scope="module")
def site():
    """`cohort` has a job of USER's, and its sub-account `imaging` one of the administrator's."""
    with started(SITE, accounting=True, conf="AccountingStorageEnforce=limits,nosteps") as cluster:
        manage(cluster, "add account cohort,other,idle")
        manage(cluster, "add account imaging parent=cohort")
        manage(cluster, f"add user {ME},root account=cohort,imaging,other")
        wait_for(lambda: "imaging" in cluster.run("scontrol", "show", "assoc_mgr").stdout)
        cluster.own, cluster.theirs = (
            cluster.batch(*ON_HARDWARE, f"--account={account}", "--wrap=true", admin=admin).id
            for account, admin in (("cohort", False), ("imaging", True))
        )
        yield cluster


def sql(cluster, statement):
    socket = f"--socket={cluster.layout.database}/socket"
    cluster.run("mariadb", "--no-defaults", socket, "slurm_acct_db", "-e", statement, admin=True)


def days_ago(days):
    return date.today() - timedelta(days)


@pytest.mark.slow
def test_an_account_includes_its_sub_accounts_even_deleted_ones(site):
    audit = Audit(site, "--account=Cohort,idle")
    assert (audit.verdict, list(audit.jobs)) == ((0, []), [site.own, site.theirs])
    assert audit.json["accounts"] == ["cohort", "idle", "imaging"]
    manage(site, "add account scans parent=other")
    manage(site, f"add user {ME} account=scans")
    wait_for(lambda: "scans" in site.run("scontrol", "show", "assoc_mgr").stdout)
    stray = site.batch("--account=scans", "--wrap=true").id
    wait_for(lambda: "COMPLETED" in site.run("sacct", "-j", stray).stdout)
    manage(site, "delete account scans")
    assert Audit(site, "--account=other").runs == [(stray, "unprotected")]


@two_users
def test_private_data_is_a_gap_unless_the_caller_sees_past_it(site):
    def verdict(*options):
        return Audit(site, "--account=cohort", *options, as_user=True).verdict

    assert verdict() == (0, [])
    with configured(site, database="PrivateData=jobs"):
        assert verdict() == (1, ["hidden"])
    with configured(site, "PrivateData=jobs", "PrivateData=jobs"):
        assert verdict() == (1, ["hidden", "hidden"])
        assert verdict(f"--user={ME}") == (0, [])
        assert Audit(site, "--account=cohort").verdict == (0, [])
        manage(site, f"modify user {ME} set adminlevel=operator")
        assert verdict() == (0, [])
        manage(site, f"modify user {ME} set adminlevel=none")
    with configured(site, "PrivateData=jobs", "PrivateData=jobs,users"):
        assert "hides sub-accounts" in Audit(site, "--account=cohort", as_user=True).said
        manage(site, f"add coordinator account=cohort names={ME}")
        audit = Audit(site, "--account=cohort", as_user=True)
        assert (audit.verdict, list(audit.jobs)) == ((0, []), [site.own, site.theirs])
        assert verdict("--account=other")[1] == ["hidden"] * 3
        manage(site, f"delete coordinator account=cohort names={ME}")


@two_users
def test_a_running_job_that_only_accounting_shows_is_unknown(site):
    job = site.submit(*ON_HARDWARE, "--account=imaging", "--wrap=sleep 600", admin=True)
    wait_for(lambda: "RUNNING" in site.run("sacct", "-j", job).stdout)
    with configured(site, "PrivateData=jobs"):
        audit = Audit(site, "--account=imaging", as_user=True)
        explained = site.run(*AS_USER, TEESCHED, "explain", job, admin=True, check=False)
    site.run("scancel", job, admin=True)
    assert audit.runs == [(job, "unknown"), (site.theirs, "unverified")]
    assert audit.verdict == (1, ["hidden", "unknown"])
    assert (explained.returncode, explained.stdout) == (1, "")


def test_a_period_that_may_have_been_purged_is_a_gap(site):
    with configured(site, database="PurgeJobAfter=30days"):
        assert Audit(site, "--account=cohort").verdict == (1, ["purged"])
        assert Audit(site, "--account=cohort", f"--since={days_ago(31)}").verdict == (1, ["purged"])
        assert Audit(site, "--account=cohort", f"--since={days_ago(29)}").verdict == (0, [])


@two_users
@pytest.mark.slow
def test_a_long_period_is_asked_for_in_slices(site):
    """An earlier job with the same id ran from 40 to 20 days ago."""
    began, ended = (int(time.time()) - days * DAY_S for days in (40, 20))
    sql(
        site,
        f"create temporary table t select * from sandbox_job_table where id_job = {site.own}; "
        f"update t set job_db_inx = 9999, time_submit = {began}, time_eligible = {began}, "
        f"time_start = {began}, time_end = {ended}; insert into sandbox_job_table select * from t",
    )
    whole = Audit(site, "--account=cohort")
    assert [job for job, _ in whole.runs].count(site.own) == 2
    with configured(site, database="MaxQueryTimeRange=7-0"):
        assert site.run("sacct", f"--starttime={days_ago(8)}", check=False).returncode
        sliced = Audit(site, "--account=cohort", as_user=True)
        old = Audit(site, f"--since={days_ago(35)}", f"--until={days_ago(25)}", as_user=True)
        assert Audit(site, "--user=4242,root", as_user=True).gaps == ["user"]
        stats = site.run(*AS_USER, TEESCHED, "stats", admin=True)
    assert (sliced.verdict, sliced.runs) == ((0, []), whole.runs)
    assert (old.verdict, list(old.jobs)) == ((0, []), [site.own])
    assert ("ended in the last 30 days" in stats.stdout, stats.stderr) == (True, "")


def test_records_that_begin_after_the_cluster_s_first_jobs_are_a_gap(site):
    """Few enough of them that an even sample of the ids finds none."""
    with configured(site, "FirstJobId=50007"):
        job = site.batch(*ON_HARDWARE, "--account=cohort", "--wrap=true").id
        # A reconfigure takes the next id from the saved state, which can be seconds behind.
        saved = Path(re.search(r"StateSaveLocation=(.*)", site.layout.slurm_conf.read_text())[1])
        wait_for(lambda: int(job).to_bytes(4) in (saved / "job_state").read_bytes())
    wait_for(lambda: "COMPLETED" in site.run("sacct", "-j", job).stdout)
    with configured(site, "FirstJobId=200"):
        audit = Audit(site, "--account=cohort")
        assert audit.verdict == (1, ["purged"])
        since = re.search(r"--since (\S+)", audit.said)[1]
        assert Audit(site, "--account=cohort", "--since", since).verdict == (0, [])


# These two come last: the controller keeps `nojobs` until it restarts.
def test_jobs_that_are_not_recorded_are_a_gap(site):
    with configured(site, "AccountingStorageEnforce=limits,nojobs"):
        assert Audit(site, "--account=cohort").verdict == (1, ["unrecorded"])


def test_without_slurmdbd_the_controller_s_jobs_are_not_passed_off_as_all(site):
    site.sandbox.daemons.stop("slurmdbd")
    audit = Audit(site, "--account=cohort")
    assert (audit.verdict, audit.json["source"]) == ((1, ["unrecorded"]), "controller")
    assert site.own in audit.jobs
