"""--tee-record, through real Slurm and then with the plugin's own command line."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from pytest import approx

from cluster import wait_for

TWO_TASKS = ["--ntasks=2", "--overcommit"]


@pytest.fixture
def slurm(cluster, tools):
    shutil.copy(tools / "known", cluster.work)
    return cluster


def recorded(cluster, name="job.json"):
    return json.loads((cluster.work / name).read_text())


def test_a_batch_job_and_its_steps_make_one_profile(slurm):
    script = """#!/bin/sh
./known meet 200 3 &
srun ./known meet 200 3
wait
mkdir elsewhere && cd elsewhere && srun ../known io 2
exit 3
"""
    job = slurm.batch(*TWO_TASKS, "--tee-record=job.json", slurm.write("job.sh", script))
    profile = recorded(slurm)
    assert (job.exit_code, profile["exit_code"], profile["partial"]) == (3, 3, False)
    assert 600 < profile["peak_resident_mib"] < 640
    assert profile["written_bytes"] == approx(64 << 20, rel=0.01)
    assert profile["job"]["id"] == f"{job.id}.0"
    assert job.output.count("not measured") == 1
    assert not list((slurm.work / "elsewhere").iterdir())


def test_a_bare_srun_saves_a_name_that_a_tagged_job_can_use(slurm):
    slurm.run("srun", *TWO_TASKS, "--tee-record=pair", "known", "meet", "100", "2")
    profile = json.loads((slurm.home / ".local/share/teesched/profiles/pair.json").read_text())
    assert (profile["peak_processes"], profile["partial"]) == (2, False)
    assert profile["peak_resident_mib"] == approx(200, rel=0.05)
    slurm.run("sbatch", "--test-only", "--tee=confidential", "--tee-profile=pair", "--wrap=true")


def test_the_steps_of_an_allocation_add_up(slurm):
    steps = "srun ./known io 1; srun ./known io 2"
    slurm.run("salloc", "--tee-record=job.json", "sh", "-c", steps)
    assert recorded(slurm)["written_bytes"] == approx(48 << 20, rel=0.01)


def test_a_batch_signal_is_passed_on_and_a_cancelled_job_is_partial(slurm):
    script = "#!/bin/bash\ntrap 'echo warned >> log' USR1\n: > log\nwhile :; do sleep 0.1; done\n"
    job_id = slurm.submit("--tee-record=job.json", slurm.write("job.sh", script))
    log = slurm.work / "log"
    wait_for(log.exists)
    slurm.run("scancel", "--batch", "--signal=USR1", job_id)
    wait_for(log.read_text)
    slurm.run("scancel", job_id)
    assert slurm.wait(job_id).state == "CANCELLED"
    assert (recorded(slurm)["partial"], recorded(slurm)["exit_code"]) == (True, 143)
    assert log.read_text() == "warned\n"


def test_a_signal_to_a_step_arrives_once(slurm):
    job_id = slurm.submit("--tee-record=job.json", "-o", "log", "--wrap=srun ./known signals")
    log = slurm.work / "log"
    wait_for(lambda: log.exists() and "ready" in log.read_text())
    slurm.run("scancel", f"--signal={int(signal.SIGRTMIN)}", f"{job_id}.0")
    assert slurm.wait(job_id).output.splitlines()[:2] == ["ready", "1"]


def part(job, step, task=0, target="out.json"):
    return ["--record", target, "--job", job, "--step", str(step), "--task", str(task)]


def test_many_tasks_at_once_all_count(profiler):
    command = ["known", "meet", "10", "16"]
    argvs = [profiler.argv(*command, options=part("1.0", 0, n), user=True) for n in range(16)]
    for task in [profiler.start(argv, stdout=None, stderr=None) for argv in argvs]:
        assert task.wait() == 0
    profile = profiler.saved()
    assert (profile["peak_processes"], profile["written_bytes"]) == (16, 16)
    assert not profile["partial"]


@pytest.mark.parametrize("second", ["2.0", "1.1", "1.0"], ids=["new", "requeued", "id-reused"])
def test_a_new_job_replaces_an_old_one(profiler, second):
    profiler.measure("known", "io", "2", options=part("1.0", 0))
    profile = profiler.measure("known", "io", "1", options=part(second, 0))
    assert (profile["written_bytes"], profile["job"]["id"]) == (16 << 20, second)


def test_an_old_job_that_ends_later_leaves_the_new_profile(profiler):
    argv = profiler.argv("sh", "-c", "echo; cat", options=part("1.0", "batch"))
    with profiler.start(argv, stdin=subprocess.PIPE) as old:
        old.stdout.readline()
        profiler.measure("true", options=part("2.0", "batch"))
        old.communicate()
    assert profiler.saved()["job"]["id"] == "2.0"


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a /tmp of its own")
def test_a_job_is_recorded_though_another_user_took_the_name_in_tmp(profiler):
    argv = profiler.argv("true", options=part("1.0", "batch"))
    argv[0] = "/proc/self/fd/3"
    taken = 'exec 3<"$0"; mount -t tmpfs none /tmp; mkdir -p "$PWD"; cd "$PWD"'
    taken += '; install -d -o 65534 /tmp/teesched-record-0; "$@"; cat out.json'
    program = profiler.tools / "teesched-profile"
    done = profiler.execute(["unshare", "-m", "sh", "-ec", taken, program, *argv])
    assert done.returncode == 0 and json.loads(done.stdout)["job"]["id"] == "1.0", done.stderr


def test_the_job_runs_when_it_cannot_be_recorded(profiler):
    options = part("1.0", "batch", target="missing/out.json")
    result = profiler.run("sh", "-c", "echo ran; exit 5", options=options)
    assert (result.returncode, result.stdout) == (5, "ran\n")
    assert "without recording" in result.stderr and "missing/out.json" in result.stderr
