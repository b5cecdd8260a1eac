"""Nextflow, Toil, submitit and dask-jobqueue in guests. `make test-workflows` runs this."""

import shutil
import socket
from pathlib import Path

import pytest

from workflows.tools import WHERE, assert_all_ran_in_guests, from_the_guide, run

VM = True
SITE = '[platform.snp]\nnetwork = "user"\n'
pytestmark = pytest.mark.timeout(1800)

PIPELINE = f"""
process first {{
    output: path 'a'
    script: '{WHERE} > a'
}}
process second {{
    publishDir 'results', mode: 'copy'
    input: path a
    output: path 'b'
    script: 'cat a > b; {WHERE} >> b'
}}
workflow {{ first | second }}
"""
# Toil runs an only child in its parent's Slurm job, hence two.
TOIL = """
import socketserver
from pathlib import Path
from toil import realtimeLogger
from toil.common import Toil
from toil.job import Job

def where():
    return Path("/proc/sys/kernel/random/boot_id").read_text()

def write(job):
    with job.fileStore.writeGlobalFileStream() as (stream, file):
        stream.write(where().encode())
    return file

def gather(job, first, files):
    copies = [Path(job.fileStore.readGlobalFile(file)) for file in files]
    return first + "".join(copy.read_text() for copy in copies) + where()

def scatter(job):
    return job.addFollowOnJobFn(gather, where(), [job.addChildJobFn(write).rv() for _ in "ab"]).rv()

if __name__ == "__main__":
    # No option keeps the leader's log server on loopback, or stops it seeking a route out.
    realtimeLogger.get_public_ip = lambda: "127.0.0.1"
    serve = socketserver.ThreadingUDPServer
    socketserver.ThreadingUDPServer = lambda server_address, **rest: serve(("127.0.0.1", 0), **rest)
    with Toil(Job.Runner.getDefaultArgumentParser().parse_args()) as toil:
        print(toil.start(Job.wrapJobFn(scatter)))
"""
REQUEUED = """
import os, pathlib, subprocess, time, submitit

class Work(submitit.helpers.Checkpointable):
    boots = ()
    def __call__(self):
        self.boots += (pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip(),)
        if len(self.boots) == 1:
            pathlib.Path("started").touch()
            time.sleep(1000)
        return self.boots

executor = submitit.SlurmExecutor("jobs")
executor.update_parameters(time=30, mem="600M")
job = executor.submit(Work())
while not os.path.exists("started"):
    time.sleep(1)
subprocess.run(["scancel", "--signal=USR2", job.job_id], check=True)
while not job.paths.result_pickle.exists():
    # Slurm makes a requeued job wait for two minutes.
    subprocess.run(["scontrol", "update", job.job_id, "StartTime=now+2"], capture_output=True)
    time.sleep(3)
print(*job.result())
"""
DASK = """
if __name__ == "__main__":
    {setting}
    with cluster, distributed.Client(cluster) as client:
        cluster.scale(1)
        client.wait_for_workers(1, timeout=900)
        print(client.submit(lambda: open("/proc/sys/kernel/random/boot_id").read()).result())
"""


@pytest.mark.skipif(not shutil.which("nextflow"), reason="nextflow is not on PATH")
def test_nextflow(cluster):
    cluster.write("main.nf", PIPELINE)
    (line,) = (line for line in from_the_guide("sh").splitlines() if "nextflow" in line)
    run(cluster, f"PATH=$PATH:{Path(shutil.which('nextflow')).parent}; {line}", NXF_HOME="nxf")
    assert_all_ran_in_guests(cluster, (cluster.work / "results/b").read_text().split(), 2)


def test_toil_with_its_defaults(cluster):
    cluster.write("main.py", TOIL)
    (line,) = (line for line in from_the_guide("sh").splitlines() if "--batchSystem" in line)
    result = run(cluster, line)
    assert_all_ran_in_guests(cluster, result.stdout.split(), 4)
    # Toil tries a failed job again, which would hide a fault that comes and goes.
    assert "failed" not in result.stderr


def test_submitit_resumes_after_a_requeue(cluster):
    cluster.write("main.py", REQUEUED)
    result = run(cluster, "python main.py", TEESCHED_LEVEL="confidential")
    assert_all_ran_in_guests(cluster, result.stdout.split(), 2)


def test_a_dask_worker_reaches_its_scheduler(cluster):
    # The sandbox has only loopback, which a guest knows by another address.
    setting = """cluster = dask_jobqueue.SLURMCluster(
        cores=1, processes=1, memory="700MB", nanny=False, death_timeout=600,
        worker_extra_args=["--listen-address=tcp://0.0.0.0:{port}", "--contact-address=tcp://127.0.0.1:{port}"],
        job_extra_directives=["--tee-platform=snp", "--tee-port={port}"],
        scheduler_options=dict(
            host="127.0.0.1:{own}", contact_address="tcp://10.0.2.2:{own}", dashboard_address=None
        ),
    )"""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        setting = setting.format(port=one.getsockname()[1], own=two.getsockname()[1])
    cluster.write("main.py", "import dask_jobqueue, distributed" + DASK.format(setting=setting))
    result = run(cluster, "python main.py", TEESCHED_LEVEL="confidential")
    assert_all_ran_in_guests(cluster, result.stdout.split(), 1)
