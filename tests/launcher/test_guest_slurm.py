"""Slurm from inside a guest, and entering a guest from outside."""

import json
import os
import re
import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from cluster import USER, wait_for
from guests import qemus

VM = True
SITE = """
[platform.snp.qemu]
ports = { first = 2000, last = 2001 }
"""
GUEST = ["--tee=confidential", "--tee-platform=sev", "--time=20", "--mem=200"]
# Leaves a file wherever it is loaded outside a guest.
TELLTALE = """
#include <fcntl.h>
#include <unistd.h>
__attribute__((constructor)) static void tell(void)
{
    if (access("/dev/teesched", F_OK) != 0)
        creat("ran-outside", 0666);
}
"""
# Binds the launcher of each task to one CPU, and holds the second back until the guest runs.
STRAGGLER = """
#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
__attribute__((constructor)) static void straggle(int argc, char **argv)
{
    if (argc < 2 || strcmp(argv[1], "task") != 0)
        return;
    int task = atoi(getenv("SLURM_PROCID"));
    cpu_set_t own = {0};
    CPU_SET(task ? SECOND : FIRST, &own);
    sched_setaffinity(0, sizeof(own), &own);
    while (task && access("go", F_OK) != 0)
        usleep(10000);
}
"""


def library(cluster, source, *options):
    path = cluster.work / "preloaded.so"
    compiler = ["cc", "-shared", "-fPIC", *options, "-xc", "-", "-o", path]
    subprocess.run(compiler, input=source, text=True, check=True)
    return path


def folder_of(cluster, job_id):
    """The job's private directory, once its node has recorded one."""
    record = cluster.layout.run / f"node/folders/{job_id}.json"
    return Path(json.loads(said(record, "}"))["path"])


def said(path, text):
    wait_for(lambda: path.exists() and text in path.read_text())
    return path.read_text()


@pytest.mark.slow
def test_slurms_commands_answer_as_they_do_natively(cluster):
    script = """#!/bin/sh
        scontrol show job $SLURM_JOB_ID | grep -o 'Command=.*'
        SQUEUE_FORMAT='%j %T' squeue -h -j $SLURM_JOB_ID
        scontrol show hostnames 'n[1-2]'; sinfo -h -p sev -o %P; sacct -j $SLURM_JOB_ID; echo $?
        scontrol update JobId=$SLURM_JOB_ID Comment=mine; squeue -h -j $SLURM_JOB_ID -o %k
        scontrol update job $SLURM_JOB_ID com 'half way'; squeue -h -j $SLURM_JOB_ID -o %k
        scontrol -Q u NA=renamed JobI $SLURM_JOB_ID; squeue -h -j $SLURM_JOB_ID -o %j
        mine=$(mktemp -d -p /dev/shm); mkdir -p bin; PATH=$mine:$PWD/bin:$PATH
        printf '#!/bin/sh\\n#SBATCH -H\\n' | tee $mine/a.sh bin/b.sh bin/c.sh >b.sh
        for how in $mine/a.sh a.sh b.sh c.sh '<b.sh' '--wrap : -H' absent.sh; do
            id=$(eval sbatch --parsable $how 2>>errors) || { echo failed; continue; }
            squeue -h -j $id -o '%j %T %Z %o' | sed 's, /[^ ]*/a.sh,,'
            scancel $id; squeue -h -t all -j $id -o %T
        done
        grep error errors; rm -r $mine bin b.sh errors
    """
    path = cluster.write("job.sh", script)
    native, guest = (cluster.batch(*tag, path).output for tag in ([], GUEST))
    assert f"Command={path}\njob.sh RUNNING\nn1\nn2\n" in native
    assert "half way\nrenamed\n" in native and native.count("CANCELLED") == 6
    assert guest == native


def test_a_job_from_a_guest_stays_in_one_with_its_variables(cluster):
    telltale = library(cluster, TELLTALE)
    show = (
        "echo $TEESCHED_LEVEL ${A-} ${B-} ${PATH:+path}${PATH%%/usr/*} ${SLURM_CLUSTERS-} $(umask)"
        " $(test -d /dev/teesched; echo $?)"
    )
    cluster.write("child.sh", f'#!/bin/sh\n#SBATCH -Q --parsable --mem=100\n{show}\nmktemp >"$1"\n')
    script = f"""
        umask 037; export A=a B=b LD_PRELOAD={telltale}; exec 2>/dev/null
        PATH=/mine:$PATH SLURM_CLUSTERS=sandbox sbatch --tee=none child.sh all
        sbatch --export=A,LD_PRELOAD={telltale} child.sh some
        env -i /usr/bin/sbatch --export=NONE child.sh none
    """
    children = [cluster.wait(id) for id in cluster.batch(*GUEST, "--wrap", script).output.split()]
    assert [child.output.splitlines()[0] for child in children] == [
        f"confidential {variables} 0037 0"
        for variables in ("a b path/mine: sandbox", "a path", "path")
    ]
    assert not (cluster.work / "ran-outside").exists()
    made = [Path((cluster.work / name).read_text().strip()) for name in ("all", "some", "none")]
    assert len({path.parent for path in made}) == 3
    assert not any(path.parent.exists() for path in made)
    cluster.run("true", env={"LD_PRELOAD": str(telltale)})
    assert (cluster.work / "ran-outside").exists()


def test_a_guest_is_refused_whatever_would_run_outside(cluster):
    untagged = cluster.submit("--hold", "--wrap=true")
    refusals = {
        "salloc true": "cannot be done from a TEE guest",
        "strigger --set --fini --program=/bin/true": "cannot be done from a TEE guest",
        f"scontrol release {untagged}": "is not a tagged job",
        f"srun --jobid={untagged} true": "outside this TEE guest",
        "sbatch --tee-platform=sgx2 --wrap=true": "takes no jobs from a guest",
        "SRUN_TEE=enclave srun true": "this step asks for --tee=enclave",
        "srun true --tee=enclav": "comes after the script's name",
        "TEESCHED_LEVEL=enclave sbatch --wrap=true": "takes no jobs from a guest",
        "PATH=$own:$PATH sbatch --wrap e.sh": "takes no jobs from a guest",
        "sbatch -D $own --wrap=./e.sh": "takes no jobs from a guest",
        "sbatch -p sgx2 --wrap=true": "no platform can run",
        "sbatch -M other --wrap=true": "leave out --clusters",
        "sbatch --cluster=other --wrap=true": "not to other",
        "SLURM_CLUSTERS=other sbatch --wrap=true": "not to other",
        "SBATCH_CLUSTERS=sandbox,other sbatch --wrap=true": "not to sandbox,other",
        "SLURM_CLUSTERS=other scontrol requeue $SLURM_JOB_ID": "not on other",
        "scontrol -vMother update job $SLURM_JOB_ID comment=x": "not on other",
        "SLURM_CLUSTERS=all scancel $SLURM_JOB_ID": "not on all",
        "scancel --cl other $SLURM_JOB_ID": "not on other",
        f"SLURM_CLUSTERS=sandbox scontrol rel [{untagged}-$SLURM_JOB_ID]": "is not a tagged job",
    }
    script = (
        "own=$(mktemp -dp /dev/shm); echo '#SBATCH --tee=enclave' >$own/e.sh; chmod +x $own/*\n"
    )
    script += "".join(f"{command} && echo accepted; echo ====\n" for command in refusals)
    output = cluster.batch(*GUEST, "--wrap", script).output
    assert "accepted" not in output
    for answer, reason in zip(output.split("====\n")[:-1], refusals.values(), strict=True):
        assert reason in answer
    cluster.run("scancel", untagged)


@pytest.mark.slow
def test_a_job_can_requeue_itself(cluster):
    script = (
        '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 99; }; echo again'
    )
    job_id = cluster.submit(*GUEST, "--requeue", "--wrap", script)
    cluster.hurry(job_id)
    job = cluster.wait(job_id)
    assert (job.state, job.output) == ("COMPLETED", "again\n")


@pytest.mark.slow
def test_steps_go_on_after_a_suspension(cluster):
    script = "srun sh -c 'echo ready; until [ -e go ]; do sleep .1; done; echo done'"
    job_id = cluster.submit(*GUEST, "-o", "out", "--wrap", script)
    said(cluster.work / "out", "ready")
    cluster.run("scontrol", "suspend", job_id, admin=True)
    wait_for(lambda: (qemus(cluster.base)[0] / "stat").read_text().split()[2] == "T")
    cluster.run("scontrol", "resume", job_id, admin=True)
    (cluster.work / "go").touch()
    job = cluster.wait(job_id, 60)
    assert (job.state, job.output) == ("COMPLETED", "ready\ndone\n")


@pytest.mark.slow
def test_an_owner_can_enter_the_guest_and_reach_its_port(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = cluster.batch(*GUEST, f"--tee-port={port}", "--wrap=true")
        assert refused.exit_code == 78 and "is not free on this node" in refused.output
    content = bytes(range(256)) * 8000
    cluster.write("page", content)
    script = f"echo mine >/dev/shm/note; mktemp; exec python3 -um http.server -b localhost {port}"
    job_id = cluster.submit(*GUEST, f"--tee-port={port}", "-o", "out", "--wrap", script)
    temporary = Path(said(cluster.work / "out", "Serving").split()[0])

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/page", timeout=60) as page:
        assert page.read() == content
    enter = ["srun", f"--jobid={job_id}", "--overlap", "sh", "-c"]
    step = cluster.run(
        *enter, "cat /dev/shm/note -; pgrep -c python3; exit 4", stdin="in\n", check=False
    )
    assert (step.returncode, step.stdout) == (4, "mine\nin\n1\n")
    assert len(qemus(cluster.base)) == 1 and temporary.exists()

    cluster.run("scancel", "--full", "--signal=KILL", job_id)
    cluster.wait(job_id)
    cluster.settle()
    assert not temporary.parents[1].exists()
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        pytest.fail("the port outlived the job")


@pytest.mark.slow
def test_an_allocations_port_is_served_by_each_guest_in_turn(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [*GUEST, "--mem=600", "-n2", f"--tee-port={port}", "--no-shell"]
    job_id = re.search(r"allocation (\d+)", cluster.run("salloc", *options).stderr)[1]
    folder = folder_of(cluster, job_id)
    assert (folder.stat().st_uid, folder.stat().st_mode & 0o777) == (USER.pw_uid, 0o700)
    # As when a cleaner has removed it, and somebody else has taken its name.
    folder.rmdir()
    folder.symlink_to(cluster.work)

    step = ["srun", f"--jobid={job_id}", "--exact", "-n1", "--mem=300", "--gres=none"]
    serve = f'import socket; s = socket.create_server(("localhost", {port})); print(flush=True); '
    serve += "s.accept()[0].send(b'served')"
    script = 'echo $TMPDIR | tee -a $TMPDIR/seen; cat $TMPDIR/seen >seen; python3 -Sc "$0"'
    for is_first in (True, False):
        command = cluster.command(*step, "sh", "-c", script, serve)
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            command, cwd=cluster.work, env=cluster.environment(), **streams
        ) as server:
            tmpdir = Path(server.stdout.readline().strip())
            assert server.stdout.readline() == "\n"
            second = is_first and cluster.run(*step, "true", check=False)
            with socket.create_connection(("127.0.0.1", port)) as client:
                assert client.recv(9) == b"served"
        assert server.returncode == 0
        if second:
            assert second.returncode == 78
            assert f"--tee-port={port} goes to the guest of another step" in second.stderr
    assert (cluster.work / "seen").read_text() == f"{tmpdir}\n" * 2
    assert tmpdir.parent != folder

    cluster.run("scancel", job_id)
    wait_for(lambda: not tmpdir.parent.exists())
    assert [path.name for path in cluster.work.iterdir()] == ["seen"]
    folder.unlink()


def test_a_job_from_before_an_upgrade_keeps_its_tmpdir_until_it_ends(cluster):
    job_id = re.search(r"allocation (\d+)", cluster.run("salloc", *GUEST, "--no-shell").stderr)[1]
    folder = folder_of(cluster, job_id)
    (cluster.layout.run / f"node/folders/{job_id}.json").unlink()
    earlier = folder.rename(f"/tmp/teesched-job-{job_id}-{cluster.audited(job_id)['id'][:8]}")
    (earlier / "note").write_text("kept")
    step = cluster.run("srun", f"--jobid={job_id}", "sh", "-c", "cat $TMPDIR/note")
    assert step.stdout == "kept"
    folder = folder_of(cluster, job_id)
    cluster.run("scancel", job_id)
    wait_for(lambda: not (earlier.exists() or folder.exists()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tee-port=http"], '--tee-port="http" is not a port'),
        (["--tee-port=8888", "--tee=restricted"], "give a --tee-port from 2000 to 2001"),
        (["--tee-port=8888", "--tee=enclave"], "ask your administrator to set `qemu.ports`"),
    ],
)
def test_a_port_that_the_site_does_not_allow_is_refused(cluster, options, message):
    assert message in cluster.refusal("--tee=confidential", *options, "--wrap=true")


def test_the_tasks_of_a_step_share_one_guest(cluster):
    script = """
        touch /dev/shm/$SLURM_PROCID; [ $$ = $SLURM_TASK_PID ] && [ $(nproc) = 3 ] || exit 9
        until [ $(ls /dev/shm | wc -l) = 3 ]; do sleep .1; done
        sleep $SLURM_PROCID; echo $SLURM_PROCID $TMPDIR; touch $TMPDIR/left; exit $SLURM_PROCID
    """
    # The node has two key slots.
    step = cluster.run("srun", *GUEST, "-n3", "sh", "-c", script, check=False)
    ranks, folders = zip(*sorted(map(str.split, step.stdout.splitlines())), strict=True)
    assert (step.returncode, ranks, len(set(folders))) == (2, ("0", "1", "2"), 1)
    wait_for(lambda: not Path(folders[0]).exists())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_a_guest_gets_the_cpus_of_a_task_that_is_late(cluster):
    first, second, *_ = os.sched_getaffinity(0)
    straggler = library(cluster, STRAGGLER, f"-DFIRST={first}", f"-DSECOND={second}")
    script = "touch $SLURM_PROCID; until [ -e 0 -a -e 1 ]; do sleep .1; done"
    step = ["srun", *GUEST, "-n2", f"--export=ALL,LD_PRELOAD={straggler}", "sh", "-c", script]
    environment = cluster.environment()
    with subprocess.Popen(cluster.command(*step), cwd=cluster.work, env=environment) as srun:
        try:
            wait_for((cluster.work / "0").exists)
            (qemu,) = qemus(cluster.base)
            cpus = os.sched_getaffinity(int(qemu.name))
        finally:
            (cluster.work / "go").touch()
    assert srun.returncode == 0 and cpus >= {first, second}


def test_a_job_that_fails_without_a_network_is_told(cluster):
    script = "getent ahostsv4 localhost $(hostname) >/dev/null && bash -c ': </dev/tcp/192.0.2.1/9'"
    job = cluster.batch(*GUEST, "--wrap", script)
    assert job.state == "FAILED"
    assert "Network is unreachable" in job.output and "has no network" in job.output
