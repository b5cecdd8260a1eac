"""What the controller makes of a request."""

import json
import math

import pytest

from cluster import edited, wait_for
from teesched._core import read_comment
from teesched.slurm.scontrol import minutes

SITE = """
[platform.sev]
mem_overhead_mib = 100
max_time_min = 600
default_time_min = 30

[platform.small]
tee = "sev"
launcher = "command"
command = ["env"]
emulated = true
max_cpus = 1
max_mem_mib = 2000
allow_accounts = ["lab"]

[platform.occlum]
tee = "sgx2"
runtime = "occlum"
launcher = "command"
command = ["env"]
emulated = true

[platform.own]
command = ["env"]
provides = ["encrypted-memory"]
emulated = true
"""
SEV = ("--tee=confidential", "--tee-platform=sev")
PLATFORM = ("printenv", "TEESCHED_PLATFORM")


def held(cluster, *options, **more):
    """Returns the job's fields and its decision."""
    fields = cluster.show(cluster.submit("--hold", *options, "--wrap", "true", **more))
    summary = read_comment(fields["AdminComment"])
    entry = wait_for(lambda: [e for e in cluster.audit() if e["id"] == summary["id"]])[0]
    return fields, entry["decision"]


def test_a_confidential_job_runs_in_a_vm_platform_and_says_so_in_one_line(cluster):
    result = cluster.run("sbatch", "--tee=confidential", "--wrap", " ".join(PLATFORM))
    job = cluster.wait(result.stdout.removeprefix("Submitted batch job ").strip())
    assert job.output.strip() == job.fields["Partition"] in ("sev", "snp")
    (line,) = result.stderr.splitlines()
    assert "emulated" in line


def test_an_enclave_job_goes_to_an_sgx_node(cluster):
    assert cluster.run("srun", "--tee=enclave", "--mem=32M", *PLATFORM).stdout.startswith("sgx")


def test_salloc_protects_its_steps_and_warns_of_the_rest(cluster):
    result = cluster.run("salloc", "--tee=restricted", "srun", *PLATFORM)
    assert result.stdout == "snp\n"
    assert "only srun steps are protected" in result.stderr
    assert "only srun" not in cluster.run("srun", "--tee=restricted", "true").stderr


def test_a_refusal_gives_each_platforms_reason_and_a_way_out(cluster):
    large = ("--mem=128G", "-c8", "--tee-max-slowdown=1.2")
    message = cluster.refusal("--tee=enclave", *large, "--wrap", "true")
    assert "sev (emulated: no protection): does not provide" in message
    assert "sgx1 (emulated: no protection): predicted slowdown" in message
    assert "what would help" in message


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_an_unknown_level_is_answered_with_the_valid_ones(cluster, command):
    job = ["--wrap=true"] if command == "sbatch" else ["true"]
    result = cluster.run(command, "--tee=confidental", *job, check=False)
    assert result.returncode != 0
    assert "did you mean `confidential`" in result.stderr
    assert "confidential, enclave, none, restricted" in result.stderr


@pytest.mark.parametrize("options", [[], ["--tee=none"], ["--tee=none", "--tee-profile=absent"]])
def test_an_untagged_job_is_left_as_it_was(cluster, options):
    script = cluster.write("job.sh", '#!/bin/sh\necho "${TEESCHED_PLATFORM-bare}"; cat "$0"\n')
    result = cluster.run("sbatch", "--parsable", "-t7", "--mem=77", *options, script)
    job = cluster.wait(result.stdout.strip())
    assert result.stderr == ""
    assert job.output == "bare\n" + script.read_text()
    asked = {"Partition": "normal", "TimeLimit": "00:07:00", "MinMemoryNode": "77M"}
    assert asked.items() <= job.fields.items()
    assert not job.fields.get("AdminComment")


def test_time_is_raised_by_the_upper_end_plus_start_up(cluster):
    fields, decision = held(cluster, *SEV, "--time=100", "--time-min=50")
    for field, native in (("TimeLimit", 100), ("TimeMin", 50)):
        raised = math.ceil(native * decision["high"] + decision["startup_s"] / 60)
        assert minutes(fields[field]) == raised > native


def test_time_is_capped_and_refused_only_when_the_expected_time_cannot_fit(cluster):
    _, decision = held(cluster, *SEV, "--time=500")
    fits = int(590 / decision["slowdown"])
    assert held(cluster, *SEV, f"--time={fits}")[0]["TimeLimit"] == "10:00:00"
    assert held(cluster, *SEV, "--time=0")[0]["TimeLimit"] == "10:00:00"
    assert held(cluster, *SEV, "--time=600", "--tee-keep-time")[0]["TimeLimit"] == "10:00:00"
    assert "over its limit of 10:00:00" in cluster.refusal(*SEV, "--time=600", "--wrap=true")


@pytest.mark.parametrize(
    ("options", "field", "value"),
    [
        (["--mem=400"], "MinMemoryNode", "500M"),
        (["--mem-per-cpu=100", "-n2", "-c2"], "MinMemoryCPU", "125M"),
        (["--mem-per-cpu=100", "--ntasks-per-node=2"], "MinMemoryCPU", "150M"),
        (["--mem=0"], "MinMemoryNode", "0"),
    ],
)
def test_memory_gains_the_overhead(cluster, options, field, value):
    assert held(cluster, *SEV, *options)[0][field] == value


def test_the_platforms_defaults_apply_and_the_message_says_so(cluster):
    message = cluster.run("sbatch", "--test-only", *SEV, "--wrap=true").stderr
    assert message.count("from the platform's default") == 2
    assert "memory 612M" in message


def test_a_users_partition_and_constraint_are_honoured_where_they_fit(cluster):
    assert held(cluster, "--tee=confidential", "-p", "normal,snp")[0]["Partition"] == "snp"
    for constraint in ("snp", "plain|snp"):
        fields, _ = held(cluster, "--tee=confidential", "-p", "sev,snp", "-C", constraint)
        assert (fields["Partition"], fields["Features"]) == ("snp", "snp")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["-p", "sgx1", "--tee-platform=sev"], "--partition leaves out"),
        (["--tee-platform=sev", "--prefer=plain"], "--prefer would replace"),
        (["--tee-platform=sev", "-C", "[plain*1&sev*1]"], "--constraint does not ensure"),
        (["--tee-platform=own", "--nodes=2"], "cannot protect the traffic between nodes"),
        (["-n1", ":", "-n1"], "heterogeneous"),
        (["--tee-record=sample"], "cannot record a profile"),
        (["--tee-platform=svn"], 'unknown platform "svn"'),
        (["--tee-platform=own"], "has no model"),
        (["--tee-platform=small"], "not open to this user"),
        (["--tee-platform=small", "-A", "lab", "-c2"], "2 CPUs are over its limit of 1"),
        (["--tee-platform=small", "-A", "lab", "--mem=2000"], "over its limit of 2000 MiB"),
        (["--tee=restricted", "--tee-platform=sev"], "does not provide memory-integrity"),
        (["--tee-max-slowdown=fast"], '"fast" is not a slowdown'),
        (["--tee-max-slowdown=nan"], "is not a slowdown"),
        (["--tee-max-slowdown=1,500"], "is not a slowdown"),
        (["--tee="], "unknown level"),
    ],
)
def test_what_cannot_be_protected_is_refused_with_the_reason(cluster, options, reason):
    script = cluster.write("job.sh", "#!/bin/sh\ntrue\n")
    assert reason in cluster.refusal("--tee=confidential", *options, script)


@pytest.mark.parametrize("option", ["--gres=gpu:1", "--gpus=1", "--gpus-per-task=a100:1"])
def test_a_gpu_is_refused(cluster, option):
    with edited(cluster.layout.slurm_conf, lambda c: c.replace("GresTypes=", "GresTypes=gpu,")):
        assert "asks for a GPU" in cluster.refusal(*SEV, "-n1", option, "--wrap=true")
        none = cluster.run(
            "sbatch", "--test-only", *SEV, "--gres=gpu:0", "--wrap=true", check=False
        )
    assert "job goes to sev" in none.stderr


def test_a_tag_on_a_later_component_refuses_the_whole_job(cluster):
    script = cluster.write("job.sh", "#!/bin/sh\ntrue\n")
    assert "heterogeneous" in cluster.refusal("-n1", ":", "--tee=confidential", script)


def profile(cluster, **values):
    usual = {"format": 1, "elapsed_s": 100, "cpu_s": 100, "peak_resident_mib": 20, "forks": 0}
    return "--tee-profile=" + str(cluster.write("p.json", json.dumps(usual | values)))


def test_a_profile_changes_the_cost_but_never_the_level(cluster):
    claims = profile(cluster, level="none", syscalls=10**8)
    _, guessed = held(cluster, "--tee=enclave", "--tee-platform=sgx2")
    _, profiled = held(cluster, "--tee=enclave", "--tee-platform=sgx2", claims)
    assert (profiled["tier"], profiled["level"]) == ("profile", "enclave")
    assert profiled["slowdown"] > guessed["slowdown"]


def test_a_named_profile_comes_from_the_users_data_directory(cluster):
    folder = cluster.work / "teesched" / "profiles"
    folder.mkdir(parents=True)
    profile(cluster)
    (cluster.work / "p.json").rename(folder / "align.json")
    own = {"XDG_DATA_HOME": str(cluster.work)}
    assert held(cluster, *SEV, "--tee-profile=align", env=own)[1]["tier"] == "profile"


def test_a_job_that_forks_is_not_routed_to_a_runtime_that_cannot(cluster):
    options = ("--tee=enclave", "--partition=occlum")
    assert held(cluster, *options, profile(cluster))[1]["platform"] == "occlum"
    assert "shows forks" in cluster.refusal(*options, profile(cluster, forks=3), "--wrap=true")
    assert "cannot fork" in cluster.refusal(*options, "--wrap=true")


def test_without_a_time_the_platform_is_chosen_for_the_default_and_not_the_sample(cluster):
    brief = profile(cluster, elapsed_s=0.5, cpu_s=0.5, syscalls=5000)
    assert cluster.route("--tee=restricted", brief) == cluster.route(
        "--tee=restricted", brief, "-t60"
    )
    assert cluster.route("--tee=restricted", brief) == "snp"
