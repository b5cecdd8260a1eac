"""Routing by the snapshot of the queue."""

import json
import os
import re
import time
from collections import Counter

import pytest

from cluster import ROOT, USER, wait_for

TAG = "--tee=confidential"
SMALL = (TAG, "-t60", "--mem=100")
HOLD = ("-o/dev/null", "--wrap=sleep 600")

pytestmark = pytest.mark.usefixtures("snapshot")


@pytest.fixture
def first(cluster):
    """The VM platform that an idle cluster favours."""
    return cluster.route(*SMALL)


@pytest.fixture
def second(first):
    return "snp" if first == "sev" else "sev"


def fill(cluster, partition, minutes=600, count=3):
    jobs = [cluster.submit("-p", partition, "-c8", f"-t{minutes}", *HOLD) for _ in range(count)]
    wait_for(lambda: cluster.show(jobs[0])["JobState"] == "RUNNING")


def waits(cluster):
    forecast = json.loads(cluster.teesched("predict", "--json", "-t60", "--mem=100").stdout)
    return {platform["name"]: platform["wait_s"] for platform in forecast["platforms"]}


def test_a_job_goes_where_it_finishes_first_and_every_record_has_the_wait(cluster, first, second):
    fill(cluster, first)
    assert cluster.route(*SMALL) == first
    assert set(waits(cluster).values()) == {None}
    cluster.load()
    assert waits(cluster)[first] == pytest.approx(30 * 3600, rel=0.01)
    assert waits(cluster)[second] == 0
    assert "30 h" in cluster.teesched("predict", "-t60").stdout
    assert cluster.route(*SMALL) == second
    said = cluster.run("sbatch", "--parsable", *SMALL, f"--tee-platform={first}", *HOLD)
    assert "expected wait about 30 h" in said.stderr
    job = said.stdout.strip()
    assert cluster.audited(job)["decision"]["wait_s"] == pytest.approx(30 * 3600, rel=0.01)
    assert re.search(r"wait +10\d{4} s", cluster.teesched("explain", job).stdout)


def test_the_wait_changes_neither_the_level_nor_the_preference_for_a_vm(cluster):
    fill(cluster, "snp")
    cluster.load()
    assert cluster.route("--tee=restricted") == "snp"


def test_held_jobs_are_in_nobodys_way(cluster, first):
    cluster.submit("--hold", "--array=1-50", "-p", first, "-c8", "-t600", *HOLD)
    cluster.load()
    for _ in range(4):
        cluster.submit("--hold", *SMALL, *HOLD)
    assert cluster.route(*SMALL) == first


def test_a_burst_is_spread_but_dry_runs_do_not_count(cluster, first):
    cluster.load()
    assert {cluster.route(*SMALL) for _ in range(5)} == {first}
    jobs = [cluster.submit(*SMALL, *HOLD) for _ in range(12)]
    spread = Counter(cluster.show(job)["Partition"] for job in jobs)
    assert spread.keys() == {"sev", "snp"}
    assert min(spread.values()) >= 5


def test_all_of_an_arrays_work_counts(cluster, first, second):
    cluster.load()
    said = cluster.run("sbatch", *SMALL, "--array=1-100", *HOLD).stderr
    assert f"goes to {first}" in said
    assert "expected wait about 2 days" in said
    assert {cluster.show(cluster.submit(*SMALL, *HOLD))["Partition"] for _ in range(8)} == {second}


def test_an_array_that_slurm_rejects_does_not_count(cluster, first):
    cluster.load()
    assert "Invalid job array" in cluster.refusal(*SMALL, "--array=1-4000000", *HOLD)
    assert cluster.route(*SMALL) == first


def spoil_age(path):
    os.utime(path, (time.time() - 400,) * 2)


@pytest.mark.parametrize(
    "spoil",
    [
        spoil_age,
        lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"time": 1e9})),
        lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"nodes": []})),
        lambda path: path.write_text(path.read_text()[:200]),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
)
def test_a_snapshot_that_is_old_damaged_or_unsafe_is_not_used(cluster, snapshot, first, spoil):
    with cluster.changed(f"PartitionName={first}", "State=DOWN", "State=UP"):
        assert cluster.route(*SMALL) != first
    spoil(snapshot)
    assert cluster.route(*SMALL) == first


def test_the_first_format_is_read(cluster, snapshot):
    sample = json.loads((ROOT / "tests/slurm/data/load-1.json").read_text())
    snapshot.write_text(json.dumps(sample | {"time": time.time()}))
    assert waits(cluster)["sev"] > 0 == waits(cluster)["snp"]


@pytest.mark.parametrize(
    ("entity", "change", "back", "reason"),
    [
        ("PartitionName={}", "State=DOWN", "State=UP", "is DOWN"),
        ("PartitionName={}", "State=DRAIN", "State=UP", "is DRAIN"),
        ("PartitionName={}", "MaxTime=30", "MaxTime=INFINITE", "partition's limit of 00:30:00"),
        ("PartitionName={}", "ReqResv=YES", "ReqResv=NO", "only in a reservation"),
        ("PartitionName={}", "AllowGroups=daemon", "AllowGroups=ALL", "not open to this user"),
        ("PartitionName={}", "AllocNodes=login[1-2]", "AllocNodes=ALL", "not open to this host"),
        ("NodeName={}-node", "State=DRAIN Reason=test", "State=RESUME", "down or drained"),
    ],
)
def test_a_platform_that_slurm_would_not_use_is_passed_over(
    cluster, first, second, entity, change, back, reason
):
    if "Groups" in change and os.geteuid() != 0:
        pytest.skip("the sandbox's only user is its SlurmUser")
    with cluster.changed(entity.format(first), change, back):
        assert cluster.batch(*SMALL, "--wrap=printenv TEESCHED_PLATFORM").output == f"{second}\n"
        assert reason in cluster.refusal(*SMALL, f"--tee-platform={first}", *HOLD)


def test_a_group_that_is_gone_is_left_out_unless_all_are(cluster, snapshot, first):
    for named, kept in (("daemon,retired", "daemon"), ("retired", "retired")):
        with cluster.changed(f"PartitionName={first}", f"AllowGroups={named}", "AllowGroups=ALL"):
            assert json.loads(snapshot.read_text())["platforms"][first]["allow_groups"] == [kept]


def test_a_host_that_may_submit_is_let_in(cluster, first):
    with cluster.changed(f"PartitionName={first}", "AllocNodes=a,localhost", "AllocNodes=ALL"):
        assert cluster.batch(*SMALL, "--wrap=printenv TEESCHED_PLATFORM").output == f"{first}\n"


def test_named_nodes_choose_the_platform(cluster, first, second):
    assert "play no part" in cluster.refusal(*SMALL, f"--nodelist={second}-node", *HOLD)
    cluster.load()
    assert cluster.route(*SMALL, f"--nodelist={second}-node") == second
    assert cluster.route(*SMALL, f"--exclude=sgx1-node,{first}-node") == second
    assert "--nodelist and --exclude" in cluster.refusal(*SMALL, "--nodelist=plain", *HOLD)
    for whole in ((), ("--exclusive",)):
        assert "no node with room" in cluster.refusal(TAG, *whole, "--mem=300G", *HOLD)
    assert cluster.route(*SMALL, "--exclusive") == first


def test_names_and_values_with_spaces_are_read_whole(cluster, first, second):
    node, name = f"NodeName={second}-node", "course day A=1"
    reserve = (f"ReservationName={name}", "StartTime=now", "Duration=600", "Flags=IGNORE_JOBS")
    features = f"AvailableFeatures=big memory,{second}"
    comment = "Comment=was State=DOWN\nsee ticket=7"
    cluster.run("scontrol", "update", node, features, comment, admin=True)
    try:
        cluster.run(
            "scontrol",
            "create",
            "reservation",
            *reserve,
            f"Nodes={second}-node",
            f"Users={USER.pw_name}",
            admin=True,
        )
        cluster.load()
        assert cluster.route(*SMALL, f"--reservation={name}") == second
        nodes = json.loads(cluster.teesched("load", "--json").stdout)["nodes"]
        (changed,) = (each for each in nodes if each["name"] == f"{second}-node")
        assert (changed["features"], changed["down"]) == (["big memory", second], False)
    finally:
        cluster.run("scontrol", "delete", reserve[0], admin=True, check=False)
        back = (f"ActiveFeatures={second}", f"AvailableFeatures={second}", "Comment=")
        cluster.run("scontrol", "update", node, *back, admin=True)


def test_a_reservation_draws_its_own_jobs_and_keeps_others_off(cluster, first, second):
    def reserve(name, node):
        who = "Users=" + cluster.run("id", "-un").stdout.strip()
        when = ("StartTime=now", "Duration=600", "Flags=IGNORE_JOBS")
        create = ("scontrol", "create", "reservation", f"Reservation={name}")
        cluster.run(*create, f"Nodes={node}", who, *when, admin=True)
        cluster.load()

    try:
        reserve("one", f"{first}-node")
        assert cluster.route(*SMALL) == second
        reserve("two", f"{second}-node")
        assert waits(cluster)[second] == pytest.approx(10 * 3600, rel=0.01)
        job = cluster.batch(*SMALL, "--reservation=two", "--wrap=printenv TEESCHED_PLATFORM")
        assert job.output == f"{second}\n"
        refusal = cluster.refusal("--tee=enclave", "--reservation=two", *HOLD)
        assert "has no node in the reservation" in refusal
    finally:
        cluster.settle()
        for name in ("one", "two"):
            cluster.run("scontrol", "delete", f"Reservation={name}", admin=True, check=False)
