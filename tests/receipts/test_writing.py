"""The receipts that jobs leave, through real Slurm."""

import hashlib
import json

from cluster import USER, wait_for

SHARED = True
TAG = ["--tee=enclave", "--tee-platform=sgx2", "--mem=100M", "--time=2"]


def receipts(cluster, job_id):
    folder = cluster.home / ".local/share/teesched/receipts"
    return {path.name.partition("-")[2]: path for path in folder.glob(f"*-{job_id}.*")}


def test_a_batch_job_leaves_a_private_receipt_that_does_not_verify(cluster):
    script = cluster.write("job.sh", "#!/bin/sh\nexit 3\n")
    job = cluster.batch(*TAG, script, "secret-argument", env={"TOKEN": "secret-value"})
    path = receipts(cluster, job.id)[f"{job.id}.json"]
    assert (path.stat().st_mode & 0o777, path.stat().st_uid) == (0o600, USER.pw_uid)
    assert "secret" not in path.read_text()
    receipt = json.loads(path.read_text())
    assert (receipt["job_id"], receipt["exit_code"], receipt["signal"]) == (int(job.id), 3, None)
    assert receipt["predicted_s"] > receipt["elapsed_s"] > 0
    assert receipt["decision"]["script_sha256"] == hashlib.sha256(script.read_bytes()).hexdigest()
    run = cluster.teesched("verify", job.id, check=False)
    assert run.returncode == 1
    assert "emulated" in run.stdout


def test_each_task_leaves_its_own(cluster):
    job_id = cluster.run("srun", *TAG, "-n2", "printenv", "SLURM_JOB_ID").stdout.split()[0]
    assert set(receipts(cluster, job_id)) == {f"{job_id}.0.0.json", f"{job_id}.0.1.json"}


def test_a_requeue_keeps_the_earlier_receipt(cluster):
    script = '[ -n "$SLURM_RESTART_COUNT" ] || { touch started; exec sleep 100; }'
    job_id = cluster.submit(*TAG, "--requeue", "--wrap", script)
    wait_for((cluster.work / "started").exists)
    cluster.run("scontrol", "requeue", job_id)
    cluster.hurry(job_id)
    assert cluster.wait(job_id).state == "COMPLETED"
    found = {name: json.loads(path.read_text()) for name, path in receipts(cluster, job_id).items()}
    assert found[f"{job_id}.earlier-1.json"]["signal"] == 15
    assert found[f"{job_id}.json"]["exit_code"] == 0


def test_a_receipt_that_cannot_be_written_only_warns(cluster):
    job = cluster.batch(*TAG, "--wrap=true", env={"XDG_DATA_HOME": "/dev/null/data"})
    assert job.state == "COMPLETED"
    assert "warning: this job has no receipt: cannot create /dev/null/data" in job.output
