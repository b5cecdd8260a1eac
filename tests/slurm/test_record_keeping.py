"""Every decision can be found again."""

import gzip
import json
from pathlib import Path

import pytest

from cluster import edited, wait_for
from teesched._core import has_refusal, read_comment
from teesched.jobs import audit

DATA = Path(__file__).with_name("data")


def explained(cluster, job):
    return json.loads(cluster.teesched("explain", job, "--json").stdout)


def test_stats_count_by_platform_level_and_reason(cluster):
    assert "routed: 0" in cluster.teesched("stats").stdout
    cluster.submit("--hold", "--wrap=true")
    cluster.submit("--hold", "--tee=restricted", "--wrap=true")
    for _ in range(2):
        cluster.refusal("--tee=enclave", "--nodes=2", "--wrap=true")
    cluster.route("--tee=restricted")
    wait_for(lambda: len(cluster.audit()) == 4)
    counts = json.loads(cluster.teesched("stats", "--json").stdout)
    assert counts["refused"] == [{"reason": "multi-node", "level": "enclave", "count": 2}]
    metrics = cluster.teesched("stats", "--prometheus").stdout
    assert 'teesched_routed_total{platform="snp",level="restricted",emulated="true"} 1' in metrics
    assert "traffic between nodes" in cluster.teesched("explain", cluster.audit()[1]["id"]).stdout


def test_the_log_has_the_features_of_a_decision(cluster):
    cluster.write("p.json", '{"format": 1, "elapsed_s": 60, "syscalls": 500}')
    job = cluster.submit("--hold", "--tee=restricted", "--tee-profile=p.json", "-t2", "--wrap=true")
    features = cluster.audited(job)["features"]
    assert (features["native_s"], features["native_syscalls"]) == (120, 1000)
    assert None not in features.values()


def test_a_queued_job_is_explained_with_or_without_the_audit_log(cluster):
    cluster.write("secret-study.json", '{"format": 1, "elapsed_s": 1}')
    options = ("--tee=restricted", "--tee-profile=secret-study.json", "-p", "snp")
    job = cluster.submit("--hold", "--array=1-2", *options, "--wrap=true")
    comment = cluster.show(job)["AdminComment"]
    assert "secret" not in comment
    wait_for(lambda: any(entry["id"] in comment for entry in cluster.audit()))
    assert (
        "sev (emulated: no protection): does not provide" in cluster.teesched("explain", job).stdout
    )
    with edited(cluster.layout.log / "audit.jsonl", lambda _: ""):
        found = explained(cluster, f"{job}_2")
    assert (found["state"], found["decision"]["platform"]) == ("PENDING", "snp")
    assert "sev: does not meet the level" in found["decision"]["why"]


def test_an_array_is_not_taken_for_one_of_its_tasks(cluster):
    job = cluster.batch("--tee=restricted", "--array=0-2", "--wrap=exit $SLURM_ARRAY_TASK_ID").id
    assert "is an array (1 COMPLETED, 2 FAILED)" in cluster.teesched("explain", job).stdout
    assert explained(cluster, job)["array"]["states"][f"{job}_0"] == "COMPLETED"
    task = explained(cluster, f"{job}_1")
    assert (task["receipt"]["exit_code"], "array" in task) == (1, False)
    checked = json.loads(cluster.teesched("verify", "--json", f"{job}_1", check=False).stdout)
    assert [result["file"] for result in checked["results"]] == [task["receipt"]["path"]]


def test_a_job_name_cannot_pass_for_a_decision(cluster):
    forged = "AdminComment=" + (DATA / "admin-comment-1.txt").read_text().strip()
    job = cluster.submit("--hold", "-J", forged, "--wrap=true")
    assert "is not tagged" in cluster.teesched("explain", job).stdout


def test_a_job_that_slurm_has_forgotten_is_explained_from_its_receipt(cluster):
    with edited(cluster.layout.slurm_conf, lambda text: f"MinJobAge=2\n{text}"):
        job = cluster.batch("--tee=restricted", "--wrap=exit 3").id
        cluster.restart_controller()
        wait_for(lambda: cluster.run("scontrol", "show", "job", job, check=False).returncode)
    found = explained(cluster, job)
    assert (found["decision"]["platform"], found["receipt"]["exit_code"]) == ("snp", 3)
    said = cluster.teesched("explain", job).stdout
    assert "exit 3" in said
    assert "expected" not in said


@pytest.mark.parametrize(("job", "says"), [("99999", "does not know"), ("x;y", "not a job id")])
def test_an_unknown_job_is_an_error(cluster, job, says):
    result = cluster.teesched("explain", job, check=False)
    assert result.returncode == 1
    assert says in result.stderr


def test_format_1_still_opens(tmp_path):
    torn = tmp_path / "torn.jsonl"
    torn.write_text('{"format": 1, "id\n\n[]\n')
    counts = audit.count([DATA / "audit-1.jsonl", torn])
    assert (counts.routed.total(), counts.refused.total(), counts.unreadable) == (1, 1, 2)
    assert read_comment((DATA / "admin-comment-1.txt").read_text())["platform"] == "sev"
    refused = (DATA / "admin-comment-1-refused.txt").read_text()
    assert read_comment(refused)["outside"] == "no"
    assert [has_refusal(refused, 12, time) for time in (1767225600, 176722560)] == [True, False]


def test_a_torn_line_costs_only_itself(cluster, tmp_path):
    log = cluster.layout.log / "audit.jsonl"
    whole = (DATA / "audit-1.jsonl").read_text()
    with edited(log, lambda _: whole[:70]):
        cluster.submit("--hold", "--tee=restricted", "--wrap=true")
        wait_for(lambda: log.read_text().endswith("\n"))
        assert json.loads(log.read_text().splitlines()[1])["level"] == "restricted"
    (tmp_path / "joined").write_text(whole[:300] + whole)
    counts = audit.count([tmp_path / "joined"])
    assert (counts.routed.total(), counts.refused.total(), counts.unreadable) == (1, 1, 1)


def test_rotated_logs_are_read_and_a_damaged_one_is_named(cluster):
    def routed(result):
        return sum(row["count"] for row in json.loads(result.stdout)["routed"])

    log, old = cluster.layout.log / "audit.jsonl", (DATA / "audit-1.jsonl").read_bytes()
    before, ids = (
        cluster.teesched("stats", "--json"),
        [json.loads(n)["id"] for n in old.splitlines()],
    )
    rotated, damaged = log.with_name("audit.jsonl.2.gz"), log.with_name("audit.jsonl-20260101.gz")
    rotated.write_bytes(gzip.compress(old))
    assert routed(cluster.teesched("stats", "--json")) == routed(before) + 1
    damaged.write_bytes(gzip.compress(old)[:14] + b"\xff" * 50)
    assert all(explained(cluster, decision)["message"] for decision in ids)
    partly = cluster.teesched("stats", "--json", check=False)
    rotated.unlink()
    damaged.unlink()
    assert (partly.returncode, routed(partly)) == (1, routed(before) + 1)
    assert f"{damaged} is damaged" in partly.stderr


def test_verifying_an_array_checks_every_task(cluster):
    def checked(job):
        results = json.loads(cluster.teesched("verify", "--json", job, check=False).stdout)[
            "results"
        ]
        return [result["file"] for result in results], results[-1]["checks"][0]["detail"]

    job = cluster.batch("--tee=restricted", "--array=1,4,9", "--wrap=true").id
    files, _ = checked(job)
    assert len(set(files)) == 3
    assert [checked(f"{job}_{index}")[0] for index in (9, 1, 4)] == [[file] for file in files]
    for gone, file in enumerate(files[:2], 1):
        Path(file).unlink()
        assert checked(job)[1].startswith(f"{gone} of its tasks have no receipt")


def test_logs_are_found_wherever_logrotate_put_them(tmp_path):
    names = {"audit.jsonl", "audit.jsonl.1", "audit-20261201.jsonl.gz", "old/audit.jsonl.2.gz"}
    (tmp_path / "old").mkdir()
    for name in (*names, "audit.txt"):
        (tmp_path / name).touch()
    assert set(audit.logs(tmp_path / "audit.jsonl")) == {tmp_path / name for name in names}
