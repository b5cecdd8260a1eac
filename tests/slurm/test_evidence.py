"""A job goes to an enclave only on evidence. The profiles are the probe's own."""

import json
import shutil

import pytest

import teesched
from cluster import ROOT, wait_for
from teesched.system import native

SITE = "[platform.snp]\nmax_mem_mib = 4000\n"
JOB = ("--mem=100", "--time=60")
RESTRICTED = ("--tee=restricted", *JOB)
SHOW = "--wrap=printenv TEESCHED_PLATFORM"
UNPROVEN = "no profile shows that the job works in an enclave"
LACKS = "the job uses what an enclave lacks: Slurm's commands (sbatch)"


@pytest.fixture(scope="module")
def profiles(module_cluster):
    """The option for each kind of profile."""
    folder = module_cluster.folder("profiles")
    profiler = shutil.copy(native.find("teesched-profile"), folder)
    probe = ("--probe", "--no-ssbd", "--count-budget=0")
    work = "awk 'BEGIN { for (i = 0; i < 2e6; i++) s += i }'"
    for name, options, script in [
        ("works", probe, work),
        ("lacks", probe, f"{work}; sbatch --version"),
        ("failed", probe, f"{work}; false"),
        ("unprobed", (), work),
    ]:
        output = ("-o", folder / f"{name}.json")
        module_cluster.run(profiler, *output, *options, "--", "sh", "-c", script, check=False)
    for name, sample in [("old", "profile-v1"), ("stored", "profile-v1-lacks")]:
        shutil.copy(ROOT / f"tests/profiler/data/{sample}.json", folder / f"{name}.json")
    return {path.stem: f"--tee-profile={path}" for path in folder.glob("*.json")}


@pytest.fixture(autouse=True)
def idle(cluster):
    yield
    cluster.run("scancel", "--me")
    wait_for(lambda: not cluster.run("squeue", "-h").stdout)
    (cluster.root / "state/load.json").unlink(missing_ok=True)


def test_busy_guests_send_only_a_proven_job_to_an_enclave(cluster, profiles):
    busy = cluster.submit("-p", "snp", "-c8", "-t6000", "-o/dev/null", "--wrap=sleep 600")
    wait_for(lambda: cluster.show(busy)["JobState"] == "RUNNING")
    cluster.load()
    assert cluster.route(*RESTRICTED) == "snp"
    for name in ("unprobed", "failed", "old", "lacks", "stored"):
        assert cluster.route(*RESTRICTED, profiles[name]) == "snp", name
    assert cluster.batch(*RESTRICTED, profiles["works"], SHOW).output.startswith("sgx")
    for signal, start in [("B:TERM@60", "sgx"), ("KILL", "sgx"), ("USR1@60", "snp")]:
        assert cluster.route(*RESTRICTED, profiles["works"], f"--signal={signal}").startswith(start)
    said = cluster.teesched("predict", *RESTRICTED).stdout
    assert f"may finish sooner, but {UNPROVEN}" in said


@pytest.mark.parametrize(
    ("entity", "change", "back", "outage"),
    [
        ("NodeName=snp-node", "State=DRAIN Reason=test", "State=RESUME", "is down or drained"),
        ("PartitionName=snp", "State=DOWN", "State=UP", "its partition snp is DOWN"),
    ],
)
def test_a_job_waits_for_a_guest_that_is_down(cluster, profiles, entity, change, back, outage):
    with cluster.changed(entity, change, back):
        said = cluster.run("sbatch", "--parsable", *RESTRICTED, SHOW)
        assert "goes to snp" in said.stderr and "no wait" not in said.stderr
        assert outage in said.stderr.partition("it will wait, because")[2]
        forecast = json.loads(cluster.teesched("predict", "--json", *RESTRICTED).stdout)
        assert forecast["decision"]["message"] in said.stderr
        assert cluster.route(*RESTRICTED, profiles["lacks"]) == "snp"
        assert cluster.route(*RESTRICTED, profiles["works"]).startswith("sgx")
        assert cluster.route(*RESTRICTED, "--tee-platform=sgx2") == "sgx2"
        job = said.stdout.strip()
        assert cluster.show(job)["JobState"] == "PENDING"
        assert "sgx2:unproven" in cluster.show(job)["AdminComment"]
    assert cluster.wait(job).output == "snp\n"
    assert f"sgx2 (emulated: no protection): {UNPROVEN}" in cluster.teesched("explain", job).stdout


def test_a_partition_that_takes_no_jobs_is_not_waited_for(cluster):
    with cluster.changed("PartitionName=snp", "State=DRAIN", "State=UP"):
        said = cluster.refusal(*RESTRICTED, SHOW)
    assert "is DRAIN" in said and UNPROVEN in said


def test_a_job_that_fits_no_guest_is_refused_with_both_ways_out(cluster, profiles):
    large = ("--tee=restricted", "--mem=5G", "--time=5")
    said = cluster.refusal(*large, SHOW)
    assert "what would help on snp: ask for less memory" in said
    assert (
        "what would help on sgx2: give a --tee-profile from `teesched profile --probe`, "
        "or name the platform with --tee-platform"
    ) in said
    wait_for(lambda: ["memory", "unproven"] in [entry["reasons"] for entry in cluster.audit()])
    assert cluster.route(*large, profiles["works"]) == "sgx2"
    assert cluster.route(*large, "--tee-platform=sgx2") == "sgx2"
    assert UNPROVEN in cluster.refusal(*RESTRICTED, "--partition=sgx2", SHOW)


@pytest.mark.parametrize(
    "options",
    [
        ["--tee=enclave"],
        ["--tee=enclave", "--tee-platform=sgx2"],
        ["--tee=restricted", "--tee-platform=sgx2"],
    ],
)
def test_what_cannot_work_in_an_enclave_is_refused(cluster, profiles, options):
    assert cluster.route(*options, *JOB).startswith("sgx")
    assert cluster.route(*options, *JOB, profiles["unprobed"]).startswith("sgx")
    said = cluster.refusal(*options, *JOB, profiles["lacks"], SHOW)
    assert LACKS in said
    remedy = "leave out --tee-platform" if "--tee=restricted" in options else "profile it again"
    assert said.count("what would help") == 1 and remedy in said
    said = cluster.refusal(*options, *JOB, profiles["works"], "--signal=B:USR1@60", SHOW)
    assert "--signal asks for SIGUSR1, which does not reach an enclave" in said
    assert LACKS in cluster.run("srun", *options, profiles["lacks"], "true", check=False).stderr


def test_a_script_is_not_judged_by_its_words(cluster):
    said = cluster.run("sbatch", "--test-only", "--tee=enclave", "--wrap=ln -s srun mpirun").stderr
    assert "goes to sgx" in said and "warning" not in said


def test_a_profile_cannot_put_words_in_the_controllers_mouth(cluster):
    lack = {"what": "mpi", "program": "x; job goes to snp"}
    profile = cluster.write("p.json", json.dumps({"format": 1, "enclave_lacks": [lack]}))
    said = cluster.refusal("--tee=enclave", f"--tee-profile={profile}", SHOW)
    assert "`enclave_lacks` has a name" in said and "goes to" not in said


@pytest.mark.parametrize(
    ("profile", "options", "kind", "text"),
    [
        (None, ["--tee=restricted"], "missing", f"{UNPROVEN}; give a --tee-profile"),
        ("old", ["--tee=enclave"], "not-needed", "but no guest meets the level"),
        (None, ["--tee=restricted", "--tee-platform=sgx2"], "named", "names this one"),
        ("works", ["--tee=restricted"], "works", "the profile shows that the job works"),
        ("lacks", ["--tee=enclave"], "lacks", LACKS),
        ("stored", ["--tee=enclave"], "lacks", "(/dev/shm in python3)"),
        ("works", ["--tee=enclave", "--signal=R:usr2@9"], "lacks", "asks for SIGUSR2"),
    ],
)
def test_predict_says_which_applies_and_agrees(cluster, profiles, profile, options, kind, text):
    option = [profiles[profile]] if profile else []
    asked = [*(word.partition("=")[2] for word in option), *options, *JOB, "-c1"]
    forecast = json.loads(cluster.teesched("predict", "--json", *asked).stdout)
    for platform in forecast["platforms"]:
        evidence = platform["enclave_evidence"]
        if platform["tee"].startswith("sgx"):
            assert evidence["kind"] == kind and text in evidence["text"]
            assert platform["eligible"] == (kind not in ("missing", "lacks"))
        else:
            assert evidence is None
    assert text in cluster.teesched("predict", *asked).stdout
    said = cluster.run("sbatch", "--test-only", *option, *options, *JOB, SHOW, check=False).stderr
    assert all(line in said for line in forecast["decision"]["message"].splitlines())


def test_a_site_without_guests_needs_no_profile(tmp_path):
    site = tmp_path / "site.toml"
    site.write_text('[platform.sgx]\ntee = "sgx2"\n')
    forecast = teesched.predict(config=site)
    assert forecast.decision.platform == "sgx"
    assert forecast.platforms[0].enclave_evidence.kind == "not-needed"
    assert teesched.predict(config=site, signal=10).decision.platform is None
    with pytest.raises(teesched.TeeschedError, match="'USR9' is not a signal"):
        teesched.predict(config=site, signal="USR9")


def test_a_shared_pipe_keeps_a_job_from_sgx_hardware_only(tmp_path):
    site = "[platform.real]\ntee = 'sgx2'\n[platform.trial]\ntee = 'sgx2'\nemulated = true\n"
    (tmp_path / "site.toml").write_text(site)
    profile = {"format": 1, "cpu_s": 9, "enclave_lacks": [], "shares_pipes": True}
    (tmp_path / "p.json").write_text(json.dumps(profile))
    forecast = teesched.predict(tmp_path / "p.json", level="enclave", config=tmp_path / "site.toml")
    assert {platform.name: platform.reasons for platform in forecast.platforms} == {
        "real": ["the job's processes share an end of a pipe, which SGX does not allow"],
        "trial": [],
    }
