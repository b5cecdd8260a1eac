"""--tee-record on an array, through real Slurm and then with the plugin's own command line."""

import json
import subprocess

import pytest
from pytest import approx

import network_fs
from cluster import wait_for

SHARED = True


def recorded(cluster):
    return json.loads((cluster.work / "p.json").read_text())


def test_an_array_is_whole_once_its_failed_task_has_been_requeued(cluster):
    script = """#!/bin/sh
case $SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT in
1.) srun dd if=/dev/zero of=/dev/null bs=200M count=1 ;;
3.) exit 4 ;;
3.1) sleep 1 ;;
esac
"""
    job = cluster.batch("--array=1-5:2", "--tee-record=p.json", cluster.write("job.sh", script))
    profile = recorded(cluster)
    assert (profile["partial"], profile["exit_code"]) == (True, 4)
    assert profile["array"] == {"tasks": 3, "succeeded": "1,5"}

    cluster.run("scontrol", "requeue", f"{job.id}_3")
    cluster.hurry(f"{job.id}_3")
    cluster.wait(job.id)
    profile = recorded(cluster)
    assert (profile["partial"], profile["exit_code"], profile["job"]["id"]) == (False, 0, job.id)
    assert 200 < profile["peak_resident_mib"] < 230 and profile["elapsed_s"] > 1


@pytest.mark.parametrize(
    "record",
    [["--tee-record=p.json"], ["--tee-record=late"], ["--tee-record=p.json", "--export=NONE"]],
    ids=["relative", "name", "no-export"],
)
def test_cancelled_and_late_tasks_make_no_whole_of_any_array(cluster, record):
    large = "--wrap=dd if=/dev/zero of=/dev/null bs=200M count=1"
    old = cluster.submit("--hold", "--array=1-2", *record, large)
    new = cluster.submit("--hold", "--array=1-2", *record, "--wrap=true")
    cluster.run("scancel", f"{new}_2")
    cluster.release(new)
    assert cluster.release(old).state == "COMPLETED"
    named = cluster.home / ".local/share/teesched/profiles/late.json"
    profile = json.loads(named.read_text()) if "--tee-record=late" in record else recorded(cluster)
    assert (profile["job"]["id"], profile["partial"]) == (new, True)
    assert profile["array"] == {"tasks": 2, "succeeded": "1"}
    assert profile["peak_resident_mib"] < 20


@pytest.mark.parametrize(
    "options", ["--tee-record=p.json --wrap='srun true'", "--wrap='srun --tee-record=p.json true'"]
)
def test_a_job_that_an_array_submits_is_no_task_of_it(cluster, options):
    inner = f"sbatch --parsable {options} > inner"
    cluster.batch("--array=4", f"--wrap={inner}")
    job = cluster.wait((cluster.work / "inner").read_text().strip())
    profile = recorded(cluster)
    assert (profile["job"]["id"], profile["partial"]) == (f"{job.id}.0", False)
    assert "array" not in profile


def test_a_step_that_each_task_records_describes_them_all(cluster):
    step = (
        "srun --tee-record=p.json dd if=/dev/zero of=/dev/null bs=${SLURM_ARRAY_TASK_ID}M count=1"
    )
    cluster.batch("--array=1,100", f"--wrap={step}")
    profile = recorded(cluster)
    assert (profile["partial"], profile["array"]) == (False, {"tasks": 2, "succeeded": "1,100"})
    assert profile["peak_resident_mib"] == approx(100, rel=0.1)


def test_a_task_whose_later_step_fails_has_not_succeeded(cluster):
    step = "srun --tee-record=p.json"
    cluster.batch("--array=0-1", f"--wrap={step} true; {step} sh -c 'exit $SLURM_ARRAY_TASK_ID'")
    profile = recorded(cluster)
    assert (profile["partial"], profile["exit_code"]) == (True, 1)
    assert profile["array"] == {"tasks": 2, "succeeded": "0"}


def task(index, count, array=7, submitted_ms=1000, target="out.json"):
    origin = {"array": {"job_id": array, "index": index, "count": count}}
    origin = json.dumps(origin | {"submitted_ms": submitted_ms})
    job = f"{array + index}.0"
    return ["--record", target, "--job", job, "--step", "batch", "--origin", origin]


def end_together(profiler, count, target):
    script = "echo; cat; dd if=/dev/zero of=/dev/null bs=$0M count=1 status=none"
    argvs = [
        profiler.argv("sh", "-c", script, "90" if n == 5 else "1", options=options, user=True)
        for n, options in ((n, task(n, count, target=target)) for n in range(count))
    ]
    running = [profiler.start(argv, stdin=subprocess.PIPE) for argv in argvs]
    for process in running:
        process.stdout.readline()
    for process in running:
        process.stdin.close()
    for process in running:
        with process:
            assert process.wait() == 0
    saved = profiler.work / target
    profile = json.loads(saved.read_text())
    assert profile["array"] == {"tasks": count, "succeeded": f"0-{count - 1}"}
    assert not profile["partial"] and 90 < profile["peak_resident_mib"] < 100
    assert list(saved.parent.iterdir()) == [saved]


def test_tasks_that_end_together_all_count(profiler):
    end_together(profiler, 40, "out.json")


@pytest.mark.skipif(not network_fs.CAN_MOUNT, reason="it mounts a file system")
def test_tasks_take_turns_on_a_network_file_system(profiler):
    backing, at = profiler.work / "backing", profiler.work / "nfs"
    for folder in (backing, at):
        folder.mkdir()
        folder.chmod(0o777)
    with network_fs.mounted(backing, at, latency_ms=1):
        end_together(profiler, 12, "nfs/out.json")


def test_a_task_that_succeeds_twice_does_not_stand_in_for_another(profiler):
    for _ in range(2):
        profile = profiler.measure("true", options=task(1, 2))
    assert (profile["partial"], profile["array"]["succeeded"]) == (True, "1")


def test_a_task_that_is_killed_outright_leaves_its_memory_and_no_whole(profiler):
    profiler.measure("true", options=task(1, 2))
    hold = "dd if=/dev/zero bs=100M count=1 status=none | (exec 4<&0 <&3; cat)"
    argv = profiler.argv("sh", "-c", f"exec 3<&0; {hold}", options=task(2, 2))
    with profiler.start(argv, stdin=subprocess.PIPE) as running:
        wait_for(lambda: profiler.saved()["peak_resident_mib"] > 100)
        running.kill()
    assert (profiler.saved()["partial"], profiler.saved()["array"]["succeeded"]) == (True, "1")


@pytest.mark.parametrize("array", [9, 7, 1], ids=["new", "id-reused", "ids-restarted"])
def test_a_second_array_starts_from_nothing(profiler, array):
    profiler.measure("known", "io", "2", options=task(1, 2))
    profile = profiler.measure("known", "io", "1", options=task(2, 2, array, submitted_ms=2000))
    assert (profile["written_bytes"], profile["partial"]) == (16 << 20, True)
    assert (profile["job"]["id"], profile["array"]["succeeded"]) == (str(array), "2")
