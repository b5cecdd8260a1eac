"""A small study through real sbatch and real guests. slow_study.py has the hostile hosts."""

import hashlib
import json
import os
import re
import shutil

import pytest

import study as people
from cluster import ROOT, USER, assert_refused
from sealing import Laptop, holders

VM = True
MARKERS = {task: os.urandom(12).hex() for task in (1, 3)}
FIRST = """#SBATCH --array=1-3:2
env | grep SLURM_ARRAY_TASK | sort
tr a-f A-F <"/data/my cohort/$SLURM_ARRAY_TASK_ID" >upper
ln -s "/data/my cohort/large" large
touch "/tmp/$(cat upper)"
"""
SECOND = """cd /data
cat first/*/upper | sha256sum; md5sum <first/3/large; ls -d first/* ref/*
ls /sys/block/vd*/holders | grep -c dm-
echo "$PWD" >/output/intermediate; touch first/1/new || ls "my cohort"
"""


@pytest.fixture(scope="module")
def study(module_cluster):
    """Its first step has kept one of its two tasks' outputs."""
    with people.started(module_cluster) as made:
        made.large = os.urandom(1 << 20 | 1)
        made.seal_data("my cohort", {**MARKERS, "large": made.large})
        made.seal_data("ref", {"genome": "ACGT"}, "--public")
        made.seal("first", FIRST, "--data=study/my cohort", "--keep")
        made.seal("second", SECOND, "--data", "study/first", "study/ref")
        made.approve("first")
        made.approve("second")
        made.folder = made.upload()
        job = module_cluster.batch("--array=3", made.folder / "first/job.sbatch")
        assert job.state == "COMPLETED"
        made.download()
        yield made


def test_a_chain_waits_for_every_task_and_nothing_leaks(module_cluster, study):
    cluster, analyst = module_cluster, study.analyst
    first, second = (study.folder / name / "job.sbatch" for name in ("first", "second"))
    assert_refused(cluster.batch(second), "run its tasks 1 first")
    part = analyst.unseal("study/first", code=78)
    assert "missing tasks: 1;" in analyst.said
    assert [path.name for path in part.iterdir()] == ["3"]

    kept = (study.folder / "first/tasks/3/kept.img").read_bytes()
    array = cluster.submit(first)
    assert cluster.batch(f"--dependency=afterok:{array}", second).state == "FAILED"
    assert "an earlier run succeeded" in (cluster.work / f"slurm-{array}_3.out").read_text()
    assert (study.folder / "first/tasks/3/kept.img").read_bytes() == kept
    study.download()
    result = analyst.unseal("study/second", code=1)
    upper = "".join(MARKERS.values()).upper().encode()
    digests = [hashlib.sha256(upper).hexdigest(), hashlib.md5(study.large).hexdigest()]
    said = [word for word in (result / "stdout").read_text().split() if word != "-"]
    # Only the root's two devices read a disk of the host's with no buffer between.
    assert said == [*digests, "first/1", "first/3", "ref/genome", "2"]
    assert sorted(path.name for path in result.iterdir()) == ["stderr", "stdout"]
    assert "no file came back" in analyst.said
    assert re.search("Read-only.*No such file", (result / "stderr").read_text(), re.S)
    assert (study.owner.unseal("study/second", code=1) / "stdout").read_text().startswith(said[0])

    logs = analyst.unseal("study/first")
    assert sorted(path.name for path in (logs / "1").iterdir()) == ["stderr", "stdout"]
    values = re.findall(r"SLURM_ARRAY_TASK_(\w+)=(\d+)", (logs / "3/stdout").read_text())
    assert dict(values) == {"COUNT": "2", "ID": "3", "MAX": "3", "MIN": "1", "STEP": "2"}
    markers = [*MARKERS.values(), *map(str.upper, MARKERS.values())]
    assert not any(marker in analyst.said for marker in markers)
    assert any(holders([study.owner.folder], markers))
    assert list(holders([cluster.base, analyst.folder], markers)) == []


def test_the_audit_shows_each_job_s_data_sets(module_cluster, study):
    """The administrator's job, since an audit looks in no other user's moved home."""
    job = module_cluster.submit(study.folder / "second/job.sbatch", admin=True)
    module_cluster.wait(job)
    said = module_cluster.teesched("audit", "--json", check=False).stdout
    [found] = (each for each in json.loads(said)["jobs"] if each["job_id"] == job)
    sets = [(each["name"], each["public"]) for each in found["data_sets"]]
    assert sets == [("first", False), ("ref", True), ("my cohort", False)]
    shown = f"\N{RIGHT DOUBLE QUOTATION MARK} ({found['data_sets'][2]['id']:.16}): cannot verify"
    assert f"my cohort{shown}" in module_cluster.teesched("audit", check=False).stdout


def test_one_task_s_result_cannot_pass_for_another_s(study):
    copy = shutil.copytree(study.folder / "first", study.analyst.new_name())
    shutil.rmtree(copy / "tasks/1", ignore_errors=True)
    (copy / "tasks/3").rename(copy / "tasks/1")
    assert "task 1: it is another task's" in study.analyst.rejection(copy)
    for signature in copy.glob("tasks/1/*.json"):
        signature.write_text(signature.read_text().replace('"task":3', '"task":1'))
    assert "guest did not sign it" in study.analyst.rejection(copy)


def test_sbatch_takes_only_the_tasks_that_were_sealed(module_cluster, study):
    script = study.folder / "first/job.sbatch"
    assert "has no task 2" in module_cluster.refusal("--array=1-3", script)
    plain = module_cluster.write("plain", script.read_text().replace("#SBATCH --array", "#"))
    assert "give --array=1,3" in module_cluster.refusal(plain)


def test_the_owner_sees_who_ran_what_on_which_data(study):
    log = map(json.loads, (study.owner.folder / "keys/log.jsonl").read_text().splitlines())
    entry = next(entry for entry in log if entry["event"] == "released")
    said = entry["name"], entry["job"], entry["task"], entry["data"][0]["name"]
    assert said == ("analyst", "first", 3, "my cohort")
    release = json.loads(study.broker("list", "--json"))["releases"][0]
    assert (release["job"], release["task"], release["emulated"]) == ("first", 3, True)


def test_a_stored_study_still_serves_and_opens(cluster):
    """Its set has `file`, and its one task kept that text reversed."""
    owner, data = Laptop(cluster), ROOT / "tests/sealed/data"
    with owner.scratch:
        shutil.copytree(data / "study-3", owner.folder / "study")
        shutil.copytree(data / "study-3/data-sets", owner.keys / "data-sets")
        shutil.copy(data / "keys-1.json", owner.keys / "keys.json")
        # Only the record of the data set now makes this job the user's to open.
        owner.write("study/step/manifest.sig", "")
        for path in owner.folder.rglob("*"):
            os.chown(path, USER.pw_uid, USER.pw_gid, follow_symlinks=False)
        assert (owner.unseal("study/step") / "7/stdout").read_text() == "out\n"
        with owner.broker("study/broker") as owner.url:
            options = ["--data", "study/cohort", "study/step", "-o", "study/next"]
            owner.seal("cat /data/cohort/file /data/step/7/reversed", *options)
            people.copy(owner.folder, cluster.work, USER)
            assert cluster.batch("study/next/job.sbatch").state == "COMPLETED"
        assert (
            owner.unseal(cluster.work / "study/next") / "stdout"
        ).read_text() == "content\ntnetnoc\n"
