"""Calibration through real Slurm jobs and the real launcher."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from cluster import TEESCHED, wait_for
from teesched.registry.store import Store

SITE = """
[platform.traced]
tee = "custom"
command = ["strace", "-D", "-f", "-o", "/dev/null"]
provides = ["encrypted-memory"]
emulated = true

[platform.slow-start]
tee = "custom"
command = ["sh", "-c", 'sleep 0.5; exec "$@"', "sh"]
provides = ["encrypted-memory"]
emulated = true

[platform.broken]
tee = "custom"
command = ["sh", "-c", "echo no licence left >&2; exit 9"]
provides = ["encrypted-memory"]
emulated = true
"""


def calibrate(platform, *options):
    return ["calibrate", "--platform", platform, "--quick", "--repeats", "1", "--json", *options]


def stored(cluster, platform):
    return [row for row in Store(cluster.root / "state").rows() if row["platform"] == platform]


def commands(cluster, **scripts):
    """Returns the options that run just these shell scripts as the site's commands."""
    tables = (f"[command.{n}]\nrun = {json.dumps(['sh', '-c', s])}\n" for n, s in scripts.items())
    return ["--commands", cluster.write("own.toml", "".join(tables)), "--only", ",".join(scripts)]


@contextmanager
def background(cluster, words):
    argv = cluster.command(TEESCHED, *words, admin=True)
    with subprocess.Popen(argv, env=cluster.environment(), stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_custom_platform_takes_jobs_once_calibrated_and_promoted(cluster):
    job = ["--test-only", "--tee=confidential", "--tee-platform=traced", "--wrap", "true"]
    assert "model" in cluster.refusal(*job)

    done = cluster.teesched(*calibrate("traced", "--only", "syscall,histogram,heap"))
    rows = stored(cluster, "traced")
    assert json.loads(done.stdout)["stored"] == len(rows)
    storm = next(row for row in rows if row["family"] == "suite-syscall")
    assert storm["slowdown"] > 3
    assert storm["native_syscalls"] >= 256
    histogram = next(row for row in rows if row["family"] == "suite-histogram")
    assert histogram["native_serial_loads"] > 0.01 * histogram["native_instructions"] > 0
    assert (storm["kernel"], storm["emulated"]) == (os.uname().release, True)

    name = json.loads(cluster.teesched("train", "--promote", "--json").stdout)["version"]
    assert "traced" in cluster.run("sbatch", *job).stderr
    decisions = wait_for(lambda: [e["decision"] for e in cluster.audit() if e.get("decision")])
    assert decisions[-1]["model"] == name
    assert json.loads(cluster.teesched("model", "show", "--json").stdout)["drift"] == []

    (cluster.root / "state" / "model.json").write_text("{")
    assert "traced" in cluster.run("sbatch", *job).stderr
    for _ in ("restore", "go back"):
        cluster.teesched("model", "rollback")
    assert "model" in cluster.refusal(*job)


def test_start_up_is_measured_apart_from_slowdown(cluster):
    options = commands(cluster, nap="sleep 0.1")
    cluster.teesched(*calibrate("slow-start", *options, "--only", "nap,empty"))
    rows = {row["family"]: row for row in stored(cluster, "slow-start")}
    assert rows["startup"]["startup_s"] >= 0.5
    assert 0.1 <= rows["nap"]["tee_s"] < 0.5


def test_failures_and_timeouts_spoil_only_their_own_case(cluster):
    options = commands(
        cluster,
        fails='test -z "$TEESCHED_PLATFORM"',
        hangs="sleep 100",
        works="test \"$(echo 'a  b')\" = 'a  b'",
    )
    done = cluster.teesched(*calibrate("sev", *options, "--timeout", "3s"))
    faults = [failure["fault"] for failure in json.loads(done.stdout)["failed"]]
    assert faults == ["in the platform: exit code 1", "natively: timed out after 3 s"]
    assert [row["workload"] for row in stored(cluster, "sev")] == ["works"]


def test_an_interrupted_or_killed_run_resumes_and_repeats_nothing(cluster):
    gate, runs = cluster.work / "gate", cluster.work / "runs"
    waits = f"touch {gate}.reached; until [ -e {gate} ]; do sleep 0.1; done"
    words = calibrate("snp", *commands(cluster, first=f"echo >>{runs}", second=waits))
    reached = gate.with_suffix(".reached")

    with background(cluster, words) as process:
        wait_for(reached.exists)
        nice, partition = cluster.run("squeue", "-h", "-o", "%y %P", admin=True).stdout.split()
        assert (int(nice) > 0, partition) == (True, "snp")
        assert "being calibrated already" in cluster.teesched(*words, check=False).stderr
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.communicate()[0])["left"] == 1
    assert cluster.run("squeue", "-h", admin=True).stdout == ""
    before = runs.read_text()

    reached.unlink()
    with background(cluster, words):
        wait_for(reached.exists)
    gate.touch()
    assert "resuming" in cluster.teesched(*words).stderr
    assert sorted(row["workload"] for row in stored(cluster, "snp")) == ["first", "second"]
    assert runs.read_text() == before


def test_the_budget_ends_a_run_and_its_jobs(cluster):
    words = calibrate("sgx2", *commands(cluster, long="sleep 100"), "--budget", "2s")
    done = cluster.teesched(*words, check=False)
    assert done.returncode == 1
    assert "give a longer --budget" in done.stderr
    assert cluster.run("squeue", "-h", admin=True).stdout == ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["broken"], "exit code 9.*no licence left"),
        (["nowhere"], "unknown platform 'nowhere'"),
        (["traced", "--only", "scna"], "unknown kernel 'scna'"),
        (["sgx1", "--sbatch=--partition=gone"], "sbatch failed.*partition"),
    ],
)
def test_a_run_that_cannot_start_says_why(cluster, words, message):
    done = cluster.teesched(*calibrate(*words), check=False)
    assert done.returncode == 1
    assert re.search(message, done.stderr, re.S)
