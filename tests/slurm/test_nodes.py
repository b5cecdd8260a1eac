"""What the controller makes of a job on several nodes. The platforms here start no guests."""

import json
import re

import pytest

from cluster import assert_refused, edited, wait_for

NODES = 3
SITE = """
[platform.snp]
mem_overhead_mib = 100
"""
TAG = "--tee=restricted"
SHOW = """echo $SLURM_JOB_NUM_NODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE \
$SLURM_MEM_PER_CPU/$SLURM_MEM_PER_NODE"""
LAYOUTS = [
    "-N3 --mem=300",
    "-N3 -n7 -c2 --mem-per-cpu=300",
    "-N3 -n4 --mem-per-cpu=10",
    "-N2-3 --ntasks-per-node=2 --mem-per-cpu=300",
    "-N1-3 -n2 --mem=300",
    "-n5 --ntasks-per-node=2 --mem=300",
    "-n20 --mem-per-cpu=300",
    "-n3 --spread-job --mem=300",
    "-N2 -n20 --overcommit --mem=300",
    "-N2 --exclusive --mem-per-cpu=300",
    "-w {0},{0}3 --mem=300",
]

pytestmark = pytest.mark.usefixtures("snapshot")


def held(cluster, options):
    return cluster.show(cluster.submit("--hold", TAG, *options.split(), "--wrap=true"))


def dry_run(cluster, options):
    return cluster.run("sbatch", "--test-only", *options.split(), "--wrap=true", check=False).stderr


def forecast(cluster, *options):
    return json.loads(cluster.teesched("predict", "--json", *options).stdout)


def test_slurm_lays_a_tagged_job_out_as_it_does_a_native_one(cluster):
    def planned(options):
        said = dry_run(cluster, options)
        found = re.search(r"using (\d+) processors on nodes (\S+)", said)
        assert found, f"{options}: {said}"
        cpus, nodes = found.groups()
        return cpus, len(cluster.run("scontrol", "show", "hostnames", nodes).stdout.split())

    native = {layout: planned(layout.format("plain")) for layout in LAYOUTS}
    for prepare in (lambda: None, cluster.load):
        prepare()
        tagged = {layout: planned(f"{TAG} {layout.format('snp-node')}") for layout in LAYOUTS}
        assert tagged == native


# Slurm's dry run fails a job with more nodes than it names.
@pytest.mark.parametrize("layout", [*LAYOUTS[1:3], "-w {0}3 -N3 -n5 --mem=300"])
def test_an_uneven_job_sees_its_native_layout_and_memory(cluster, layout):
    both = (layout.format("plain"), f"{TAG} {layout.format('snp-node')}")
    jobs = [cluster.submit(*options.split(), "--wrap", SHOW) for options in both]
    native, tagged = map(cluster.wait, jobs)
    assert tagged.output == native.output
    assert (tagged.state, tagged.fields["Partition"], tagged.output[0]) == ("COMPLETED", "snp", "3")


@pytest.mark.parametrize(
    ("options", "field", "value"),
    [
        ("-N3 --mem=300", "MinMemoryNode", "400M"),
        ("-n20 --overcommit --mem-per-cpu=300", "MinMemoryCPU", "400M"),
        ("-N3 --mem=0", "MinMemoryNode", "0"),
        ("-N3 --ntasks-per-node=4 --mem-per-cpu=300", "MinMemoryCPU", "325M"),
        # A node may get only one task, of two CPUs.
        ("-N3 -n7 -c2 --mem-per-cpu=300", "MinMemoryCPU", "350M"),
        # Two tasks' memory and one overhead on each node is less than an overhead for each task.
        ("-N3 -n4 --mem-per-cpu=10", "MinMemoryNode", "120M"),
        # Each node may get four CPUs, though it has at most two tasks.
        ("-N2 -n3 --ntasks-per-node=4 --mem-per-cpu=10", "MinMemoryNode", "140M"),
    ],
)
def test_each_node_gets_the_overhead_and_a_key_slot(cluster, options, field, value):
    fields = held(cluster, options)
    assert fields[field] == value
    assert fields["TresPerNode"].endswith("sev_es:1")


def test_the_message_and_every_record_count_the_nodes(cluster):
    said = cluster.run("sbatch", "--parsable", "-H", TAG, "-N2-3", "--mem=300", "--wrap=true")
    job = said.stdout.strip()
    assert "memory 400M on each of 2 to 3 nodes" in said.stderr
    decision = cluster.audited(job)["decision"]
    assert (decision["fewest_nodes"], decision["nodes"]) == (2, 3)
    assert cluster.show(job)["NumNodes"] == "2-3"
    assert " nodes=3 " in cluster.show(job)["AdminComment"]
    assert "nodes      up to 3" in cluster.teesched("explain", job).stdout


@pytest.mark.parametrize(
    ("options", "reason", "remedy"),
    [
        (f"{TAG} -N65", "65 nodes are over teesched's limit of 64", "fit --nodes=64"),
        (f"{TAG} -n513", "65 nodes are over teesched's limit of 64", "fit --nodes=64"),
        (f"{TAG} -N2 --no-kill", "ends a job that loses one of its nodes", "leave out --no-kill"),
        (f"{TAG} -N2 -n18", "9 CPUs are over its limit of 8", "at most 8 CPUs"),
        ("--tee=enclave -N2", "cannot protect the traffic between nodes", "use --nodes=1"),
        ("--tee=enclave -n4 --ntasks-per-node=2", "traffic between nodes", "use --nodes=1"),
    ],
)
def test_what_cannot_have_its_nodes_is_refused(cluster, options, reason, remedy):
    *reasons, way_out = cluster.refusal(*options.split(), "--wrap=true").split("what would help")
    assert reason in reasons[0]
    assert remedy in way_out


@pytest.mark.parametrize("options", ["--tee-platform=sgx2", "--no-kill"])
def test_a_range_from_one_is_held_to_one_node_where_more_would_be_refused(cluster, options):
    assert held(cluster, f"-N1-3 {options}")["NumNodes"] in ("1", "1-1")


def test_a_job_that_has_grown_fails(cluster):
    job = cluster.submit("--hold", TAG, "-N2", "--wrap=echo ran it")
    cluster.run("scontrol", "update", f"JobId={job}", "NumNodes=3-3", "NumTasks=3", "NumCPUs=3")
    assert_refused(cluster.release(job), "now has 3 nodes, but was routed with 2")


def test_the_most_memory_for_each_cpu_holds_on_every_node(cluster):
    limit = ("[platform.snp]\n", "[platform.snp]\nmax_mem_per_cpu_mib = 1000\n")
    with edited(cluster.layout.site_file, lambda text: text.replace(*limit)):
        even = held(cluster, "-N2 --ntasks-per-node=2 --mem-per-cpu=1000")
        ranged = held(cluster, "-N2-3 --mem-per-cpu=1000")
        uneven = dry_run(cluster, f"{TAG} -N3 -n7 --mem-per-cpu=1000")
    assert (even["MinMemoryNode"], even["MinCPUsNode"], even["NumTasks"]) == ("2100M", "3", "4")
    assert "give --nodes and --ntasks-per-node" in uneven
    assert (ranged["NumNodes"], ranged["NumTasks"]) == ("2-2", "2")


def test_a_job_goes_where_it_can_have_its_nodes(cluster):
    with cluster.changed("PartitionName=sev", "MaxNodes=2", "MaxNodes=UNLIMITED"):
        assert cluster.route("--tee=confidential", "-N3") == "snp"
        assert "over its partition's limit of 2" in dry_run(
            cluster, "--tee=confidential --tee-platform=sev -N3"
        )
        assert "has only 3 of the 4 nodes" in dry_run(cluster, f"{TAG} -N4")
    with cluster.changed("NodeName=snp-node2", "State=DRAIN Reason=test", "State=RESUME"):
        assert cluster.route("--tee=confidential", "-N3") == "sev"
        assert "only 2 of the 3 nodes that the job needs are up" in dry_run(cluster, f"{TAG} -N3")


def test_the_snapshot_counts_a_job_on_each_of_its_nodes(cluster, snapshot):
    job = cluster.submit(TAG, "-N2", "-c8", "-t600", "--tee-keep-time", "--wrap=exec sleep 600")
    wait_for(lambda: cluster.show(job)["JobState"] == "RUNNING")
    cluster.load()
    load = json.loads(snapshot.read_text())
    slots = load["resources"].index("sev_es")
    stocks = [load["nodes"][at]["stock"] for at in load["platforms"]["snp"]["nodes"]]
    assert sorted(stock[slots]["free"] for stock in stocks) == [1, 1, 2]

    def wait_s(nodes):
        platforms = forecast(cluster, TAG, f"--nodes={nodes}")["platforms"]
        return next(platform["wait_s"] for platform in platforms if platform["name"] == "snp")

    assert wait_s(1) == 0
    assert 3600 < wait_s(2) <= 36000


@pytest.mark.parametrize(
    "layout", [*LAYOUTS[1:8], "-N2-3 -n9 --exclusive", "-N65", "-N2 --no-kill", "-N3 -n2"]
)
def test_predict_reads_a_scripts_layout_as_sbatch_does(cluster, layout):
    script = cluster.write("job.sh", f"#!/bin/sh\n#SBATCH {TAG} {layout}\ntrue\n")
    message = forecast(cluster, "--script", script)["decision"]["message"]
    said = cluster.run("sbatch", "--test-only", script, check=False).stderr
    assert [line for line in message.splitlines() if line not in said] == []


def test_predict_takes_nodes_as_sbatch_does(cluster):
    options = f"{TAG} --nodes=3 --ntasks-per-node=2 --cpus-per-task=2 --mem=1G"
    decision = forecast(cluster, *options.split())["decision"]
    assert (decision["nodes"], decision["mem_mib"]) == (3, 1124)
    assert decision["message"] in dry_run(cluster, options)
    assert "0 nodes are not possible" in cluster.teesched("predict", "-N0", check=False).stderr
