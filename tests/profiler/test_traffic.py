"""Messages between ranks, and recordings of several nodes, against a program with known traffic."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from pytest import approx

NODES = 2
MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "HWLOC_COMPONENTS": "-x86,-linuxio,-pci,-opencl,-gl",
}
OVER_TCP = MPI | {"OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
PROBE = ("-o", "out.json", "--probe", "--no-ssbd", "--count-budget=0")


@pytest.fixture(scope="module")
def traffic(tools):
    source = Path(__file__).with_name("traffic.c")
    subprocess.run(["mpicc", "-Wall", "-Werror", "-o", tools / "traffic", source], check=True)
    (tools / "traffic").chmod(0o755)
    return tools / "traffic"


def crossing(nodes, messages, size):
    """Handshakes and headers add a little."""
    return {
        "nodes": nodes,
        "messages": approx(messages, rel=0.1),
        "bytes": approx(size, rel=0.05),
    }


def test_the_probe_counts_what_would_cross_any_number_of_nodes(profiler, traffic):
    command = ["mpirun", "-n", "3", traffic, "ring", "200", "2000"]
    shared = MPI | {"OMPI_MCA_btl": "vader,self"}
    profile = profiler.measure(*command, options=PROBE, env=shared)
    each = [crossing(nodes, 200, 400_000) for nodes in (2, 3)]
    assert profile.get("traffic") == {"ranks": 3, "across": each}, profiler.result.stderr
    assert profiler.result.stdout == "received 1\n"
    assert "with MPI set to use TCP" in profiler.result.stderr


def test_ranks_that_keep_to_shared_memory_are_not_counted_as_silent(profiler):
    # It stands in for a launcher that is given `--mca btl vader,self`.
    launcher = profiler.work / "mpiexec"
    shutil.copy("/usr/bin/env", launcher)
    command = [launcher, "PMI_RANK=1", "OMPI_MCA_btl=vader,self", "true"]
    assert "traffic" not in profiler.measure(*command, options=PROBE)
    assert "the command sets OMPI_MCA_btl itself" in profiler.result.stderr
    quiet = [launcher, "PMI_RANK=1", "true"]
    assert "traffic" not in profiler.measure(*quiet, options=PROBE)
    assert "no two ranks used TCP" in profiler.result.stderr
    assert "traffic" not in profiler.measure(*command)
    assert "messages between ranks (`teesched profile --probe`" in profiler.result.stderr


@pytest.mark.parametrize(
    ("start", "pattern", "messages", "size"),
    [("srun --mpi=pmix", "ring 2000 2000", 2000, 4e6), ("mpirun", "star 20 1000000", None, 4e7)],
)
def test_a_recording_has_the_largest_node_and_what_crossed(
    cluster, traffic, start, pattern, messages, size
):
    shutil.copy(traffic, cluster.work)
    script = f"--wrap={start} -n 4 ./traffic {pattern} 40"
    asked = ["-N2", "--ntasks-per-node=2", "--overcommit", "--tee-record=job.json"]
    job = cluster.batch(*asked, script, env=OVER_TCP)
    assert (job.exit_code, job.output.count("not measured")) == (0, 1), job.output
    profile = json.loads((cluster.work / "job.json").read_text())
    assert (profile["nodes"], profile["partial"], profile["exit_code"]) == (2, False, 0)
    # Ranks 2 and 3 hold 120 and 160 MiB. The script's node holds 120 MiB, and both 400.
    assert 280 < profile["peak_resident_mib"] < 390
    (counted,) = profile["traffic"]["across"]
    assert counted["bytes"] == approx(size, rel=0.05)
    assert (
        counted["messages"] == approx(messages, rel=0.1) if messages else counted["messages"] < 400
    )
    assert [path.name for path in cluster.work.glob(".*")] == []


def record(profiler, node, step, *command, nodes=2):
    origin = json.dumps({"array": None, "submitted_ms": 5})
    options = ["--record=out.json", "--job=1.0", f"--step={step}", f"--origin={origin}"]
    place = {"SLURMD_NODENAME": node, "SLURM_JOB_NUM_NODES": str(nodes)}
    profiler.run(*command, options=options, env=place)
    return profiler.saved()


@pytest.mark.parametrize(("node", "nodes"), [("a", 1), ("a", 2), ("b", 2)])
def test_a_guests_part_that_ends_after_the_script_still_joins_it(profiler, node, nodes):
    record(profiler, "a", "batch", "sh", "-c", "known io 1; exit 3", nodes=nodes)
    profile = record(profiler, node, "guest", "known", "meet", "100", "1", nodes=nodes)
    assert (profile["exit_code"], profile["partial"], profile["job"]["host"]) == (3, False, "a")
    assert profile["program"] == "sh"
    assert profile["written_bytes"] >= 16 << 20 and profile["peak_resident_mib"] > 100


def test_only_the_script_makes_a_recording_whole(profiler):
    assert record(profiler, "b", "guest", "known", "meet", "100", "1")["partial"]
    profile = record(profiler, "a", "batch", "true")
    assert not profile["partial"] and profile["peak_resident_mib"] > 100


def test_a_step_that_is_not_told_the_jobs_nodes_still_joins_it(profiler):
    record(profiler, "a", "batch", "true")
    profile = record(profiler, "b", "0", "known", "meet", "100", "1", nodes="")
    assert (profile["nodes"], profile["partial"]) == (2, False)
    assert profile["peak_resident_mib"] > 100
