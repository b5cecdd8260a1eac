"""`teesched audit` on a cluster without accounting, and on one with it."""

import json
import os
import resource
import shutil
from html.parser import HTMLParser

import pytest

from cluster import USER, edited, started, wait_for

# A platform that claims to be real. Its jobs leave no hardware report.
SITE = """
[platform.sev]
emulated = false
launcher = "command"
command = ["env"]
"""
NAMES = ("<script>alert(1)</script>", "=cmd|'/c calc'!A1", "a|b\n7|7|teesched:1 \x1b[2J")
ON_HARDWARE = ("--tee=confidential", "--tee-platform=sev")
TASKS = 10_000


@pytest.fixture(scope="module", params=["controller", "accounting"])
def site(request):
    if request.param == "accounting" and not shutil.which("slurmdbd", path="/usr/sbin"):
        pytest.skip("slurmdbd is not installed")
    conf = f"MaxArraySize={TASKS + 1} MaxJobCount={2 * TASKS}"
    with started(SITE, accounting=request.param == "accounting", conf=conf) as cluster:
        cluster.source = request.param
        yield cluster


def audited(cluster, *options):
    result = cluster.teesched("audit", "--json", *options, check=False)
    found = json.loads(result.stdout)
    assert found["source"] == cluster.source
    return result.returncode, {job["job_id"]: job for job in found["jobs"]}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_no_job_is_no_proof(site):
    assert audited(site) == (0, {})
    assert audited(site, "--strict")[0] == 1


def test_jobs_on_hardware_pass_and_their_receipts_are_checked(site):
    array = site.submit(*ON_HARDWARE, "--array=1,2", "--wrap=exit $((SLURM_ARRAY_TASK_ID - 1))")
    site.wait(array)
    running = site.submit(*ON_HARDWARE, "--wrap=sleep 600")
    wait_for(lambda: site.show(running)["JobState"] == "RUNNING")
    code, jobs = audited(site, "--user", USER.pw_name)
    assert code == 0
    assert {name: (job["level"], job["platform"], job["state"]) for name, job in jobs.items()} == {
        f"{array}_1": ("confidential", "sev", "COMPLETED"),
        f"{array}_2": ("confidential", "sev", "FAILED"),
        running: ("confidential", "sev", "RUNNING"),
    }
    assert not any(job["verified"] or job["emulated"] for job in jobs.values())
    assert audited(site, "--strict")[0] == 1
    site.run("scontrol", "requeuehold", running)
    wait_for(lambda: site.show(running)["JobState"] == "PENDING")
    assert audited(site)[0] == 0
    site.run("scancel", running)


def test_a_receipt_counts_only_for_its_own_job(site):
    first, second = (site.submit(*ON_HARDWARE, "--wrap=true", admin=True) for _ in range(2))
    site.wait(first), site.wait(second)
    (own,), (other,) = (site.home.rglob(f"*-{job}.json") for job in (first, second))
    shutil.copy(own, other)
    _, jobs = audited(site, "--user", str(os.getuid()))
    assert jobs[first]["receipt"].startswith("does not verify: a sev platform gives no hardware")
    assert jobs[second]["receipt"] == "not found"


def test_the_one_untagged_job_of_a_large_study_is_named(site):
    array = site.submit(*ON_HARDWARE, "--hold", f"--array=1-{TASKS}", "--wrap=true")
    site.run("scancel", f"{array}_[2-4,5001]")
    stray = site.batch("--wrap=true").id
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    code, jobs = audited(site)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU time: {after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.1f} s")
    assert (code, next(iter(jobs))) == (1, stray)
    assert [name for name, job in jobs.items() if job["level"] is None] == [stray]
    # Slurm keeps no record of the tasks that were cancelled before they had one.
    assert sum(name.startswith(f"{array}_") for name in jobs) == TASKS - 4
    assert f"1 job unprotected: {stray}\n" in site.teesched("audit", check=False).stdout
    site.run("scancel", array)


def test_emulated_jobs_fail_and_names_stay_text(site, tmp_path):
    ids = [site.submit("--tee=restricted", "--hold", "-J", name, "--wrap=true") for name in NAMES]
    code, jobs = audited(site, "--html", tmp_path / "page.html")
    assert code == 1
    assert [(jobs[job]["name"], jobs[job]["emulated"]) for job in ids] == [(n, True) for n in NAMES]
    assert list(jobs)[1:4] == ids
    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags
    assert {f"“{name}”" for name in NAMES[:2]} <= set(page.texts)
    assert not any(text.startswith("=") for text in page.texts)
    assert "\x1b" not in site.teesched("audit", check=False).stdout
    site.run("scancel", *ids)


def test_a_period_or_an_account_selects_jobs(site):
    job = site.batch("--account=study", "--wrap=true").id
    assert list(audited(site, "--account=Study")[1]) == [job]
    assert job in audited(site, "--since=2020-01-01")[1]
    assert audited(site, "--since=2099-01-01") == audited(site, "--until=2020-01-01") == (0, {})
    for option, says in (("--user=nosuchuser", "no user"), ("--since=1/2/26", "not a date")):
        assert says in site.teesched("audit", option, check=False).stderr


def test_only_accounting_knows_what_the_controller_has_forgotten(site):
    _, before = audited(site)
    job = site.batch(*ON_HARDWARE, "--wrap=true").id
    with edited(site.layout.slurm_conf, lambda text: f"MinJobAge=2\n{text}"):
        site.restart_controller()
        wait_for(lambda: not site.run("squeue", "-h", "--states=all").stdout)
    _, after = audited(site)
    if site.source == "controller":
        assert after == {}
        assert "leaves out jobs that ended earlier" in site.teesched("audit").stdout
    else:
        assert after[job]["level"] == "confidential"
        ran = {name for name, own in before.items() if own["state"] in ("COMPLETED", "FAILED")}
        assert ran <= set(after)
        assert all(
            after[name]["level"] == own["level"] for name, own in before.items() if name in after
        )
