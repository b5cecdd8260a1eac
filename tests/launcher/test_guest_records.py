"""What a guest tells of its job: a profile, and the memory and CPU time that it used."""

import json
import math
import stat

import pytest
from pytest import approx

from cluster import wait_for

VM = True
SITE = """
[level.private]
needs = ["encrypted-memory"]
record = false
"""
GUEST = ("--tee=confidential", "--tee-platform=sev")
# Two processes that hold 100 MiB each, one of them a step.
HOLD = "dd if=/dev/zero bs=100M count=1 status=none | (head -c1 >/dev/null; {})"
SCRIPT = f"""#!/bin/sh
{HOLD.format("touch a; until [ -e b ]; do sleep 1; done; sleep 2")} &
srun sh -c '{HOLD.format("touch b; until [ -e a ]; do sleep 1; done; sleep 2")}'
wait
rm a b
echo "$@"
"""


def explained(cluster, job):
    return json.loads(cluster.teesched("explain", job.id, "--json").stdout)


@pytest.mark.slow
def test_a_recording_matches_the_native_one_and_sizes_the_next_job(cluster):
    script = cluster.write("job.sh", SCRIPT)
    profiles = cluster.home / ".local/share/teesched/profiles"
    job = cluster.batch(*GUEST, "--tee-record=real", "--mem=500", script, "two  words")
    cluster.batch("--tee-record=native", "--mem=500", script)
    real, native = (json.loads((profiles / f"{n}.json").read_text()) for n in ("real", "native"))
    assert (job.state, job.output) == ("COMPLETED", "two  words\n")
    assert stat.S_IMODE((profiles / "real.json").stat().st_mode) == 0o600
    assert real["guest"] == {"platform": "sev", "tee": "sev", "emulated": True}
    assert real["peak_resident_mib"] == approx(native["peak_resident_mib"], rel=0.1)

    receipt = explained(cluster, job)["receipt"]
    assert 200 <= receipt["usage"]["peak_memory_mib"] < 230
    assert real["cpu_s"] <= receipt["usage"]["cpu_s"] < receipt["elapsed_s"] - receipt["startup_s"]
    assert not receipt["usage"]["out_of_memory"]

    again = cluster.submit(*GUEST, "--hold", "--tee-profile=real", script)
    decision = cluster.audited(again)["decision"]
    assert decision["time_min"] <= math.ceil((1.5 * real["elapsed_s"] + decision["startup_s"]) / 60)
    assert decision["native_mem_mib"] == math.ceil(1.25 * real["peak_resident_mib"])
    assert decision["predicted_s"] - decision["startup_s"] == approx(real["elapsed_s"], rel=0.01)


@pytest.mark.slow
def test_an_arrays_next_run_fits_its_largest_task_and_its_longest(cluster):
    script = """#!/bin/sh
#SBATCH --tee=confidential --tee-platform=sev --array=1-2
[ $SLURM_ARRAY_TASK_ID = 1 ] && exec dd if=/dev/zero of=/dev/null bs=200M count=1
sleep 3
"""
    cluster.batch("--tee-record=p.json", "--mem=300", "--time=9", cluster.write("job.sh", script))
    profile = json.loads((cluster.work / "p.json").read_text())
    assert profile["array"] == {"tasks": 2, "succeeded": "1-2"}
    assert profile["peak_resident_mib"] > 200 and profile["elapsed_s"] > 3

    again = cluster.write("again.sh", script.replace("--array", "--tee-profile=p.json --array"))
    job_id = cluster.submit("--hold", again)
    decision = cluster.audited(job_id)["decision"]
    cluster.run("scancel", job_id)
    assert decision["native_mem_mib"] == math.ceil(1.25 * profile["peak_resident_mib"])
    assert decision["predicted_s"] - decision["startup_s"] > 3

    for change, why in (
        ({}, None),
        ({"array": {"tasks": 3, "succeeded": "1-3"}}, None),
        ({"array": {"tasks": 1, "succeeded": "2"}}, "it describes 1 task and this array has 2"),
        ({"array": None}, "it describes 1 task and this array has 2"),
        ({"partial": True}, "not all of its array's tasks have succeeded"),
        ({"partial": True, "array": None}, "its job was interrupted or is still running"),
    ):
        cluster.write("p.json", json.dumps(profile | change))
        predicted = json.loads(cluster.teesched("predict", "--json", "--script", again).stdout)
        said = cluster.run("sbatch", "--test-only", again).stderr
        assert predicted["decision"]["message"] in said
        assert said.count("(from the platform's default)" if why else "(from that run)") == 2
        assert f"only as a sample, because {why}" in said if why else "as a sample" not in said


def test_predict_refuses_a_recording_that_sbatch_refuses(cluster):
    script = cluster.write("job.sh", "#!/bin/sh\n#SBATCH --tee=private --tee-record=x\ntrue\n")
    decision = json.loads(cluster.teesched("predict", "--json", "--script", script).stdout)[
        "decision"
    ]
    assert decision["platform"] is None and decision["message"] in cluster.refusal(script)


@pytest.mark.slow
def test_running_out_of_memory_is_told_and_counted(cluster):
    options = (*GUEST, "--tee-record=./full.json", "--mem=100", "--time=20")
    ran = cluster.run(
        "srun", *options, "sh", "-c", "echo $SLURM_JOB_ID; tail /dev/zero", check=False
    )
    assert ran.returncode == 137
    assert json.loads((cluster.work / "full.json").read_text())["exit_code"] == 137
    job = cluster.wait(ran.stdout.strip())
    assert "ran out of memory" in cluster.teesched("explain", job.id).stdout
    # A run that failed says nothing of the time and memory that the job needs.
    said = cluster.run("sbatch", "--test-only", *GUEST, "--tee-profile=full.json", "--wrap=true")
    assert "from the platform's default" in said.stderr
    assert "only as a sample, because its job" in said.stderr


@pytest.mark.parametrize(
    ("command", "says"),
    [
        (("sbatch", "--tee=private", "--wrap=true"), "is off at level private"),
        (("sbatch", "--tee=enclave", "--wrap=true"), "cannot record a profile"),
        (("salloc", "--tee=confidential", "true"), "use sbatch or srun"),
    ],
)
def test_where_it_cannot_be_recorded_a_job_is_refused(cluster, command, says):
    assert says in cluster.run(command[0], "--tee-record=x", *command[1:], check=False).stderr


@pytest.mark.slow
def test_a_recorded_script_gets_each_signal_once(cluster):
    script = (
        "trap 'echo USR1' USR1; trap 'echo TERM; exit 3' TERM; echo up; while :; do sleep 1; done"
    )
    job_id = cluster.submit(
        *GUEST, "--tee-record=signals", "-o", "log", "--wrap", script, admin=True
    )
    log = cluster.work / "log"
    wait_for(lambda: log.exists() and "up" in log.read_text())
    cluster.run("scancel", "--batch", "--signal=USR1", job_id, admin=True)
    wait_for(lambda: "USR1" in log.read_text())
    cluster.run("scancel", "--batch", "--signal=TERM", job_id, admin=True)
    job = cluster.wait(job_id)
    own = [line for line in job.output.splitlines() if f"*** JOB {job_id} ON " not in line]
    assert (job.exit_code, own) == (3, ["up", "USR1", "TERM"])

    finished = json.loads(cluster.teesched("stats", "--json").stdout)["finished"]
    startup = round(explained(cluster, job)["receipt"]["startup_s"], 1)
    assert startup in [row["median_s"] for row in finished["startup"] if row["platform"] == "sev"]
    cluster.teesched("report", "-o", cluster.base / "report.html")
    assert f"<td>{startup:g}</td>" in (cluster.base / "report.html").read_text()
