"""The broker's release, from a real guest through its receipt to `verify` and the audit."""

import hashlib
import json

from cluster import TEESCHED
from sealing import upload

VM = True


def test_an_emulated_release_is_in_the_receipt_and_never_verifies(cluster, laptop):
    bundle = upload(cluster, laptop.seal("exit 3"))
    job = cluster.batch(bundle / "job.sbatch")
    (path,) = cluster.home.glob(f".local/share/teesched/receipts/*-{job.id}.json")
    receipt = json.loads(path.read_text())
    sealed_id = receipt["sealed"]["id"]
    assert sealed_id[:16] in laptop.said

    def failures(**changes):
        changed = cluster.write("changed.json", json.dumps(receipt | changes))
        options = [f"--broker={laptop.url}", f"--script={bundle}/job.sbatch"]
        done = cluster.teesched("verify", "--json", changed, *options, check=False)
        assert done.returncode == 1
        (result,) = json.loads(done.stdout)["results"]
        return {c["name"]: c["detail"] for c in result["checks"] if c["status"] == "failed"}

    # It says so only once the broker's signature has passed, for this very job.
    assert failures().keys() == {"release", "platform"}
    assert "went to an emulated guest" in failures()["release"]
    assert "not this job's" in failures(job_id=int(job.id) + 1)["release"]
    digest = hashlib.sha256((bundle / "job.sbatch").read_bytes()).hexdigest()
    assert f" sealed_script={digest} " in cluster.run("scontrol", "show", "job", job.id).stdout
    (found,) = json.loads(cluster.run(TEESCHED, "audit", "--json", check=False).stdout)["jobs"]
    assert (found["standing"], found["sealed_job"]) == ("emulated", sealed_id)
    table = cluster.run(TEESCHED, "audit", check=False).stdout
    assert f"sealed job {sealed_id[:16]}: cannot verify" in table
