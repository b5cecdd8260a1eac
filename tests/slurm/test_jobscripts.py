"""Job scripts as people write them give the same output in a real guest."""

import re
from pathlib import Path

import pytest

VM = True
SCRIPTS = Path(__file__).with_name("jobscripts")
RUN = {
    "array": "row 4: 1000000 items",
    "continuations": "b,9",
    "module-conda": "reads: 2 distinct",
    "mpi-srun": "1000",
    "trailing-comments": "comments ignored",
}


def submit(cluster, name, *options):
    cluster.work = cluster.folder(name)
    script = cluster.write("job.sbatch", (SCRIPTS / f"{name}.sbatch").read_bytes())
    return cluster.work, cluster.submit(*options, script)


def results(cluster, folder, job_id):
    """Every file that the job left, without what varies between runs: job ids and `time`."""
    cluster.wait(job_id)
    assert {record["JobState"] for record in cluster.records(job_id)} == {"COMPLETED"}
    return {
        re.sub(rf"(?<![\d_]){job_id}(?!\d)", "ID", file.name): re.sub(
            r"\d+m[\d.]+s", "T", file.read_text()
        )
        for file in folder.iterdir()
    }


@pytest.mark.parametrize("name", RUN)
@pytest.mark.slow
def test_the_output_is_the_same_in_a_guest(cluster, name):
    native, guest = submit(cluster, name), submit(cluster, name, "--tee=confidential")
    expected = results(cluster, *native)
    assert any(RUN[name] in text for text in expected.values())
    assert results(cluster, *guest) == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("hetjob", "heterogeneous"), ("crlf", "DOS line breaks")]
)
def test_what_cannot_run_is_refused_with_its_cause(cluster, name, cause):
    script = cluster.write("job.sbatch", (SCRIPTS / f"{name}.sbatch").read_bytes())
    assert cause in cluster.refusal("--tee=confidential", script)
    assert cause in cluster.refusal("--test-only", "--tee=confidential", script)


def test_a_nested_submission_runs_at_its_parents_level(cluster):
    parent = cluster.wait(submit(cluster, "nested-submit", "--tee=restricted")[1])
    child = cluster.wait(re.search(r"batch job (\d+)", parent.output)[1])
    assert child.fields["Partition"] == "snp"
    outputs = sorted(cluster.work.glob("slurm-*_*.out"))
    assert [file.read_text() for file in outputs] == ["red\n", "green\n"]
