"""Broken files cost untagged jobs nothing, and drain no node."""

import json
import os
from contextlib import contextmanager

import pytest

from cluster import IN_CGROUPS, ROOT, assert_refused, edited, started, wait_for

SHOW = 'echo "${TEESCHED_PLATFORM-bare}"'
TAG = "--tee=restricted"


def huge(path):
    os.truncate(path, 8 << 30)


def truncated(path):
    os.truncate(path, path.read_text().rindex('"'))


def pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {"missing": os.unlink, "truncated": truncated, "huge": huge, "pipe": pipe}
damages = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@contextmanager
def damaged(path, damage):
    good = path.read_bytes()
    damage(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        path.write_bytes(good)


def outputs(cluster):
    jobs = [cluster.submit(*options, "--wrap", SHOW) for options in ([], [TAG])]
    return [cluster.wait(job).output.strip() for job in jobs]


def model_in_use(cluster):
    comment = cluster.show(cluster.submit("--hold", TAG, "--wrap=true"))["AdminComment"]
    return comment.split("model=")[1].split()[0]


def log(cluster):
    return (cluster.layout.log / "slurmctld.log").read_text()


def test_a_changed_site_file_is_picked_up_without_a_restart(cluster):
    level = '\n[level.clinical]\nneeds = ["memory-integrity"]\nmax_slowdown = 1.0\n'
    with edited(cluster.layout.site_file, lambda text: text + level):
        assert "the site's ceiling of 1x" in cluster.refusal("--tee=clinical", "--wrap=true")
    assert outputs(cluster) == ["bare", "snp"]


@damages
def test_a_damaged_site_file_leaves_the_last_good_one(cluster, damage):
    assert outputs(cluster) == ["bare", "snp"]
    before = log(cluster).count("keeping the last good one")
    with damaged(cluster.layout.site_file, damage):
        assert outputs(cluster) == ["bare", "snp"]
    assert log(cluster).count("keeping the last good one") == before + 1


def test_the_last_good_site_file_outlives_a_restart_and_the_typo_is_logged(cluster):
    assert outputs(cluster) == ["bare", "snp"]
    with edited(cluster.layout.site_file, lambda text: text.replace("emulated", "emulted")):
        cluster.restart_controller()
        assert outputs(cluster) == ["bare", "snp"]
    assert "unknown key `emulted` (did you mean `emulated`?)" in log(cluster)


def test_a_site_file_that_users_can_write_is_not_read(cluster):
    assert outputs(cluster) == ["bare", "snp"]
    site = cluster.layout.site_file
    site.chmod(0o666)
    with edited(site, lambda text: text + '\n[level.planted]\nneeds = ["small-tcb"]\n'):
        assert "unknown level" in cluster.refusal("--tee=planted", "--wrap=true")
    site.chmod(0o644)
    assert "other users can write to it" in log(cluster)


def forget_the_site_file(cluster):
    cluster.layout.site_file.unlink()
    for folder in ("controller/teesched", "node"):
        (cluster.layout.run / folder / "teesched.toml.good").unlink()
    cluster.restart_controller()


def test_the_last_good_site_file_is_kept_from_the_start():
    with started() as cluster, damaged(cluster.layout.site_file, truncated):
        assert outputs(cluster) == ["bare", "snp"]


def test_minimums_that_have_never_been_readable_fail_every_job():
    with started() as cluster:
        queued, text = (
            cluster.submit("--hold", "--wrap", SHOW),
            cluster.layout.site_file.read_text(),
        )
        forget_the_site_file(cluster)
        cluster.layout.site_file.write_text(f'{text}[[minimum]]\nlevel="enclave"\naccounts=["a "]')
        assert "can never match" in cluster.refusal("--wrap", SHOW)
        assert_refused(cluster.release(queued), "cannot read the site's minimum levels")


def test_with_no_site_file_ever_only_tagged_jobs_are_refused():
    with started() as cluster:
        forget_the_site_file(cluster)
        assert cluster.batch("--wrap", SHOW).output == "bare\n"
        assert "teesched.toml: No such file" in cluster.refusal(TAG, "--wrap", SHOW)


@damages
def test_a_damaged_model_leaves_the_last_good_one(cluster, damage):
    live = cluster.root / "state" / "model.json"
    model = json.loads((ROOT / "models" / "model.json").read_text())
    live.write_text(json.dumps(model | {"version": damage.__name__}))
    assert model_in_use(cluster) == damage.__name__
    with damaged(live, damage):
        assert model_in_use(cluster) == damage.__name__
        if damage is truncated:
            cluster.restart_controller()
            assert model_in_use(cluster) == damage.__name__
            assert outputs(cluster) == ["bare", "snp"]


@damages
def test_a_damaged_profile_refuses_only_a_tagged_job(cluster, damage):
    profile = cluster.write("sample.json", '{"format": 1, "elapsed_s": 1}')
    damage(profile)
    options = (f"--tee-profile={profile}", "--wrap", SHOW)
    assert f"{profile}" in cluster.refusal(TAG, *options)
    assert cluster.batch(*options).output == "bare\n"


def test_a_node_that_cannot_keep_verdicts_runs_untagged_jobs_only(cluster):
    with cluster.keeping_no_verdicts():
        plain, tagged = outputs(cluster)
    assert plain == "bare"
    assert "no record of the job's decision" in tagged


def test_a_missing_launcher_fails_the_job(cluster):
    launcher = cluster.layout.lib / "teesched-launch"
    with damaged(launcher, os.unlink):
        job = cluster.batch(TAG, "--wrap", SHOW)
    launcher.chmod(0o755)
    assert job.exit_code == 78
    assert "cannot run" in job.output


def test_a_blocked_audit_log_does_not_block_the_controller(cluster):
    audit = cluster.layout.log / "audit.jsonl"
    outputs(cluster)
    with damaged(audit, pipe):
        for _ in range(3):
            cluster.submit("--hold", TAG, "--wrap=true", timeout=9)
        reader = os.open(audit, os.O_RDWR)
        lines = bytearray()
        wait_for(lambda: lines.extend(os.read(reader, 1 << 16)) or lines.count(b"\n") == 3)
        os.close(reader)


def test_an_audit_line_that_cannot_be_written_goes_to_slurms_log(cluster):
    with edited(cluster.layout.site_file, lambda text: text.replace("log/audit", "absent/audit")):
        job = cluster.submit("--hold", TAG, "--wrap=true")
    decision = cluster.show(job)["AdminComment"].split()[1].removeprefix("id=")
    wait_for(lambda: f'unwritten: {{"format":1,"id":"{decision}"' in log(cluster))


@pytest.mark.skipif(IN_CGROUPS, reason="job_container/tmpfs cannot run without that prolog")
def test_without_a_prolog_at_allocation_tagged_jobs_are_refused(cluster):
    with edited(cluster.layout.slurm_conf, lambda text: text.replace("PrologFlags=Alloc", "")):
        cluster.restart_controller()
        assert "PrologFlags=Alloc" in cluster.refusal(TAG, "--wrap=true")
    cluster.restart_controller()
