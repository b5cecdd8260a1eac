"""Ordinary mistakes must not expose data, and ordinary features must keep working."""

import pytest

SHARED = True
SHOW = 'echo "${TEESCHED_PLATFORM-bare}"'


def test_none_does_not_undo_a_scripts_level(cluster):
    script = cluster.write("job.sh", f"#!/bin/sh\n#SBATCH --tee=restricted\n{SHOW}\n")
    assert cluster.batch("--tee=none", script).output == "snp\n"


def test_the_strictest_level_wins_in_any_case_and_order(cluster):
    job = cluster.batch("--tee=Enclave", "--tee=confidential", "--wrap", SHOW)
    assert job.output.startswith("sgx")


def test_the_level_can_come_from_the_environment(cluster):
    assert cluster.batch("--wrap", SHOW, env={"TEESCHED_LEVEL": "restricted"}).output == "snp\n"
    for command in (("sbatch", "--export=NONE", "--hold", "--wrap=true"), ("srun", "true")):
        assert "goes to snp" in cluster.run(*command, env={"TEESCHED_LEVEL": "restricted"}).stderr


def test_a_level_after_the_scripts_name_is_refused_but_the_scripts_own_option_is_not(cluster):
    script = cluster.write("job.sh", f"#!/bin/sh\n{SHOW}\n")
    assert "comes after the script's name" in cluster.refusal(script, "--tee=restricted")
    assert cluster.batch(script, "--tee=copy.log").output == "bare\n"


@pytest.mark.parametrize(
    "body",
    [
        "set -e\n#SBATCH --tee=restricted",
        "\n  #SBATCH -n1 --tee restricted",
        "\n#sbatch --tee=enclave",
    ],
)
def test_a_directive_that_slurm_would_ignore_is_refused(cluster, body):
    message = cluster.refusal(cluster.write("job.sh", f"#!/bin/sh\n{body}\n{SHOW}\n"))
    assert "ignores the `#SBATCH --tee` on line 3" in message


def test_a_directive_in_a_here_document_belongs_to_another_job(cluster):
    text = f"#!/bin/sh\ncat > child <<'END'\n#SBATCH --tee=restricted\nEND\n{SHOW}\n"
    assert cluster.batch(cluster.write("job.sh", text)).output == "bare\n"


def test_other_options_without_a_level_do_not_pass_for_protection(cluster):
    assert "add --tee=LEVEL" in cluster.refusal("--tee-platform=sev", "--wrap=true")
    warned = cluster.run("sbatch", "--test-only", "--tee-max-slowdown=2", "--wrap=true")
    assert "runs unprotected" in warned.stderr


def test_a_nested_job_inherits_the_level_but_not_the_profile(cluster):
    cluster.write("p.json", '{"format": 1, "elapsed_s": 1}')
    nested = f"cd /; sbatch --parsable -D {cluster.work} --wrap '{SHOW}' 2>/dev/null"
    options = ("--tee=restricted", "--tee-profile=p.json", "-p", "snp")
    child = cluster.wait(cluster.batch(*options, "--wrap", nested).output.strip())
    assert child.output == "snp\n"
    assert "tier=request" in child.fields["AdminComment"]


def test_arrays_and_dependencies_work(cluster):
    task = f"{SHOW} > task$SLURM_ARRAY_TASK_ID"
    array = cluster.submit("--tee=restricted", "--array=1-3", "--wrap", task)
    after = cluster.batch("--tee=restricted", f"-dafterok:{array}", "--wrap", "cat task*")
    assert after.output == "snp\n" * 3


def test_a_script_keeps_its_arguments_bytes_and_exit_code(cluster):
    script = cluster.write("job.sh", b'#!/bin/sh\n# caf\xe9\nprintf "[%s]" "$@"\nexit 42\n')
    job = cluster.batch("--tee=restricted", script, "a b", "", "it's\n$HOME")
    assert (job.output, job.exit_code) == ("[a b][][it's\n$HOME]", 42)


def test_quiet_is_quiet(cluster):
    result = cluster.run("sbatch", "-Q", "--hold", "--tee=restricted", "--wrap=true")
    assert result.stdout + result.stderr == ""


def test_a_saved_script_can_be_submitted_again(cluster):
    first = cluster.submit("--hold", "--tee=restricted", "--wrap", SHOW)
    cluster.run("scontrol", "write", "batch_script", first, "saved.sh")
    assert cluster.batch("--tee=restricted", "saved.sh").output == "snp\n"
    assert cluster.batch("saved.sh").exit_code == 78


@pytest.mark.parametrize(
    "header",
    [
        "#SBATCH -J run#1 --tee=restricted",
        "#SBATCH -J x \\\n#  --tee=restricted",
        "#SBATCH -J it's --tee=restricted --comment=it's",
        "#SBATCH --comment \u2013tee=restricted",
        "#SBATCH -J x # --tee restricted",
        "# SBATCH --tee=restricted",
        "#SBACTH --tee=restricted",
        "#!SBATCH --TEE=restricted",
        "SBATCH --tee=restricted",
        "#SBATCH --tee=confidential -J a#b --tee=restricted",
    ],
)
def test_a_level_that_is_hidden_from_slurm_is_refused_unless_the_job_has_it(cluster, header):
    script = cluster.write("job.sh", f"#!/bin/sh\n{header}\n{SHOW}\n")
    assert "does not read the --tee on line" in cluster.refusal(script)
    assert "goes to snp" in cluster.run("sbatch", "--test-only", "--tee=restricted", script).stderr


@pytest.mark.parametrize("line", ["##SBATCH --tee=restricted", "# sbatch --tee=restricted job.sh"])
def test_a_comment_is_a_comment_and_the_user_is_told(cluster, line):
    script = cluster.write("job.sh", f"#!/bin/sh\n{line}\n{SHOW}\n")
    assert "line 2 is in a comment" in cluster.run("sbatch", "--test-only", script).stderr


def test_recording_never_replaces_the_program(cluster):
    program = cluster.write("align", "#!/bin/sh\necho aligned\n")
    assert cluster.batch("--tee-record=align", "--wrap=./align").output.startswith("aligned")
    assert (cluster.home / ".local/share/teesched/profiles/align.json").exists()
    refused = cluster.batch("--tee-record=./align", "--wrap=./align").output
    assert "would overwrite" in refused and refused.endswith("aligned\n")
    assert program.read_text() == "#!/bin/sh\necho aligned\n"


@pytest.mark.parametrize(
    "header", ["#SBATCH -J x\n  --tee=enclave", "#SBATCH -J a#1 --tee=${LEVEL}"]
)
def test_a_wrapped_or_unexpanded_level_is_refused(cluster, header):
    message = cluster.refusal(cluster.write("job.sh", f"#!/bin/sh\n{header}\n{SHOW}\n"))
    assert "Slurm does not read the --tee" in message
