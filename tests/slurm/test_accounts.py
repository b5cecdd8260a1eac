"""Rules by account, with a real slurmdbd: only then does Slurm have default accounts."""

import os
import pwd
import re
import shutil
import socket
import subprocess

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


def start_accounting(cluster):
    me, daemons, data = (
        pwd.getpwuid(os.geteuid()).pw_name,
        cluster.sandbox.daemons,
        cluster.base / "db",
    )
    own = ["--no-defaults", f"--datadir={data}", f"--user={me}", "--innodb-log-file-size=8M"]
    subprocess.run([slurm.program("mariadb-install-db"), *own, "--skip-test-db"], check=True)
    only_local = [f"--socket={data}/socket", "--skip-networking", "--skip-grant-tables"]
    daemons.start("mariadb", [slurm.program("mariadbd"), *own, *only_local])
    wait_for((data / "socket").exists)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    munge = cluster.layout.munge_socket
    settings = cluster.root / "slurmdbd.conf"
    settings.touch(0o600)
    settings.write_text(
        f"DbdHost=localhost\nDbdPort={port}\nCommunicationParameters=NoInAddrAny\n"
        f"AuthType=auth/munge\nAuthInfo=socket={munge}\nSlurmUser={me}\nPidFile={data}/dbd.pid\n"
        "StorageType=accounting_storage/mysql\nStorageHost=localhost\n"
    )
    daemons.start(
        "slurmdbd", ["env", f"MYSQL_UNIX_PORT={data}/socket", slurm.program("slurmdbd"), "-D"]
    )
    with cluster.layout.slurm_conf.open("a") as conf:
        conf.write(
            "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=localhost\n"
            f"AccountingStoragePort={port}\nAccountingStoragePass={munge}\nMinJobAge=2\n"
        )
    wait_for(lambda: cluster.run("ss", "-Hltn", f"sport = :{port}").stdout)
    assert cluster.run("ss", "-Hltn", f"sport = :{port}").stdout.split()[3] == f"127.0.0.1:{port}"
    for words in (
        ("cluster", "sandbox"),
        ("account", "clinic,lab,other"),
        ("user", USER.pw_name, "account=clinic,lab,other", "defaultaccount=clinic"),
    ):
        cluster.run("sacctmgr", "-i", "add", *words, admin=True)


@pytest.fixture(scope="module")
def module_cluster():
    with started(SITE) as cluster:
        start_accounting(cluster)
        # Newer controllers refuse state from before they had a database.
        cluster.sandbox.daemons.stop("slurmctld")
        shutil.rmtree(cluster.layout.run / "controller")
        with edited(cluster.layout.slurm_conf, lambda text: text.replace("MinJobAge=2", "")):
            cluster.restart_controller()
        yield cluster


def test_a_minimum_level_applies_without_the_flag(cluster):
    assert cluster.batch("-A", "Clinic", "--tee=none", "--wrap", SHOW).output == "ran snp\n"
    assert cluster.batch("-A", "lab", "--wrap", SHOW).output == "ran bare\n"


def test_leaving_out_the_account_does_not_evade_its_minimum(cluster):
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


def test_a_job_that_never_ran_is_explained_from_accounting(cluster):
    job_id = cluster.submit("--hold", "--tee=restricted", "--wrap", SHOW)
    cluster.run("scancel", job_id)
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
    cluster.run("sacctmgr", "-i", "add", "federation", "both", "clusters=sandbox,other", admin=True)
    wait_for(lambda: "other:127.0.0.1" in cluster.run("scontrol", "show", "federation").stdout)

    def offered_to(*options):
        job = cluster.submit("--begin=now+1hour", "-A", "lab", *options, "--wrap=true")
        return sorted(cluster.show(job)["FedViableSiblings"].split(","))

    assert offered_to() == ["other", "sandbox"]
    assert offered_to("--tee=restricted") == ["sandbox"]
