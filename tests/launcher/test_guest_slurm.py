"""Slurm from inside a guest, and entering a guest from outside."""

import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from cluster import wait_for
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


def said(path, text):
    wait_for(lambda: path.exists() and text in path.read_text())
    return path.read_text()


def test_slurms_commands_answer_as_they_do_natively(cluster):
    script = """#!/bin/sh
        scontrol show job $SLURM_JOB_ID | grep -o 'Command=.*'
        SQUEUE_FORMAT='%j %T' squeue -h -j $SLURM_JOB_ID
        scontrol show hostnames 'n[1-2]'; sinfo -h -p sev -o %P; sacct -j $SLURM_JOB_ID; echo $?
        scontrol update JobId=$SLURM_JOB_ID Comment=mine; squeue -h -j $SLURM_JOB_ID -o %k
        mine=$(mktemp -d -p /dev/shm); printf '#!/bin/sh\\n#SBATCH -H\\n' | tee $mine/a.sh >b.sh
        for how in $mine/a.sh b.sh '<b.sh' '--wrap : -H' absent.sh; do
            id=$(eval sbatch --parsable $how 2>/dev/null) || { echo failed; continue; }
            squeue -h -j $id -o '%j %T %Z'; scancel $id; squeue -h -t all -j $id -o %T
        done
        rm -r $mine
    """
    path = cluster.write("job.sh", script)
    native, guest = (cluster.batch(*tag, path).output for tag in ([], GUEST))
    assert f"Command={path}\njob.sh RUNNING\nn1\nn2\n" in native
    assert native.count("CANCELLED") == 4
    assert guest == native


def test_a_job_from_a_guest_stays_in_one_with_its_variables(cluster):
    library = cluster.work / "telltale.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=TELLTALE, text=True, check=True)
    show = (
        "echo $TEESCHED_LEVEL ${A-} ${B-} ${PATH:+path} $(umask) $(test -d /dev/teesched; echo $?)"
    )
    cluster.write("child.sh", f'#!/bin/sh\n#SBATCH -Q --parsable --mem=100\n{show}\nmktemp >"$1"\n')
    script = f"""
        umask 037; export A=a B=b LD_PRELOAD={library}; exec 2>/dev/null
        sbatch --tee=none child.sh all
        sbatch --export=A,LD_PRELOAD={library} child.sh some
        env -i /usr/bin/sbatch --export=NONE child.sh none
    """
    children = [cluster.wait(id) for id in cluster.batch(*GUEST, "--wrap", script).output.split()]
    assert [child.output.splitlines()[0] for child in children] == [
        f"confidential {variables}path 0037 0" for variables in ("a b ", "a ", "")
    ]
    assert not (cluster.work / "ran-outside").exists()
    made = [Path((cluster.work / name).read_text().strip()) for name in ("all", "some", "none")]
    assert len({path.parent for path in made}) == 3
    assert not any(path.parent.exists() for path in made)
    cluster.run("true", env={"LD_PRELOAD": str(library)})
    assert (cluster.work / "ran-outside").exists()


def test_a_guest_is_refused_whatever_would_run_outside(cluster):
    untagged = cluster.submit("--hold", "--wrap=true")
    refusals = {
        "salloc true": "cannot be done from a TEE guest",
        "strigger --set --fini --program=/bin/true": "cannot be done from a TEE guest",
        f"scontrol release {untagged}": "is not a tagged job",
        f"srun --jobid={untagged} true": "outside this TEE guest",
        "sbatch --tee-platform=sgx2 --wrap=true": "takes no jobs from a guest",
        "sbatch -p sgx2 --wrap=true": "no platform can run",
        "sbatch -M other --wrap=true": "leave out --clusters",
        "SLURM_CLUSTERS=other sbatch --wrap=true": "leave out --clusters",
    }
    script = "".join(f"{command} && echo accepted; echo ====\n" for command in refusals)
    output = cluster.batch(*GUEST, "--wrap", script).output
    assert "accepted" not in output
    for answer, reason in zip(output.split("====\n")[:-1], refusals.values(), strict=True):
        assert reason in answer
    cluster.run("scancel", untagged)


def test_a_job_can_requeue_itself(cluster):
    script = (
        '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 99; }; echo again'
    )
    job_id = cluster.submit(*GUEST, "--requeue", "--wrap", script)
    cluster.hurry(job_id)
    job = cluster.wait(job_id)
    assert (job.state, job.output) == ("COMPLETED", "again\n")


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
    assert not temporary.parent.exists()
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        pytest.fail("the port outlived the job")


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


def test_a_job_that_fails_without_a_network_is_told(cluster):
    script = "getent ahostsv4 localhost $(hostname) >/dev/null && bash -c ': </dev/tcp/192.0.2.1/9'"
    job = cluster.batch(*GUEST, "--wrap", script)
    assert job.state == "FAILED"
    assert "Network is unreachable" in job.output and "has no network" in job.output
