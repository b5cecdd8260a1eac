"""No tagged script or task starts outside the launcher."""

import grp
import json
import os
import subprocess
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from cluster import USER, Cluster, assert_refused, edited, wait_for
from teesched import slurm

SITE = """
# It has no GRES that would hold a job on its node, and shares its partition.
[platform.loose]
tee = "sev"
launcher = "command"
command = ["env"]
emulated = true
partition = "snp"
constraint = "loose"
allow_accounts = ["lab"]
"""
SHOW = 'echo "ran ${TEESCHED_PLATFORM-bare}"'
TASK = ("/bin/sh", "-c", SHOW)
TAG = "--tee=restricted"


@contextmanager
def allocation(cluster, *options):
    job_id = cluster.submit(*options, "--wrap", "touch up; exec sleep 300")
    wait_for((cluster.work / "up").exists)
    try:
        yield job_id
    finally:
        cluster.run("scancel", job_id)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (["Features=plain", "Partition=normal"], "was moved to normal"),
        (["Features=snp"], "no longer has its constraint"),
        (["Prefer=snp"], "no longer has its constraint"),
        (["Features=", "NumNodes=2-2", "NumTasks=2", "NumCPUs=2"], "now has 2 nodes"),
    ],
)
def test_a_moved_job_fails(cluster, update, reason):
    loose = ("--tee=confidential", "--tee-platform=loose", "--account=lab")
    job_id = cluster.submit("--hold", *loose, "--wrap", SHOW)
    cluster.run("scontrol", "update", f"JobId={job_id}", *update)
    assert_refused(cluster.release(job_id), reason)


def test_minimums_by_group_and_partition(cluster):
    def rule(matching):
        return lambda text: f'{text}\n[[minimum]]\nlevel = "restricted"\n{matching}\n'

    group = f'groups = ["{grp.getgrgid(USER.pw_gid).gr_name}"]'
    with edited(cluster.layout.site_file, rule(group)):
        assert cluster.batch("--wrap", SHOW).output == "ran snp\n"
    with edited(cluster.layout.site_file, rule(f'{group}\nexcept_users = ["{USER.pw_name}"]')):
        assert cluster.batch("--wrap", SHOW).output == "ran bare\n"
    with edited(cluster.layout.site_file, rule('partitions = ["snp", "normal"]')):
        assert cluster.batch("-p", "snp", "--wrap", SHOW).output == "ran snp\n"
        assert_refused(cluster.batch("--wrap", SHOW), "requires level restricted")


# slurmd may skip the prolog of a job that it sees again at once, which leaves no new verdict.
@pytest.mark.parametrize("second_run", [nullcontext, Cluster.keeping_no_verdicts])
def test_a_requeued_job_is_protected_again(cluster, second_run):
    script = f'{SHOW} >> runs; [ -n "$SLURM_RESTART_COUNT" ] || exec sleep 300'
    job_id = cluster.submit(TAG, "--wrap", script)
    wait_for((cluster.work / "runs").exists)
    cluster.run("scontrol", "requeue", job_id)
    wait_for(lambda: cluster.show(job_id)["JobState"] == "PENDING")
    with second_run(cluster):
        cluster.hurry(job_id)
        assert cluster.wait(job_id).state == "COMPLETED"
    assert (cluster.work / "runs").read_text() == "ran snp\n" * 2


def test_every_step_of_a_tagged_job_is_protected(cluster):
    with allocation(cluster, TAG, "-n2") as job_id:
        step = ("srun", f"--jobid={job_id}", "--overlap", "-n1")
        for options in ([], ["--export=NONE"], ["--tee=none"], ["--tee=confidential"]):
            assert cluster.run(*step, *options, *TASK).stdout == "ran snp\n"
        for option in ("--tee=enclave", "--tee-platform=sev", "--tee-record=x"):
            result = cluster.run(*step, option, *TASK, check=False)
            assert (result.returncode, result.stdout) == (78, "")

        cluster.write("tasks.conf", "0 /usr/bin/printenv TEESCHED_PLATFORM\n")
        several = cluster.run(*step, "--multi-prog", "tasks.conf", check=False)
        if slurm.release() >= (23, 11):
            assert (several.returncode, several.stdout) == (0, "snp\n")
        else:
            assert (several.returncode, several.stdout) == (78, "")
            assert "would skip --task-prolog and --multi-prog" in several.stderr


def test_a_cleaned_environment_changes_nothing(cluster):
    inner = f"env -i SLURM_CONF=$SLURM_CONF srun --jobid=$SLURM_JOB_ID /bin/sh -c '{SHOW}'"
    cluster.write("variables", b"A=1\0")
    for option, script in (
        ("-n1", inner),
        ("--export-file=variables", SHOW),
        ("--export=NONE", SHOW),
    ):
        # Without HOME the test's user has nowhere to keep a receipt, and is warned of that.
        assert "ran snp" in cluster.batch(TAG, option, "--wrap", script).output.splitlines()


def test_a_tagged_step_in_an_untagged_allocation_fails(cluster):
    result = cluster.run("salloc", "srun", TAG, *TASK, check=False)
    assert (result.returncode, result.stdout) == (78, "")
    assert "allocation is not protected" in result.stderr


def decision_for(cluster, job_id):
    comment = cluster.show(job_id)["AdminComment"]
    return wait_for(lambda: [e for e in cluster.audit() if e["id"] in comment])[0]["decision"]


def signed(cluster, decision, **who):
    munge = ("munge", f"--socket={cluster.layout.munge_socket}")
    return cluster.run(*munge, stdin=json.dumps(decision), **who).stdout.strip()


def own_client(cluster, name, value):
    """The environment of a user whose own Slurm client sends what they like."""
    plugin, stack = cluster.work / "own_client.so", cluster.work / "plugstack.conf"
    source = Path(__file__).with_name("own_client.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", plugin, source], check=True)
    stack.write_text((cluster.root / stack.name).read_text() + f"required {plugin}\n")
    conf = cluster.layout.slurm_conf.read_text().replace(str(cluster.root / stack.name), str(stack))
    own = cluster.write("slurm.conf", conf)
    return {"SLURM_CONF": str(own), "SEND_NAME": name, "SEND_VALUE": value}


@pytest.mark.parametrize("name", ["TEESCHED_DECISION", "SPANK_TEESCHED_DECISION"])
def test_the_controller_discards_a_decision_that_the_client_sends(cluster, name):
    weaker = cluster.submit("--hold", "--tee=confidential", "--tee-platform=sev", "--wrap=true")
    copied = own_client(cluster, name, signed(cluster, decision_for(cluster, weaker), admin=True))
    assert cluster.run("srun", TAG, *TASK, env=copied).stdout == "ran snp\n"
    assert cluster.run("srun", "-p", "sev", *TASK, env=copied).stdout == "ran bare\n"


def test_the_node_believes_only_the_controller(cluster):
    decision = decision_for(cluster, cluster.submit("--hold", TAG, "--wrap=true"))
    cases = {
        "carries no decision": None,
        "munge cannot verify": "MUNGE:AAAA:",
        "another user": signed(cluster, decision | {"uid": USER.pw_uid + 1}, admin=True),
    }
    if os.geteuid() == 0:
        cases["not by the controller"] = signed(cluster, decision)
    without = edited(cluster.layout.slurm_conf, lambda c: c.replace("JobSubmitPlugins=tee", ""))
    with without:
        cluster.restart_controller()
        results = {
            reason: cluster.run(
                *("srun", TAG, "-p", "snp", "-C", "snp", *TASK),
                env=own_client(cluster, "TEESCHED_DECISION", credential) if credential else {},
                check=False,
            )
            for reason, credential in cases.items()
        }
    cluster.restart_controller()
    for reason, result in results.items():
        assert (result.returncode, result.stdout) == (78, "")
        assert reason in result.stderr


def test_a_node_without_the_plugin_fails_a_batch_job(cluster):
    job_id = cluster.submit("--hold", TAG, "--wrap", SHOW)
    with edited(cluster.root / "plugstack.conf", lambda _: ""):
        assert_refused(cluster.release(job_id), "has not loaded spank_tee.so")


def test_with_munged_down_tagged_jobs_fail_and_others_run(cluster):
    # Slurm itself stops without munged, so only teesched is pointed at one that is down.
    job_id = cluster.submit("--hold", TAG, "--wrap", SHOW)
    with edited(cluster.layout.site_file, lambda text: f'munge_socket = "/nonexistent"\n{text}'):
        assert "munge cannot sign" in cluster.refusal(TAG, "--wrap", SHOW)
        assert_refused(cluster.release(job_id), "munge cannot verify")
        assert cluster.batch("--wrap", SHOW).output == "ran bare\n"


def test_a_queued_job_survives_a_controller_restart(cluster):
    job_id = cluster.submit("--hold", TAG, "--wrap", SHOW)
    cluster.restart_controller()
    cluster.run("scontrol", "reconfigure", admin=True)
    assert cluster.release(job_id).output == "ran snp\n"


def test_a_decision_outlives_munges_time_limit(cluster):
    daemons, socket = cluster.sandbox.daemons, cluster.layout.munge_socket
    daemons.stop("munged")
    cluster.sandbox.start_munged("--max-ttl=3")
    try:
        job_id = cluster.submit("--hold", TAG, "--wrap", SHOW)
        younger = signed(cluster, {})
        unmunge = ("unmunge", f"--socket={socket}")
        wait_for(lambda: "Expired" in cluster.run(*unmunge, stdin=younger, check=False).stdout)
        assert cluster.release(job_id).output == "ran snp\n"
    finally:
        daemons.stop("munged")
        cluster.sandbox.start_munged()


def test_no_verdict_outlives_its_job(cluster):
    wait_for(lambda: not cluster.run("squeue", "-h", "--states=R,CG").stdout)
    verdicts = cluster.layout.run / "node" / "jobs"
    for tag in (TAG, "--tee=none"):
        with allocation(cluster, tag) as job_id:
            wait_for((verdicts / f"{job_id}.json").exists)
        cluster.wait(job_id)
        cluster.settle()
    assert list(verdicts.iterdir()) == []
