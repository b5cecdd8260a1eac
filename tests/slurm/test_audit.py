"""`teesched audit` on a cluster without accounting, and on one with it."""

import os
import resource
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from auditing import ON_HARDWARE, SITE, Audit, Page, configured, manage
from cluster import USER, assert_refused, edited, started, wait_for
from teesched import slurm

NAMES = ("<script>alert(1)</script>", "=cmd|'/c calc'!A1", "a|b\n7|7|teesched:1 \x1b[2J")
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
    audit = Audit(cluster, *options)
    assert audit.json["source"] == cluster.source
    return audit.code, audit.jobs


def moment(time):
    return datetime.fromtimestamp(time).isoformat()


def test_no_job_is_no_proof(site):
    assert Audit(site).verdict == (1, ["empty"])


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
    assert audited(site, "--since=2099-01-01") == audited(site, "--until=2020-01-01") == (1, {})
    assert Audit(site, "--since=2021-01-01", "--until=2020-01-01").verdict == (1, ["period"])
    for option, says in (("--user=nosuchuser", "no user"), ("--since=1/2/26", "not a date")):
        assert says in site.teesched("audit", option, check=False).stderr


def test_a_mistyped_account_is_named_in_every_form_of_the_report(site, tmp_path):
    site.batch(*ON_HARDWARE, "--account=good", "--wrap=true")
    assert Audit(site, "--account=GOOD").verdict == (0, [])
    options = ("--account=good,<b>", "--until=9999-12-31", "--html", tmp_path / "page.html")
    audit = Audit(site, *options)
    assert audit.verdict == (1, ["account"])
    gap = "Slurm shows no account '<b>'"
    assert gap in audit.json["gaps"][0]["text"]
    assert f"incomplete: {gap}" in site.teesched("audit", *options, check=False).stdout
    page = "".join(Page(tmp_path / "page.html").texts)
    assert gap in page
    assert "Incomplete" in page
    assert "Every job" not in page


def test_the_caller_s_settings_for_slurm_change_nothing(site):
    env = {"SLURM_CLUSTERS": "other", "SLURM_TIME_FORMAT": "relative", "SLURM_BITSTR_LEN": "2"}
    env |= {"SQUEUE_USERS": "daemon", "SQUEUE_PARTITION": "snp", "SACCT_FORMAT": "JobID"}
    audit = Audit(site, "--account=good", env=env)
    assert (audit.code, audit.json) == (0, Audit(site, "--account=good").json)
    assert "routed to sev" in site.teesched("explain", *audit.jobs, env=env).stdout
    site.teesched("load", "--json", env=env)


def test_a_refused_job_is_no_breach_but_exit_code_78_is_no_refusal(site):
    array = site.submit("--hold", "--account=clinic", "--array=1,2", "--wrap=true")
    site.run("scontrol", "update", f"JobId={array}", "Partition=snp")
    site.release(array)
    argv = site.command("srun", "--hold", "--account=clinic", "--job-name=held", "true")
    with subprocess.Popen(argv, cwd=site.work, env=site.environment()) as srun:
        step = wait_for(lambda: site.run("squeue", "-h", "-o%i", "--name=held").stdout.strip())
        site.run("scontrol", "update", f"JobId={step}", "Partition=snp")
        site.release(step)
    assert srun.returncode == 78
    audit = Audit(site, "--account=clinic", "--strict")
    tasks, said = [(f"{array}_{n}", "refused") for n in (1, 2)], site.teesched("explain", step)
    if site.source == "controller" and slurm.release() >= (23, 2):
        # That controller shows salloc as it does srun, and a refused salloc's command still runs.
        assert (audit.code, audit.runs) == (1, [(step, "unprotected"), *tasks])
        assert "is not tagged" in said.stdout
    else:
        assert (audit.code, audit.runs) == (0, [*tasks, (step, "refused")])
        assert "refused by its node" in said.stdout
    pretender = site.batch("--account=pretend", "--wrap=exit 78").id
    assert Audit(site, "--account=pretend").runs == [(pretender, "unprotected")]


def test_a_refusal_does_not_cover_a_later_run(site):
    job = site.submit("--hold", "--account=moved", "--wrap=echo ran; exit 78")
    site.run("scontrol", "update", f"JobId={job}", "Partition=snp")
    assert_refused(site.release(job), "requires level")
    site.settle()
    site.run("scontrol", "requeue", job)
    site.run("scontrol", "update", f"JobId={job}", "Partition=normal")
    site.hurry(job)
    assert "ran" in site.wait(job).output
    first = [(job, "refused")] if site.source == "accounting" else []
    assert Audit(site, "--account=moved").runs == [(job, "unprotected"), *first]


def test_salloc_s_own_command_is_not_protected(site):
    commands = (
        ("salloc", *ON_HARDWARE, "--account=shell"),
        ("salloc", *ON_HARDWARE, "--account=steps", "--no-shell"),
        ("srun", *ON_HARDWARE, "--account=steps", "true"),
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda argv: site.run(*argv, check=False), commands))
    audit = Audit(site, "--account=shell")
    assert (audit.code, [standing for _, standing in audit.runs]) == (1, ["partial"])
    assert "salloc's own command" in site.teesched("explain", *audit.jobs).stdout
    audit = Audit(site, "--account=steps")
    assert (audit.code, len(audit.runs)) == (0, 2)
    site.run("scancel", "--account=steps")


def test_each_run_of_a_requeued_job_counts_in_its_own_period(site):
    job = site.submit("--account=again", "--wrap=touch began; sleep 600")
    wait_for((site.work / "began").exists)
    during = int(time.time())
    wait_for(lambda: time.time() > during + 1)
    site.run("scontrol", "requeuehold", job)
    wait_for(lambda: site.show(job)["JobState"] == "PENDING")
    options = ("--account=again", f"--until={moment(during)}")
    if site.source == "controller":
        assert f"requeued job such as {job}" in Audit(site, *options).said
    else:
        audit = Audit(site, *options)
        assert (audit.verdict, audit.runs) == ((1, []), [(job, "unprotected")])
        states = [run["state"] for run in Audit(site, "--account=again").json["jobs"]]
        assert states == ["REQUEUED", "PENDING"]
    site.run("scancel", job)


def test_only_accounting_knows_what_the_controller_has_forgotten(site):
    _, before = audited(site)
    job = site.batch(*ON_HARDWARE, "--wrap=true").id
    with edited(site.layout.slurm_conf, lambda text: f"MinJobAge=2\n{text}"):
        site.restart_controller()
        wait_for(lambda: not site.run("squeue", "-h", "--states=all").stdout)
    _, after = audited(site)
    if site.source == "controller":
        assert after == {}
        since = f"--since={moment(int(time.time()))}"
        site.submit(*ON_HARDWARE, "--hold", "--wrap=true")
        assert Audit(site).verdict == (1, ["forgotten"])
        site.run("scontrol", "reconfigure", admin=True)
        assert Audit(site, since).verdict == (0, [])
    else:
        assert after[job]["level"] == "confidential"
        ran = {name for name, own in before.items() if own["state"] in ("COMPLETED", "FAILED")}
        assert ran <= set(after)
        assert all(after[name]["standing"] == before[name]["standing"] for name in ran)
        assert Audit(site, "--account=good").verdict == (0, [])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_only_accounting_hides_the_callers_own_jobs_from_before_their_association(site):
    site.batch("--wrap=true")
    has_accounting = site.source == "accounting"
    if has_accounting:
        manage(site, "add account late")
        manage(site, f"add user {USER.pw_name} account=late")
    with configured(site, **{"database" if has_accounting else "controller": "PrivateData=jobs"}):
        audit = Audit(site, f"--user={USER.pw_name}", as_user=True)
    assert ("hidden" in audit.gaps) == has_accounting
