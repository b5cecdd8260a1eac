"""Real guests, through real sbatch and srun."""

import re
import subprocess
from pathlib import Path

import pytest

from cluster import wait_for
from guests import qemus

VM = True
ABSENT = "tdx" if Path("/dev/sev").exists() else "sev"
SITE = f"""
[platform.claimed]
tee = "{ABSENT}"
partition = "claimed"
"""
DATA = Path(__file__).with_name("data")
GUEST = ["--tee=confidential", "--tee-platform=sev", "--time=20"]
SIGNALLED = """#!/bin/bash
trap 'echo script USR1' USR1
trap 'echo script TERM; exit 3' TERM
srun bash -c 'trap "echo task USR2" USR2; echo ready; while :; do sleep .2; done' &
while :; do sleep .2; done
"""
# srun says this when the last step has not yet given its CPUs back.
WAITED_FOR_CPUS = r"srun: (Job \d+ step creation \w+ disabled, retrying .*|Step created for .*)\n"


@pytest.mark.slow
def test_steps_give_the_native_output(cluster):
    outputs = []
    for tag in ([], GUEST):
        cluster.work = cluster.folder("work")
        script = cluster.write("steps.sh", (DATA / "steps.sh").read_bytes())
        job = cluster.batch(*tag, "--nodes=1", "--ntasks-per-node=2", "--mem-per-cpu=50", script)
        assert job.state == "COMPLETED"
        outputs.append(re.sub(WAITED_FOR_CPUS, "", job.output))
    assert "highest exit code: 3\nfarm\nspared\n0: 0\n1: two  words 1 0\n" in outputs[0]
    assert "not waited for: 137\n2\none node\n1000\n1000\n" in outputs[0]
    assert outputs[0].count("refused: ") == 6 and outputs[0].endswith("sent\nclosed: 0\n")
    assert outputs[1] == outputs[0]


@pytest.mark.parametrize(
    ("option", "variable"),
    [("--mem=500", "$SLURM_MEM_PER_NODE"), ("--mem-per-cpu=250", "$((2 * SLURM_MEM_PER_CPU))")],
)
@pytest.mark.slow
def test_a_script_can_use_the_memory_that_slurm_says_it_has(cluster, option, variable):
    fill = "dd if=/dev/zero of=/dev/null bs=$((mib * 9 / 10))M count=1 status=none"
    job = cluster.batch(*GUEST, "-c2", option, f"--wrap=mib={variable}; {fill} && echo $mib")
    assert (job.state, job.output) == ("COMPLETED", "500\n")


@pytest.mark.slow
def test_mpirun_works_and_what_cannot_says_why(cluster):
    subprocess.run(["mpicc", DATA / "ranks.c", "-o", cluster.work / "ranks"], check=True)
    script = """
        command -v prte >/dev/null && SLURM_NODELIST=$(hostname)  # Open MPI 5
        mpirun --mca pml ob1 --mca btl self,vader --mca osc sm ./ranks
        echo $TEESCHED_LEVEL $(ulimit -n) $(stat -c %a $TMPDIR)
        srun --version >version
        env | grep SLURM_RLIMIT; salloc true
        srun --tee=enclave true; exit 5
    """
    submit = ["prlimit", "--nofile=777:", "sbatch", "--parsable", *GUEST, "-n2", "--mem=300"]
    submitted = cluster.run(*submit, "--wrap", script, env={"TMPDIR": f"{cluster.work}/new"})
    job = cluster.wait(submitted.stdout.strip())
    assert (job.state, job.exit_code) == ("FAILED", 5)
    summed, settings, *lines = job.output.splitlines()
    refusals = [line for line in lines if "has no network" not in line]  # Open MPI probes for one
    assert (summed, settings) == ("sum 3", "confidential 777 700")
    assert (cluster.work / "version").read_text() == cluster.run("srun", "--version").stdout
    for refusal, reason in zip(refusals, ["run it outside", "cannot change"], strict=True):
        assert refusal.startswith("teesched: s")
        assert reason in refusal


@pytest.mark.slow
def test_scancel_reaches_the_script_and_its_steps_once(cluster):
    job_id = cluster.submit(*GUEST, "--mem=50", "-o", "out", cluster.write("job.sh", SIGNALLED))
    out = cluster.work / "out"

    def heard(line):
        wait_for(lambda: out.exists() and line in out.read_text())

    heard("ready")
    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    heard("script USR1")
    cluster.run("scancel", "--signal=USR2", job_id)
    heard("task USR2")
    cluster.run("scancel", job_id)
    job = cluster.wait(job_id)
    assert job.state == "CANCELLED"
    said = [line for line in job.output.splitlines() if line.startswith(("script", "task"))]
    assert said == ["script USR1", "task USR2", "script TERM"]
    wait_for(lambda: not qemus(cluster.base))


def test_a_platform_that_claims_absent_hardware_fails_the_job(cluster):
    job = cluster.batch("--tee=confidential", "--tee-platform=claimed", "-t5", "--wrap=touch ran")
    assert (job.state, job.exit_code) == ("FAILED", 78)
    assert f"teesched: platform claimed: this node cannot run {ABSENT.upper()} guests" in job.output
    assert not (cluster.work / "ran").exists()
    assert cluster.drained() == ""


def test_lost_output_fails_the_job_and_its_steps(cluster):
    script = "srun -l -o /dev/full echo lost; echo srun $? >&2; echo lost"
    job = cluster.batch(*GUEST, "--mem=50", "-o", "/dev/full", "-e", "err", "--wrap", script)
    assert (job.state, job.exit_code) == ("FAILED", 1)
    assert "srun 1" in (cluster.work / "err").read_text()
    assert "output was lost" in cluster.teesched("explain", job.id).stdout


@pytest.mark.slow
def test_a_step_may_ask_for_any_level_that_its_platform_meets(cluster):
    asked = ["--tee=confidential", "--tee=Restricted", "--tee-platform=snp", "--tee=enclave"]
    asked += ["--tee-platform=sev", "--tee-record=x"]
    script = "; ".join(f"srun {option} echo ran 2>/dev/null || echo no" for option in asked)
    job = cluster.batch("--tee=restricted", "--tee-platform=snp", "--mem=50", "--wrap", script)
    assert job.output.split() == ["ran"] * 3 + ["no"] * 3
