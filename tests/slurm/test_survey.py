"""`teesched survey` on a cluster's own accounting, and on what its sacct prints."""

import json
import os
import re
import shutil
from datetime import date, timedelta
from typing import Any

import pytest

from auditing import AS_USER, ON_HARDWARE, configured, manage
from auditing import SITE as SITE
from cluster import TEESCHED, Cluster, wait_for

pytestmark = pytest.mark.skipif(
    not shutil.which("slurmdbd", path="/usr/sbin"), reason="no slurmdbd"
)
ACCOUNTING = True
CONF = "JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=1"
RECENT = f"--since={date.today() - timedelta(1)}"
NAME = "a|b,c;\nd"


@pytest.fixture(scope="module")
def site(module_cluster: Cluster) -> Cluster:
    """Four native jobs, one that ran in a TEE and one that never started."""
    cluster = module_cluster
    manage(cluster, "add account cohort")
    manage(cluster, "add account imaging parent=cohort")
    work = "--wrap=srun timeout 3 sha256sum /dev/zero; true"
    jobs = [
        cluster.submit("--mem=200", f"--job-name={NAME}", "--account=imaging", work),
        cluster.submit("--mem=100", "--array=1-2", "--wrap=true"),
        cluster.submit("--mem=100", "--wrap=true", admin=True),
        cluster.submit("--mem=100", *ON_HARDWARE, "--wrap=true"),
    ]
    cluster.run("scancel", cluster.submit("--nodes=1", "--mem=100", "--begin=now+999", "--wrap=:"))
    for job in jobs:
        cluster.wait(job)
    wait_for(lambda: cluster.run("sacct", "-aX", admin=True).stdout.count("COMPLETED") == 5)
    return cluster


def survey(cluster: Cluster, *options: str, as_user: bool = False) -> tuple[int, Any]:
    argv = (*AS_USER * as_user, TEESCHED, "survey", "--json", *options)
    done = cluster.run(*argv, admin=True, check=False)
    return done.returncode, json.loads(done.stdout or "null")


@pytest.fixture(scope="module")
def live(site: Cluster) -> Any:
    code, found = survey(site)
    assert code == 0
    return found


def test_accounting_gives_the_native_jobs_to_root_and_to_a_user(site: Cluster, live: Any) -> None:
    assert (live["jobs"], live["left_out"]["in_tee"]) == (4, 1)
    assert live["programs"][0]["name"] == NAME
    assert live["missing"].get("memory_use", 0) < 4 and "gpus" not in live["missing"]
    own = {total["name"]: total for total in live["platforms"]}
    assert own["snp"]["jobs"] == 4 and own["snp"]["extra_cpu_hours"] > 0
    assert survey(site, as_user=True) == (0, live)
    assert survey(site, "--account=cohort", RECENT)[1]["jobs"] == 1
    assert (
        survey(site, "--account=cohrot", RECENT) == survey(site, "--since=2999-01-01") == (1, None)
    )


@pytest.mark.parametrize("options", ["", "-p", "--delimiter=,", "--noconvert", "--format=ALL"])
def test_the_command_that_an_error_names_saves_the_same_jobs(
    site: Cluster, live: Any, options: str
) -> None:
    said = site.teesched("survey", "/dev/null", check=False).stderr
    command = re.findall("`(.*) > jobs.txt`", said)[0]
    if "--format" in options:
        command = command.partition("--format")[0]
    site.run("sh", "-c", f"{command} {options} > jobs.txt", admin=True)
    saved = survey(site, "jobs.txt")[1]
    for key in ("jobs", "cpu_hours", "programs", "left_out"):
        assert saved[key] == live[key]
    extras = ([total["extra_cpu_hours"] for total in f["platforms"]] for f in (saved, live))
    assert next(extras) == pytest.approx(next(extras), rel=0.01)


@pytest.mark.parametrize("options", ["", "-X", "--units=G"])
def test_fixed_columns_give_the_same_jobs(site: Cluster, live: Any, options: str) -> None:
    columns = "JobID,State,Elapsed,NCPUS,NNodes,ReqMem,AllocTRES,MaxRSS,AdminComment"
    site.run("sh", "-c", f"sacct -a -S now-1hour -o {columns} {options} > jobs.txt", admin=True)
    saved = survey(site, "jobs.txt")[1]
    assert (saved["jobs"], saved["cpu_hours"]) == (4, live["cpu_hours"])
    assert saved["missing"]["gpus"] == 4


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_a_survey_that_could_not_see_every_job_fails(site: Cluster) -> None:
    with configured(site, database="PrivateData=jobs"):
        hidden = site.run(*AS_USER, TEESCHED, "survey", RECENT, admin=True, check=False)
        assert hidden.returncode == 1 and "PrivateData=jobs" in hidden.stderr
        assert survey(site, RECENT)[0] == 0
