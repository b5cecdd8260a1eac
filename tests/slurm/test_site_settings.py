"""Tagged jobs under settings that production clusters have."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from cluster import edited, started, wait_for
from teesched import slurm

CONF = """
MaxMemPerCPU=4000
DefMemPerCPU=3000
LaunchParameters=use_interactive_step
"""
SEV = ("--tee=confidential", "--tee-platform=sev")
FULL = "--mem-per-cpu=4000"
SHOW = "echo $SLURM_MEM_PER_CPU/$SLURM_MEM_PER_NODE"


def held(cluster, *options):
    return cluster.show(cluster.submit("--hold", *SEV, *options, "--wrap=true"))


@pytest.mark.parametrize("options", [["-c2"], ["-c1", "-n1"], []])
def test_at_the_most_memory_for_each_cpu_a_command_runs_once(cluster, options):
    assert cluster.run("srun", *SEV, *options, FULL, "sh", "-c", SHOW).stdout == "4000/\n"


@pytest.mark.parametrize("command", [["srun", "-c1"], ["salloc"]])
def test_a_job_whose_tasks_would_multiply_is_refused(cluster, command):
    refused = cluster.run(*command, *SEV, FULL, "true", check=False)
    assert refused.returncode != 0
    assert "add --ntasks=1" in refused.stderr


@pytest.mark.slow
def test_the_overhead_costs_at_most_one_cpu(cluster):
    tasks = f"{SHOW}; echo $SLURM_TASKS_PER_NODE; srun echo task"
    for options in (["-n4"], ["-c1"], ["--ntasks-per-node=3", "-c2"], []):
        native = cluster.batch(*options, FULL, "--wrap", tasks)
        tagged = cluster.batch(*SEV, *options, FULL, "--wrap", tasks)
        assert tagged.output == native.output
        assert int(tagged.fields["NumCPUs"]) - int(native.fields["NumCPUs"]) in (0, 1)
    assert "over its limit of 32000 MiB" in cluster.refusal(*SEV, "-c8", FULL, "--wrap=true")


def test_the_clusters_default_memory_is_kept(cluster):
    assert cluster.batch(*SEV, "-c8", "--wrap=printenv SLURM_MEM_PER_NODE").output == "24000\n"


@pytest.mark.parametrize(("platform", "option"), [("sev", "--exclusive"), ("sgx2", "-c8")])
def test_a_default_of_all_the_memory_leaves_room_for_the_overhead(cluster, platform, option):
    default = ("default_mem_per_cpu_mib = 100", "default_mem_per_cpu_mib = 4000")
    tag = ("--tee=confidential", f"--tee-platform={platform}")
    with edited(cluster.layout.site_file, lambda text: text.replace(*default)):
        job = cluster.batch(*tag, option, "--wrap=printenv SLURM_MEM_PER_NODE")
    assert job.fields["NumCPUs"] == "8"
    assert 0.9 * 32000 < int(job.output) < 32000


@pytest.mark.parametrize("option", ["--exclusive", "--mincpus=8"])
def test_the_overhead_is_shared_by_all_the_cpus_that_a_job_gets(cluster, option):
    each = "--mem-per-cpu=3700"
    assert held(cluster, option, each)["MinMemoryCPU"] == held(cluster, "-c8", each)["MinMemoryCPU"]


@pytest.mark.parametrize(
    "options", [["-t25", "--deadline=now+28minutes"], ["--deadline=now+1hour"]]
)
def test_a_job_that_can_meet_its_deadline_runs(cluster, options):
    assert cluster.batch(*SEV, *options, "--wrap=true").state == "COMPLETED"


def test_a_job_of_unknown_length_keeps_half_of_its_time_before_a_deadline(cluster):
    job = held(cluster, "--deadline=now+41minutes")
    assert (job["TimeLimit"], job["TimeMin"]) == ("00:40:00", "00:20:00")


def test_a_job_that_cannot_is_refused(cluster):
    late = ("-t60", "--begin=now+1hour", "--deadline=now+121minutes", "--wrap=true")
    assert "--deadline leaves" in cluster.refusal(*SEV, *late)


def test_the_default_partition_is_no_preference_unless_a_platform_lives_there(cluster):
    listed = 'default_partitions = [\n    "normal",\n]'
    assert listed in cluster.layout.site_file.read_text()
    with edited(cluster.layout.site_file, lambda text: text.replace(listed, "")):
        assert cluster.route("--tee=restricted", "-p", "normal") == "snp"
    moved = ('partition = "sgx2"', 'partition = "normal"')
    with edited(cluster.layout.site_file, lambda text: text.replace(*moved)):
        works = cluster.write("p.json", '{"format": 1, "enclave_lacks": []}')
        assert cluster.route("--tee=restricted", f"--tee-profile={works}", "-p", "normal") == "sgx2"
        refused = cluster.refusal("--tee=restricted", "-p", "sgx2", "--wrap=true")
        assert "--partition leaves out" in refused
    with edited(
        cluster.layout.site_file, lambda text: text.replace(*moved).replace('"normal",', '"sgx2",')
    ):
        assert cluster.route("--tee=restricted", "-p", "sgx2") == "snp"


def test_a_level_that_needs_attestation_leaves_out_plain_sev(cluster):
    level = '\n[level.attested]\nneeds = ["encrypted-memory", "attestation"]\n'
    with edited(cluster.layout.site_file, lambda text: text + level):
        assert cluster.route("--tee=attested") == "snp"
        refused = cluster.refusal("--tee=attested", "--tee-platform=sev", "--wrap=true")
    assert "does not provide attestation" in refused


def test_a_bare_sallocs_shell_is_one_protected_step(cluster):
    shell = {"SHELL": "/bin/sh"}
    said = cluster.run("salloc", *SEV, env=shell, stdin="printenv TEESCHED_PLATFORM; exit\n")
    assert "sev" in said.stdout.split()
    assert "warning" not in said.stderr
    assert "only srun steps are protected" in cluster.run("salloc", *SEV, "true").stderr


def test_a_broadcast_program_runs(cluster):
    assert cluster.run("srun", *SEV, "--bcast", "printenv", "TEESCHED_PLATFORM").stdout == "sev\n"


def test_a_burst_buffer_is_refused(cluster):
    script = cluster.write("job.sh", "#!/bin/sh\n#BB_LUA stage\ntrue\n")
    assert "burst buffer" in cluster.refusal(*SEV, "--bb=x", "--wrap=true")
    assert cluster.batch(*SEV, script).state == "COMPLETED"
    (cluster.root / "burst_buffer.conf").write_text("Directive=BB_LUA\n")
    hooks = "job_process pools job_teardown setup data_in real_size paths pre_run post_run data_out"
    hooks += " get_status test_data_in test_data_out"
    (cluster.root / "burst_buffer.lua").write_text(
        "".join(f"function slurm_bb_{n}() return 0 end\n" for n in hooks.split())
    )
    with edited(cluster.layout.slurm_conf, lambda c: f"BurstBufferType=burst_buffer/lua\n{c}"):
        cluster.restart_controller()
        refused = cluster.refusal(*SEV, script)
    cluster.restart_controller()
    assert "burst buffer" in refused


def test_pyxis_is_refused_for_a_job_and_for_a_step(cluster):
    plugin, source = cluster.layout.lib / "pyxis.so", Path(__file__).with_name("pyxis_option.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", plugin, source], check=True)
    plugin.chmod(0o755)
    step = ("srun", "--container-image=x", "echo", "ran")
    with edited(cluster.root / "plugstack.conf", lambda text: f"required {plugin}\n{text}"):
        assert cluster.run(*step).stdout == "ran\n"
        for command in ((step[0], *SEV, *step[1:]), ("salloc", *SEV, *step)):
            refused = cluster.run(*command, check=False)
            assert (refused.stdout, "outside the TEE" in refused.stderr) == ("", True)
        cluster.settle()


def test_an_administrators_step_without_an_allocation_runs(cluster):
    step = ("srun", "--no-allocate", "--nodelist=plain", "echo", "ran")
    assert cluster.run(*step, admin=True).stdout == "ran\n"
    assert cluster.run(step[0], *SEV, *step[1:], admin=True, check=False).returncode == 78


def test_a_munged_that_hangs_holds_up_the_controller_only_once(cluster):
    folder, daemons = cluster.layout.munge.resolve(), cluster.sandbox.daemons
    files = [f"--{name}={folder}/second-{name}" for name in ("socket", "pid-file", "seed-file")]
    daemons.start("second", [slurm.program("munged"), "-F", f"--key-file={folder}/key", *files])
    wait_for((folder / "second-socket").exists)
    setting = f'munge_socket = "{folder}/second-socket"\n'
    with edited(cluster.layout.site_file, lambda text: setting + text):
        os.kill(daemons.pid("second"), signal.SIGSTOP)
        try:
            # libmunge would keep each of these for ten seconds.
            for _ in range(5):
                assert "did not answer in time" in cluster.refusal(*SEV, "--wrap=true")
        finally:
            os.kill(daemons.pid("second"), signal.SIGCONT)
        wait_for(lambda: "goes to" in dry_run(cluster))
    daemons.stop("second")


def dry_run(cluster):
    return cluster.run("sbatch", "--test-only", *SEV, "--wrap=true", check=False).stderr


def test_the_sites_task_prolog_runs_as_for_an_untagged_job(cluster):
    scratch = cluster.work / "scratch"
    lines = f"export  A =b = c\\nunset GONE \\nexport TMPDIR={scratch}\\nnoise\\nprint hello"
    prolog = cluster.write("prolog.sh", f"#!/bin/sh\nprintf '{lines}\\n'; exit ${{CODE:-0}}\n")
    show = ("sh", "-c", 'echo "$A,$GONE,$TMPDIR"; test -d $TMPDIR')
    with started(conf=f"TaskProlog={prolog}") as site:
        for options in (SEV, ["--tee-record=job.json"], []):
            said = site.run("srun", *options, *show, env={"GONE": "here"}).stdout
            assert said == f"hello\nb = c,,{scratch}\n"
            failed = site.run("srun", *options, *show, env={"CODE": "3"}, check=False)
            assert (failed.returncode, failed.stdout) == (3, "hello\n")
