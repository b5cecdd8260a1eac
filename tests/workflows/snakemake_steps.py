"""The user guide's settings run a Snakemake workflow in guests, for `make test-workflows`."""

import pytest

from workflows.tools import PROGRAMS, WHERE, assert_all_ran_in_guests, from_the_guide, run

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
BRISK = "--slurm-init-seconds-before-status-checks=1 --seconds-between-status-checks=1"


@pytest.mark.timeout(900)
def test_an_untagged_workflow_runs_natively_in_a_sandboxs_shell(cluster):
    cluster.write("Snakefile", SNAKEFILE)
    line = f"snakemake --executor slurm --jobs 2 {BRISK}"
    cluster.teesched(
        "sandbox",
        "shell",
        cluster.root,
        stdin=line,
        env={"PATH": f"{PROGRAMS}:/usr/bin:/bin", "HOME": str(cluster.work)},
        timeout=800,
    )
    assert (cluster.work / "second.txt").read_text() == 2 * cluster.run("sh", "-c", WHERE).stdout


@pytest.mark.timeout(900)
def test_every_step_runs_in_a_guest(cluster):
    cluster.write("Snakefile", SNAKEFILE)
    (line,) = (line for line in from_the_guide("sh").splitlines() if "snakemake" in line)
    run(cluster, f"{line} {BRISK}")
    assert_all_ran_in_guests(cluster, (cluster.work / "second.txt").read_text().split(), 2)
