"""The user guide's settings run a Snakemake workflow in guests, for `make test-workflows`."""

import pytest

from workflows.tools import WHERE, assert_all_ran_in_guests, from_the_guide, run

VM = True
# Snakemake asks sacct whether a job has ended.
ACCOUNTING = True
SNAKEFILE = f"""
rule second:
    input: "first.txt"
    output: "second.txt"
    shell: "cat {{input}} > {{output}}; {WHERE} >> {{output}}"

rule first:
    output: "first.txt"
    resources: slurm_extra="--hint=compute_bound"
    shell: "{WHERE} > {{output}}"
"""


@pytest.mark.timeout(900)
def test_every_step_runs_in_a_guest(cluster):
    cluster.write("Snakefile", SNAKEFILE)
    (line,) = (line for line in from_the_guide("sh").splitlines() if "snakemake" in line)
    brisk = "--slurm-init-seconds-before-status-checks=1 --seconds-between-status-checks=1"
    run(cluster, f"{line} {brisk}")
    assert_all_ran_in_guests(cluster, (cluster.work / "second.txt").read_text().split(), 2)
