"""Jobs on several nodes, beside the same jobs untagged. `make test-nodes` runs these."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from cluster import wait_for
from guests import qemus

VM = True
NODES = 3
CONF = "MpiDefault=pmi2 PrivateData=nodes LaunchParameters=use_interactive_step"
FIRST_PORT, LAST_PORT = 23400, 23419
SITE = f"""
[platform.snp.qemu]
link_ports = {{ first = {FIRST_PORT}, last = {LAST_PORT} }}

[platform.sev]
network = "user"
"""
DATA = Path(__file__).with_name("data")
GUEST = ["--tee=restricted", "--time=30"]
RANKS = ["-N2", "-n3", "--mem=400"]
INFINIBAND = """export OMPI_MCA_pml=ucx OMPI_MCA_btl=openib,self OMPI_MCA_btl_tcp_if_include=ib0 \\
    OMPI_MCA_oob_tcp_if_exclude=eth0 UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc FI_PROVIDER=verbs
"""
# Emulated vCPUs share one CPU, so a rank that spins holds the others up.
YIELDING = {"OMPI_MCA_mpi_yield_when_idle": "1"}
SIGNALLED = """#!/bin/bash
trap 'echo script USR1' USR1
trap 'echo script TERM; sleep 3; exit 3' TERM
srun bash -c 'trap "echo task USR2 $SLURM_NODEID" USR2
    trap "echo task TERM $SLURM_NODEID; exit" TERM
    echo ready $SLURM_NODEID; while :; do sleep .2; done' &
while :; do sleep .2; done
"""
TOOLS = Path(os.environ.get("TEESCHED_TEST_RANKS", "/nonexistent")) / "bin"

pytestmark = pytest.mark.timeout(1500)


def needs(program):
    reason = "TEESCHED_TEST_RANKS names no prefix with this program"
    return pytest.mark.skipif(not (TOOLS / program).exists(), reason=reason)


def compile_ranks(cluster, compiler="mpicc", *options):
    command = [compiler, DATA / "ranks.c", *options, "-o", cluster.work / "ranks"]
    subprocess.run(command, env=os.environ | {"MPICH_CC": "cc"}, check=True)


def needs_pmix(cluster):
    listed = cluster.run("srun", "--mpi=list")
    if "pmix" not in listed.stdout + listed.stderr:
        pytest.skip("this Slurm was built without PMIx")


def natively(cluster, command):
    """Over loopback, which alone the sandbox's nodes have in common, and on the link's ports."""
    env = {"OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    env["OMPI_MCA_btl_tcp_port_min_v4"] = str(FIRST_PORT + 10)
    if command.startswith("mpirun") and shutil.which("prte"):
        # Open MPI 5 cannot start its daemons on nodes that share a host name.
        command = command.replace("mpirun", "mpirun --bind-to none")
        return cluster.batch(*RANKS, "-N1", f"--wrap=SLURM_NODELIST=$(hostname) {command}", env=env)
    return cluster.batch(*RANKS, "--wrap", command, env=env)


def heard(cluster, *lines):
    out = cluster.work / "out"
    wait_for(lambda: out.exists() and all(line in out.read_text() for line in lines))


def stat(process):
    return (process / "stat").read_text().rpartition(")")[2].split()


def guest_on(cluster, node):
    """The ids of a node's QEMU, its keeper, and the launcher that started that."""
    for qemu in qemus(cluster.base):
        keeper = stat(qemu)[1]
        if f"SLURMD_NODENAME={node}\0".encode() in Path(f"/proc/{keeper}/environ").read_bytes():
            launcher = stat(Path("/proc", keeper))[1]
            return {"qemu": int(qemu.name), "keeper": int(keeper), "launcher": int(launcher)}
    pytest.fail(f"{node} has no guest")


def temporary(cluster):
    return list(Path("/tmp").glob(f"teesched-job-*/*/tmp/{cluster.base.name}"))


def assert_nothing_left(cluster):
    cluster.settle()
    ours = ["pgrep", "--full", f"{cluster.layout.lib}/(teesched-launch|guest)"]
    wait_for(lambda: subprocess.run(ours, check=False).returncode == 1, 20)
    assert cluster.run("squeue", "-hs", admin=True).stdout == "" and not temporary(cluster)


def test_steps_on_an_uneven_layout_give_the_native_output(cluster):
    jobs = []
    for tag in ([], GUEST):
        cluster.work = cluster.folder("work")
        script = cluster.write("nodes.sh", (DATA / "nodes.sh").read_bytes())
        jobs.append(cluster.submit(*tag, "-N3", "-n7", "-c2", "--mem-per-cpu=100", script))
    native, guest = (cluster.wait(job_id, 900) for job_id in jobs)
    assert (native.state, guest.state) == ("COMPLETED", "COMPLETED")
    assert "3/7 0 1 plain 1\n" in native.output and "6: only\nplain2\nplain3\n" in native.output
    assert native.output.endswith("a failed task: 3\nout of time: 143 1\n")
    assert guest.output.replace("snp-node", "plain") == native.output


@pytest.mark.parametrize("platform", ["snp", "sev"])
@pytest.mark.parametrize("start", ["srun --mpi=pmix", "mpirun"])
def test_open_mpi_uses_the_link_whatever_a_module_sets(cluster, start, platform):
    if "pmix" in start:
        needs_pmix(cluster)
    compile_ranks(cluster)
    native = natively(cluster, f"{start} ./ranks word")
    tag = ["--tee=confidential", f"--tee-platform={platform}"]
    guest = cluster.batch(*tag, *RANKS, f"--wrap={INFINIBAND}{start} ./ranks word", env=YIELDING)
    assert (guest.state, guest.output) == (native.state, native.output) == ("COMPLETED", "sum 6\n")


@needs("mpichversion")
def test_mpich_gets_the_sites_default_of_pmi_2(cluster):
    compile_ranks(cluster, TOOLS / "mpicc", f"-Wl,-rpath,{TOOLS.parent}/lib")
    for tag in ([], GUEST):
        job = cluster.batch(*tag, *RANKS, "--wrap=srun ./ranks word")
        assert (job.state, job.output) == ("COMPLETED", "sum 6\n")
        assert cluster.run("srun", *tag, *RANKS, "./ranks", "word").stdout == "sum 6\n"
        job = cluster.batch(*tag, *RANKS, f"--wrap={TOOLS}/mpiexec -n 3 ./ranks word")
        assert (job.state, job.output) == ("COMPLETED", "sum 6\n")


@pytest.mark.parametrize("nodes", ["-N1", "-N2"])
def test_ranks_that_srun_starts_from_outside_find_each_other(cluster, nodes):
    needs_pmix(cluster)
    compile_ranks(cluster)
    step = ["srun", *GUEST, *RANKS, nodes, "--mpi=pmix", "./ranks", "word"]
    assert cluster.run(*step, env=YIELDING).stdout == "sum 6\n"


def test_tasks_that_srun_starts_from_outside_are_linked(cluster):
    script = """
        touch $SLURM_PROCID; until [ -e 0 -a -e 1 -a -e 2 ]; do sleep .2; done
        echo $(hostname) $(getent hosts snp-node3); exit $SLURM_PROCID
    """
    step = cluster.run("srun", *GUEST, "-N3", "--mem=100", "sh", "-c", script, check=False)
    found = sorted(line.split()[:2] for line in step.stdout.splitlines())
    assert found == [[node, "198.18.0.3"] for node in ("snp-node", "snp-node2", "snp-node3")]
    assert step.returncode == 2


def test_the_shell_of_an_salloc_has_every_node(cluster):
    typed = "srun sh -c 'echo on $(hostname)'; exit 3\n"
    command, env = ["salloc", *GUEST, "-N2", "--mem=100"], {"SHELL": "/bin/sh"}
    shell = cluster.run(*command, env=env, stdin=typed, check=False)
    assert {"on snp-node", "on snp-node2"} <= {line.strip() for line in shell.stdout.splitlines()}
    assert shell.returncode == 3


def test_a_task_that_cannot_start_on_one_node_ends_its_step(cluster):
    """Only the first node's TMPDIR gets the task's interpreter."""
    prepare = """[ $SLURM_NODEID = 0 ] || exit 0
        ln -s /bin/sh $TMPDIR; printf "#!$TMPDIR/sh\\nsleep 999\\n" >task; chmod +x task"""
    steps = f"srun sh -c '{prepare}' && srun --kill-on-bad-exit ./task"
    done = cluster.run("salloc", *GUEST, "-N2", "--mem=100", "sh", "-c", steps, check=False)
    assert done.returncode != 0 and done.stderr.count("check its #! line") == 1


def test_a_guest_that_is_no_longer_held_ends_the_job(cluster):
    script = "srun -N1 -n1 -r1 pkill --exact teesched-hold; sleep 20"
    job = cluster.batch(*GUEST, "-N2", "--mem=100", "--wrap", script)
    assert (job.state, job.exit_code) == ("FAILED", 78)
    assert "the guest on node snp-node2 was lost" in job.output


@needs("torchrun")
def test_torchrun_gives_the_native_answer(cluster):
    cluster.write("gloo.py", (DATA / "gloo.py").read_bytes())
    script = f"""
        first=$(scontrol show hostnames | head -1); [ "$TEESCHED_PLATFORM" ] || first=localhost
        srun {TOOLS}/torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=$first:23450 \\
            --rdzv-conf=read_timeout=600,keep_alive_max_attempt=100 gloo.py 2>errors
    """
    for tag in ([], GUEST):
        job = cluster.wait(cluster.submit(*tag, "-N2", "--mem=1500", "--wrap", script), 1200)
        assert (job.state, job.output) == ("COMPLETED", "sum 3\n")


@contextmanager
def captured(path):
    command = ["tcpdump", "--immediate-mode", "-Uilo", "-w-", f"portrange {FIRST_PORT}-{LAST_PORT}"]
    with (
        path.open("wb") as out,
        subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE) as tcpdump,
    ):
        assert b"listening on" in tcpdump.stderr.readline()
        try:
            yield
        finally:
            tcpdump.terminate()


def test_what_ranks_exchange_is_in_nothing_that_the_nodes_carry(cluster):
    compile_ranks(cluster)
    word, capture = os.urandom(16).hex(), cluster.base / "link.pcap"
    marker, script = word[::-1].encode(), f"mpirun ./ranks {word}"
    with captured(capture):
        job = cluster.batch(*GUEST, *RANKS, "--wrap", script, env=YIELDING)
    assert job.output == "sum 6\n"
    assert capture.stat().st_size > 10_000 and marker not in capture.read_bytes()
    search = ["grep", "-rlD", "skip", marker, cluster.base]
    assert subprocess.run(search, check=False, stdout=subprocess.PIPE).stdout == b""

    with captured(capture):
        assert natively(cluster, script).output == "sum 6\n"
    assert marker in capture.read_bytes()


@pytest.mark.parametrize(
    ("node", "part", "how"),
    [
        ("snp-node2", "qemu", signal.SIGKILL),
        ("snp-node", "qemu", signal.SIGKILL),
        ("snp-node3", "keeper", signal.SIGKILL),
        ("snp-node2", "keeper", signal.SIGSTOP),
        ("snp-node2", "launcher", signal.SIGKILL),
    ],
)
def test_a_lost_guest_ends_the_job_with_its_nodes_name(cluster, node, part, how):
    script = f"touch $TMPDIR/{cluster.base.name}; echo ready; sleep 999"
    job_id = cluster.submit(*GUEST, "-N3", "--mem=100", "-o", "out", "--wrap", script)
    heard(cluster, "ready")
    assert temporary(cluster)
    os.kill(guest_on(cluster, node)[part], how)
    lost = time.monotonic()
    wait_for(lambda: cluster.show(job_id)["JobState"] != "RUNNING")
    assert time.monotonic() - lost < 30
    job = cluster.wait(job_id)
    assert (job.state, job.exit_code) == ("FAILED", 78)
    assert f"the guest on node {node} was lost" in job.output
    assert_nothing_left(cluster)


def test_signals_reach_the_tasks_on_every_node_once_and_after_a_suspension(cluster):
    script = cluster.write("job.sh", SIGNALLED)
    job_id = cluster.submit(*GUEST, "-N2", "--mem=100", "-o", "out", script)
    heard(cluster, "ready 0", "ready 1")
    cluster.run("scontrol", "suspend", job_id, admin=True)
    wait_for(lambda: [stat(qemu)[0] for qemu in qemus(cluster.base)] == ["T", "T"])
    # Longer than a node may be silent.
    time.sleep(25)
    cluster.run("scontrol", "resume", job_id, admin=True)
    # As Slurm signals them where it finds a step's processes by their cgroup.
    sruns = ["pgrep", "--full", f"^srun --jobid={job_id} .*{cluster.layout.lib}"]
    pids = subprocess.check_output(sruns).split()
    assert len(pids) >= 2
    for pid in pids:
        os.kill(int(pid), signal.SIGTERM)
    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    heard(cluster, "script USR1")
    cluster.run("scancel", "--signal=USR2", job_id)
    heard(cluster, "task USR2 0", "task USR2 1")
    cluster.run("scancel", job_id)
    job = cluster.wait(job_id)
    said = sorted(line for line in job.output.splitlines() if line.startswith(("script", "task")))
    tasks = [f"task {name} {node}" for name in ("TERM", "USR2") for node in (0, 1)]
    assert (job.state, said) == ("CANCELLED", ["script TERM", "script USR1", *tasks])
    assert "was lost" not in job.output
    assert_nothing_left(cluster)


def test_a_requeue_and_a_time_limit_reach_every_guest(cluster):
    script = """
        [ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 999; }
        srun sh -c 'trap "echo TERM $SLURM_NODEID; exit" TERM
            echo ready $SLURM_NODEID; sleep 999 & wait'
    """
    job_id = cluster.submit(*GUEST, "-N2", "--mem=100", "--requeue", "-o", "out", "--wrap", script)
    cluster.hurry(job_id)
    heard(cluster, "ready 0", "ready 1")
    assert len(qemus(cluster.base)) == 2
    cluster.run("scontrol", "update", f"JobId={job_id}", "EndTime=now+1", admin=True)
    job = cluster.wait(job_id)
    assert job.state == "TIMEOUT" and "TERM 0" in job.output and "TERM 1" in job.output
    assert_nothing_left(cluster)


def test_an_arrays_task_can_cancel_its_step_and_bare_tasks_know_the_job(cluster):
    script = """#!/bin/sh
        own=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
        srun sh -c 'touch $SLURM_NODEID; sleep 999' 2>/dev/null &
        until [ -e 0 -a -e 1 ]; do sleep .2; done
        squeue -hs -j $own -o %j; squeue -s; scancel $own.0 1
        scancel $own.0; wait $!; echo $?
        srun -n1 -N1 -r1 --export=NONE /usr/bin/env >bare
        grep UCX_NET bare; [ "$(grep END_TIME bare)" = "$(env | grep END_TIME)" ] && echo same end
        srun -n1 -N1 cat /proc/self/oom_score_adj
    """
    job = cluster.batch(*GUEST, "-N2", "--mem=100", "--array=7", cluster.write("job.sh", script))
    name, unnamed, mixed, *rest = job.output.splitlines()
    assert "name the job" in unnamed and "name 1 in a command of its own" in mixed
    assert [job.state, name, *rest] == [
        "COMPLETED",
        "sh",
        "137",
        "UCX_NET_DEVICES=wg0",
        "same end",
        "0",
    ]


def test_running_out_of_memory_on_another_node_fails_the_job(cluster):
    job = cluster.batch(*GUEST, "-N2", "--mem=100", "--wrap=srun -N1 -n1 -r1 tail /dev/zero; true")
    assert (job.state, job.exit_code) == ("FAILED", 1)
    assert "out of memory: the guest on node snp-node2" in job.output


def test_a_recording_has_the_work_of_every_node(cluster):
    hold = "dd if=/dev/zero bs=100M count=1 status=none | (head -c1 >/dev/null; sleep 4)"
    options = ["-N2", "--mem=300", "--tee-record=./p.json"]
    job = cluster.batch(*GUEST, *options, "--wrap", f"srun -N1 -n1 -r1 sh -c '{hold}'")
    assert (job.state, job.output) == ("COMPLETED", "")
    profile = json.loads((cluster.work / "p.json").read_text())
    assert 100 < profile["peak_resident_mib"] < 150 and not profile.get("partial")
