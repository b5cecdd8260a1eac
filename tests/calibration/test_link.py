"""The link between nodes: its cost in sbatch's message, and its calibration."""

import json

from teesched.registry.store import Store

NODES = 2
JOB = ["--test-only", "-N2", "--tee=confidential", "--tee-platform=snp", "--wrap=true"]


def profile(cluster, messages):
    across = [{"nodes": 2, "messages": messages, "bytes": 8 * messages}]
    run = {"format": 1, "elapsed_s": 10, "traffic": {"ranks": 2, "across": across}}
    return f"--tee-profile={cluster.write(f'{messages}.json', json.dumps(run))}"


def test_a_job_that_needs_rdma_is_told_so_and_its_ceiling_refuses_it(cluster):
    chatty, quiet = profile(cluster, 200_000), profile(cluster, 100)
    assert "loses badly without RDMA" in cluster.run("sbatch", *JOB, chatty).stderr
    refusal = cluster.refusal(*JOB, chatty, "--tee-max-slowdown=2")
    assert "over your ceiling of 2x" in refusal and "loses badly without RDMA" in refusal
    said = cluster.run("sbatch", *JOB, quiet, "--tee-max-slowdown=2").stderr
    assert "RDMA" not in said and "rough figure" in said
    assert "was not counted" in cluster.run("sbatch", *JOB).stderr
    assert "between nodes" not in cluster.run("sbatch", *JOB, "-N1", chatty).stderr


def test_a_recording_of_other_nodes_is_only_a_sample(cluster):
    guest = {"platform": "snp", "tee": "sev-snp", "emulated": True}
    run = {"format": 1, "exit_code": 0, "elapsed_s": 60, "peak_resident_mib": 800}
    path = cluster.write("run.json", json.dumps(run | {"guest": guest, "nodes": 2}))

    def routed(nodes):
        job = cluster.submit(*JOB[1:], "--hold", f"-N{nodes}", f"--tee-profile={path}")
        memory = cluster.show(job)["MinMemoryNode"]
        cluster.run("scancel", job)
        said = cluster.run("sbatch", *JOB, f"-N{nodes}", f"--tee-profile={path}").stderr
        return said, int(memory.rstrip("M"))

    (same, same_mib), (fewer, fewer_mib) = routed(2), routed(1)
    assert "from the recorded run" in same and "it ran on 2 nodes and this job may get 1" in fewer
    assert fewer_mib >= same_mib + 1000
    assert routed("1-2")[1] == fewer_mib


def test_a_calibrated_link_is_no_longer_rough(cluster):
    words = ["calibrate", "--platform=snp", "--quick", "--repeats=1", "--only=link", "--json"]
    done = cluster.teesched(*words)
    assert json.loads(done.stdout)["stored"] == 1 and "Gbit/s (emulated)" in done.stderr
    (row,) = Store(cluster.root / "state").rows()
    assert row["emulated"] and 0 < row["link_round_trip_s"] < 0.1 < 10 * row["native_gbit"]

    cluster.teesched("train", "--promote")
    try:
        (link,) = json.loads((cluster.root / "state/model.json").read_text())["links"]
        assert (link["platform"], link["emulated"]) == ("snp", True)
        assert "rough" not in cluster.run("sbatch", *JOB).stderr
        assert "rough" in cluster.run("sbatch", *JOB, "--tee-platform=sev").stderr
    finally:
        cluster.teesched("model", "rollback")


def test_a_platform_without_a_link_says_why(cluster):
    done = cluster.teesched("calibrate", "--platform=sgx2", "--only=link", check=False)
    assert done.returncode == 1 and "its jobs have only one node" in done.stderr
