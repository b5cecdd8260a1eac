"""Rules by account, with a real slurmdbd: only then does Slurm have default accounts."""

import json
import os
import pwd
import re
import socket

import pytest

from cluster import USER, assert_refused, edited, started, wait_for
from teesched import slurm

SITE = """
[[minimum]]
level = "restricted"
accounts = ["clinic"]

[platform.sev]
allow_accounts = ["lab", "clinic"]
"""
SHOW = 'echo "ran ${TEESCHED_PLATFORM-bare}"'
SEV = ("--tee=confidential", "--tee-platform=sev")


@pytest.fixture(scope="module")
def module_cluster():
    conf = "AccountingStorageEnforce=limits AccountingStoreFlags=job_script"
    with started(SITE, accounting=True, conf=conf) as cluster:
        manage(cluster, "add account clinic,lab,other")
        manage(cluster, f"add user {USER.pw_name} account=clinic,lab,other defaultaccount=clinic")
        wait_for(lambda: not cluster.run("srun", "--test-only", "true", check=False).returncode)
        yield cluster


def manage(cluster, words):
    cluster.run("sacctmgr", "-i", *words.split(), admin=True)


def test_accounting_listens_on_loopback_alone(cluster):
    port = re.search(r"DbdPort=(\d+)", cluster.layout.slurmdbd_conf.read_text())[1]
    assert cluster.run("ss", "-Hltn", f"sport = :{port}").stdout.split()[3] == f"127.0.0.1:{port}"


def time_limit(cluster, *options):
    return cluster.show(cluster.submit("--hold", *options, "--wrap=true"))["TimeLimit"]


def test_a_raised_time_stays_within_the_limits_of_qos_and_account(cluster):
    manage(cluster, "add qos brief maxwall=100")
    manage(cluster, "add qos thrifty maxtresmins=cpu=220 maxtres=node=1,cpu=6,mem=2G")
    manage(cluster, f"modify user {USER.pw_name} where account=lab set qos+=brief,thrifty")
    manage(cluster, f"modify user {USER.pw_name} where account=lab set maxwall=105")
    lab = (*SEV, "-A", "lab")
    try:
        cluster.load()
        assert time_limit(cluster, *lab, "-t95") == "01:45:00"
        assert time_limit(cluster, *lab, "-t90", "--qos=brief") == "01:40:00"
        assert time_limit(cluster, *lab, "-t50", "-c4", "--qos=thrifty") == "00:55:00"
        assert time_limit(cluster, *SEV, "-A", "lab", "-t0", "--qos=brief") == "01:40:00"
        refusal = cluster.refusal(*lab, "-t100", "--qos=brief", "--wrap=true")
        assert "over the QOS's limit of 01:40:00" in refusal
        for option, limit in (("-N2", "1"), ("-c7", "6"), ("--mem=2G", "2048 MiB")):
            refusal = cluster.refusal(*lab, option, "--qos=thrifty", "--wrap=true")
            assert f"over the QOS's limit of {limit}" in refusal
        job = cluster.batch(*lab, "-t90", "--qos=brief", "--wrap", SHOW)
        assert job.output == "ran sev\n"
        with cluster.changed("PartitionName=sev", "QoS=brief", "QoS="):
            assert time_limit(cluster, *lab, "-t90") == "01:40:00"
    finally:
        manage(cluster, f"modify user {USER.pw_name} where account=lab set maxwall=-1")
        (cluster.root / "state/load.json").unlink()


def test_a_partitions_lists_apply_to_the_default_account_and_qos(cluster):
    for change, back in (("DenyAccounts=clinic", "DenyAccounts="), ("DenyQos=normal", "DenyQos=")):
        with cluster.changed("PartitionName=snp", change, back):
            assert "snp is not open to this" in cluster.refusal("--tee=restricted", "--wrap=true")
    with cluster.changed("PartitionName=snp", "AllowAccounts=clinic", "AllowAccounts=ALL"):
        assert cluster.route("--tee=restricted") == "snp"
        refusal = cluster.refusal("--tee=restricted", "-A", "lab", "--wrap=true")
        assert "snp is not open to this account" in refusal
    (cluster.root / "state/load.json").unlink()


def test_an_account_that_is_for_one_partition_sends_its_jobs_there(cluster):
    manage(cluster, "add account narrow")
    manage(cluster, f"add user {USER.pw_name} account=narrow partition=sgx2")
    cluster.load()
    works = cluster.write("p.json", '{"format": 1, "enclave_lacks": []}')
    narrow = ("--tee=restricted", f"--tee-profile={works}", "-A", "narrow", "--wrap", SHOW)
    try:
        assert "not open to this account" in cluster.refusal("--tee-platform=snp", *narrow)
        wait_for(lambda: not cluster.run("sbatch", "--test-only", *narrow, check=False).returncode)
        assert cluster.batch(*narrow).output == "ran sgx2\n"
    finally:
        (cluster.root / "state/load.json").unlink()


def test_accounting_keeps_a_tagged_script_apart_from_its_untagged_twin(cluster):
    jobs = [cluster.batch("-A", "lab", *tag, "--wrap=: twin").id for tag in (SEV, ())]

    def script(job):
        return cluster.run("sacct", "--batch-script", "-j", job, admin=True).stdout

    wait_for(lambda: all(": twin" in script(job) for job in jobs))
    assert ["must run in a TEE" in script(job) for job in jobs] == [True, False]


def test_a_minimum_level_applies_without_the_flag(cluster):
    assert cluster.batch("-A", "Clinic", "--tee=none", "--wrap", SHOW).output == "ran snp\n"
    assert cluster.batch("-A", "lab", "--wrap", SHOW).output == "ran bare\n"


@pytest.fixture
def snapshot(cluster):
    yield cluster.root / "state/load.json"
    (cluster.root / "state/load.json").unlink()


def test_the_default_accounts_minimum_applies_at_submission(cluster, snapshot):
    cluster.load()
    job = cluster.batch("--wrap", SHOW)
    assert (job.output, cluster.audited(job.id)["account"]) == ("ran snp\n", "clinic")
    assert cluster.route("--tee=confidential") == "snp"
    assert "outside the TEE" in cluster.run("salloc", "printenv", check=False).stderr
    assert cluster.batch("-A", "lab", "--wrap", SHOW).output == "ran bare\n"
    os.utime(snapshot, (0, 0))
    assert_refused(cluster.batch("--wrap", SHOW), "submit it with --tee=restricted")


def test_a_minimum_takes_in_sub_accounts(cluster, snapshot):
    manage(cluster, "add account ward parent=clinic")
    manage(cluster, "add account bed parent=ward")
    manage(cluster, f"add user {USER.pw_name} account=bed")
    bed = ("-A", "Bed", "--wrap", SHOW)
    wait_for(lambda: not cluster.run("sbatch", "--test-only", *bed, check=False).returncode)
    assert_refused(cluster.batch(*bed), "level restricted for account clinic, which bed is part of")
    assert cluster.batch("--tee=restricted", *bed).output == "ran snp\n"
    cluster.load()
    assert cluster.batch(*bed).output == "ran snp\n"
    moved = cluster.submit("--hold", "-A", "lab", "--wrap", SHOW)
    cluster.run("scontrol", "update", f"JobId={moved}", "Account=bed")
    assert_refused(cluster.release(moved), "which bed is part of")


def test_predict_and_sbatch_agree_on_a_default_that_is_for_one_partition(cluster, snapshot):
    me = pwd.getpwuid(os.getuid()).pw_name
    manage(cluster, "add account scans parent=clinic")
    manage(cluster, f"add user {me} account=scans partition=snp")
    manage(cluster, f"modify user {me} set defaultaccount=scans")
    try:
        cluster.load()
        answer = json.loads(cluster.teesched("predict", "--level=none", "--json").stdout)
        assert (answer["decision"]["level"], answer["decision"]["platform"]) == (
            "restricted",
            "snp",
        )
        assert cluster.route(admin=True) == "snp"
    finally:
        manage(
            cluster, f"modify user {me} set defaultaccount={'root' if me == 'root' else 'clinic'}"
        )


def test_without_a_snapshot_the_node_keeps_the_default_accounts_minimum(cluster):
    assert_refused(cluster.batch("--wrap", SHOW), "submit it with --tee=restricted")
    assert cluster.run("srun", "sh", "-c", SHOW, check=False).returncode == 78
    assert cluster.batch("--tee=restricted", "--wrap", SHOW).output == "ran snp\n"


@pytest.mark.parametrize(
    ("options", "account", "reason"),
    [
        ((), "clinic", "requires level restricted"),
        (SEV, "clinic", "requires level restricted"),
        (SEV, "other", "not open to this job's user or account"),
    ],
)
def test_a_job_moved_to_another_account_is_checked_again(cluster, options, account, reason):
    job_id = cluster.submit("--hold", "-A", "lab", *options, "--wrap", SHOW)
    cluster.run("scontrol", "update", f"JobId={job_id}", f"Account={account}")
    assert_refused(cluster.release(job_id), reason)


@pytest.mark.slow
def test_a_job_that_never_ran_is_explained_from_accounting(cluster):
    job_id = cluster.submit("--hold", "--tee=restricted", "--wrap", SHOW)
    cluster.run("scancel", job_id)
    with edited(cluster.layout.slurm_conf, lambda text: f"MinJobAge=2\n{text}"):
        cluster.restart_controller()
    wait_for(lambda: cluster.run("scontrol", "show", "job", job_id, check=False).returncode)
    assert "routed to snp (emulated" in cluster.teesched("explain", job_id).stdout


def test_doctor_finds_an_account_that_does_not_exist(cluster):
    with edited(cluster.layout.site_file, lambda text: text.replace('"clinic"', '"clinc"')):
        assert "there is no account clinc" in cluster.teesched("doctor", check=False).stdout


def test_a_federation_offers_a_tagged_job_to_no_other_cluster(cluster):
    other = cluster.base / "other"
    other.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The same partitions, on a controller without the plugin. Its nodes never come up.
    own = {"ClusterName": "other", "SlurmctldPort": port, "JobSubmitPlugins": ""}
    own |= {"StateSaveLocation": other, "SlurmctldPidFile": other / "pid"}
    text = re.sub(r" Port=\d+", f" Port={port} State=DOWN", cluster.layout.slurm_conf.read_text())
    for key, value in own.items():
        text = re.sub(rf"(?m)^{key}=.*", f"{key}={value}" if value else "", text)
    (other / "slurm.conf").write_text(text)
    cluster.run("sacctmgr", "-i", "add", "cluster", "other", admin=True)
    cluster.sandbox.daemons.start(
        "other", [slurm.program("slurmctld"), "-D", "-f", other / "slurm.conf"]
    )
    # A federation that is formed before a controller has registered never learns its address.
    wait_for(lambda: str(port) in cluster.run("sacctmgr", "-P", "list", "cluster", "other").stdout)
    cluster.run("sacctmgr", "-i", "add", "federation", "both", "clusters=sandbox,other", admin=True)
    wait_for(lambda: "other:127.0.0.1" in cluster.run("scontrol", "show", "federation").stdout)

    def offered_to(*options):
        job = cluster.submit("--begin=now+1hour", "-A", "lab", *options, "--wrap=true")
        return sorted(cluster.show(job)["FedViableSiblings"].split(","))

    assert offered_to() == ["other", "sandbox"]
    assert offered_to("--tee=restricted") == ["sandbox"]
