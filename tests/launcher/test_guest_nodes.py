"""One job on two nodes. slow_nodes.py has the others."""

import json
import subprocess
from pathlib import Path

from cluster import wait_for
from guests import qemus

VM = True
NODES = 2
DATA = Path(__file__).with_name("data")
SCRIPT = """#!/bin/sh
scontrol show hostnames
ls /sys/class/net | grep -v dummy
mpirun --mca mpi_yield_when_idle 1 ./ranks
"""


def test_mpi_ranks_meet_over_the_link_and_each_node_leaves_a_receipt(cluster):
    subprocess.run(["mpicc", DATA / "ranks.c", "-o", cluster.work / "ranks"], check=True)
    options = ["--tee=restricted", "--nodes=2", "--ntasks=2", "--mem=300", "--time=20"]
    infiniband = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_btl_tcp_if_include": "ib0"}
    job = cluster.batch(*options, cluster.write("job.sh", SCRIPT), env=infiniband)
    assert (job.state, job.output) == ("COMPLETED", "snp-node\nsnp-node2\nlo\nwg0\nsum 3\n")
    wait_for(lambda: not qemus(cluster.base))

    paths = (cluster.home / ".local/share/teesched/receipts").glob(f"*-{job.id}.*")
    rosters = sorted((json.loads(path.read_text())["roster"] for path in paths), key=str)
    assert sorted(roster["own"] for roster in rosters) == [0, 1]
    assert rosters[0]["guests"] == rosters[1]["guests"]
    assert [guest["node"] for guest in rosters[0]["guests"]] == ["snp-node", "snp-node2"]
    assert len({guest["key"] for guest in rosters[0]["guests"]}) == 2
