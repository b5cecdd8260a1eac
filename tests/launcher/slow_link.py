"""Recording and calibrating the link between real guests. `make test-nodes` runs these."""

import json
import subprocess
from pathlib import Path

import pytest
from pytest import approx

from teesched.registry.store import Store

VM = True
NODES = 2
SOURCE = Path(__file__).parents[1] / "profiler/traffic.c"
JOB = ["--tee=restricted", "--nodes=2", "--mem=500"]
# Rank 1, on the second node, holds 80 MiB.
RANKS = ["--mpi=pmix", "./traffic", "ring", "500", "2000", "40"]
YIELDING = {"OMPI_MCA_mpi_yield_when_idle": "1"}

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("has_script", [True, False])
def test_a_recording_counts_what_the_guests_sent_each_other(cluster, has_script):
    subprocess.run(["mpicc", SOURCE, "-o", cluster.work / "traffic"], check=True)
    recorded = [*JOB, "--tee-record=job.json"]
    if has_script:
        cluster.batch(*recorded, f"--wrap=srun {' '.join(RANKS)}", env=YIELDING)
    else:
        cluster.run("srun", *recorded, *RANKS, env=YIELDING)
    profile = json.loads((cluster.work / "job.json").read_text())
    assert (profile["nodes"], profile["partial"], profile["exit_code"]) == (2, False, 0)
    assert profile["peak_resident_mib"] > 80
    crossed = {"nodes": 2, "messages": approx(500, rel=0.1), "bytes": approx(1e6, rel=0.05)}
    assert profile["traffic"] == {"across": [crossed]}
    said = cluster.run("sbatch", "--test-only", *JOB, "--tee-profile=job.json", "--wrap=true")
    assert "from the recorded run" in said.stderr and "not counted" not in said.stderr


def test_calibration_times_the_link_inside_the_guests(cluster):
    cluster.teesched("calibrate", "--platform=snp", "--quick", "--repeats=1", "--only=link")
    (row,) = Store(cluster.root / "state").rows()
    assert row["emulated"] and row["link_round_trip_s"] > 10 * row["native_round_trip_s"]
    assert 0 < row["link_gbit"] < row["native_gbit"]
