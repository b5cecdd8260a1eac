"""Every way of asking sbatch, salloc or srun for a level is acted on or refused."""

import re
import shlex

import pytest

from teesched import slurm

SITE = '[level.clinical]\nneeds = ["encrypted-memory", "memory-integrity"]\n'
SHOW = 'echo "ran ${TEESCHED_PLATFORM-bare}" "$@"'
SEV = ("--tee=confidential", "--tee-platform=sev")
ONLY_STEPS = "salloc: teesched: only srun steps are protected, so start each command with srun\n"
VARIABLES = ["TEESCHED_LEVEL", "SBATCH_TEE", "SRUN_TEE", "SALLOC_TEE", "SLURM_TEE"]


@pytest.fixture(autouse=True)
def scripts(cluster):
    (cluster.work / "bin").mkdir()
    cluster.write("job.sh", f"#!/bin/sh\n{SHOW}\n")
    cluster.write("own.sh", "#!/bin/sh\n# Run with srun or sbatch\n# --tee=FILE keeps a copy\n")
    cluster.write("gen.py", "job = f'''# a sample's job\n#SBATCH --tee={0}\n'''\n").chmod(0o644)
    for name in ("tagged.sh", "bin/on-path"):
        cluster.write(name, f"#!/bin/sh\n#SBATCH --tee=restricted\n{SHOW}\n")
    cluster.write("late.sh", f"#!/bin/sh\nset -e\n#SBATCH --tee=restricted\n{SHOW}\n")
    cluster.write("tagged.py", "#SBATCH --tee=restricted\nprint('ran')\n").chmod(0o644)
    cluster.write("tasks.conf", "# one task\n0 ./tagged.sh\n")


def outcome(cluster, line):
    """The platform that a dry run of this command is sent to, "native", or its refusal."""
    line = re.sub(r"\b(srun|sbatch) ", r"\1 --test-only ", line, count=1)
    said = cluster.run("sh", "-c", f"PATH=$PWD/bin:$PATH; {line}", check=False)
    if said.returncode:
        return said.stderr
    routed = re.search(r"job goes to (\w+)", said.stderr)
    return routed[1] if routed else "native"


ASKING = [
    *(f"{name}=restricted srun --export=NONE ./job.sh" for name in VARIABLES),
    "srun --export=ALL,TEESCHED_LEVEL=restricted ./job.sh",
    "srun --tee=restricted --tee=none ./job.sh",
    "srun ./tagged.sh",
    "srun --tee=none tagged.sh",
    "srun on-path",
    "srun -D bin ./on-path",
    "srun bash -eo pipefail tagged.sh",
    "srun bash < tagged.sh",
    "srun python3 -u tagged.py",
    "srun env A=1 timeout 60 ./tagged.sh",
    "srun sh -c 'cd bin && ./on-path > /dev/null'",
    "srun ./late.sh",
    "srun --multi-prog tasks.conf",
]
MISPLACED = [
    "srun ./job.sh --tee=restricted",
    "srun ./job.sh a --tee Clinical",
    "srun bash job.sh --tee=restriced",
    "srun sh -c './job.sh -tee=encl'",
]
INNOCENT = [
    "srun grep -q SBATCH tagged.sh",
    "srun ./own.sh",
    "srun python3 gen.py",
    "srun ./job.sh --tee=restricted.log --tee results --teeth=enclave",
    "srun --tee=none ./job.sh --tee=restricted",
    "TEESCHED_LEVEL= SLURM_TEE=none srun ./job.sh",
]


def test_a_new_job_gets_the_level(cluster):
    wrapped = ["sbatch --wrap ./tagged.sh", "sbatch --wrap 'date; bash tagged.sh'"]
    named = [f"{name}=restricted sbatch --export=NONE job.sh" for name in VARIABLES]
    lines = [*ASKING, *wrapped, *named, "sbatch --export=SBATCH_TEE=restricted job.sh"]
    assert {line: outcome(cluster, line) for line in lines} == dict.fromkeys(lines, "snp")
    assert cluster.run("srun", "./tagged.sh").stdout == "ran snp\n"


def test_the_script_is_found_however_it_is_named(cluster):
    (cluster.work / "sub").mkdir()
    cluster.write("sub/inner.sh", "#!/bin/sh\n#SBATCH --tee=restricted\n")
    cluster.write("sub.conf", "0 ./inner.sh\n")
    cluster.write("slip.sh", "#!/bin/sh\n#SBACH --tee=clinical\n")
    wrapped = [
        "~/tagged.sh",
        "$SLURM_SUBMIT_DIR/tagged.sh",
        "${UNSET:-.}/tagged.sh",
        "$(pwd)/tagged.sh",
        "D=sub; $D/inner.sh",
        "export PATH=$PWD/sub:$PATH; inner.sh",
        "(cd sub; true); ./tagged.sh",
        "cd sub; cd -; cd bin; ./on-path",
        'eval "./tagged.sh a"',
        "bash -s a < tagged.sh",
    ]
    lines = [
        *(f"HOME=$PWD sbatch --wrap {shlex.quote(text)}" for text in wrapped),
        "sbatch -D sub --wrap '$SLURM_SUBMIT_DIR/tagged.sh'",
        "HOME=$PWD srun sh -c '$HOME/tagged.sh'",
        "srun conda run -n test ./tagged.sh",
        "srun perf stat ./tagged.sh",
        "srun flock -w 5 test ./tagged.sh",
        "srun env -u test ./tagged.sh",
        "srun env -C sub ./inner.sh",
        "srun -D sub --multi-prog sub.conf",
        "srun bash -O extglob -o noclobber tagged.sh",
        "srun bash --rcfile job.sh tagged.sh",
        "srun bash -s a < tagged.sh",
        "srun ./slip.sh",
    ]
    assert {line: outcome(cluster, line) for line in lines} == dict.fromkeys(lines, "snp")


def test_a_level_after_the_command_is_refused_even_if_misspelt_or_stronger(cluster):
    for line in (
        *MISPLACED,
        "sbatch job.sh --tee=confidental",
        "sbatch job.sh --tee=sgx",
        "sbatch job.sh --tee=sev-snp",
        "sbatch job.sh --tee-platform snp",
        "srun ./job.sh --tee-platform=snp",
        "srun ./job.sh --tee-level=restricted",
        """srun sh -c './job.sh "$@"' _ --tee=restricted""",
        "sbatch --tee=confidential job.sh --tee=enclave",
        "sbatch --wrap './job.sh --tee=restricted'",
        "TEESCHED_LEVEL=none sbatch job.sh --tee=restricted",
        "salloc ./job.sh --tee=restricted",
    ):
        assert "comes after the script's name" in outcome(cluster, line)
    assert "as --tee=confidential" in outcome(cluster, "sbatch job.sh --tee=confidental")


def test_a_job_that_asks_for_nothing_is_left_alone(cluster):
    lines = [
        *INNOCENT,
        "sbatch --tee=none job.sh --tee=restricted",
        "sbatch --wrap 'sbatch --tee=restricted tagged.sh; cat tagged.sh'",
        "sbatch --wrap 'timeout 9 cp tagged.sh copy; env -i sbatch tagged.sh'",
        "sbatch --wrap 'TEESCHED_LEVEL=confidential snakemake'",
        "sbatch job.sh --tee=snp-calls",
    ]
    assert {line: outcome(cluster, line) for line in lines} == dict.fromkeys(lines, "native")
    kept = ("--tee=restricted", "--tee=none", "./job.sh", "--tee=enclave")
    assert cluster.run("srun", *kept).stdout == "ran snp --tee=enclave\n"


def steps(cluster, options, lines):
    """What each line prints, and its exit code, in one batch job."""
    each = (f"echo $(sh -c {shlex.quote(line)} 2>/dev/null; echo $?)" for line in lines)
    job = cluster.batch(*options, "--wrap", "\n".join(["PATH=$PWD/bin:$PATH", *each]))
    return dict(zip(lines, job.output.splitlines(), strict=True))


@pytest.mark.parametrize("options", [(), ("--tee=none", *SEV)])
def test_a_step_cannot_have_more_than_its_allocation(cluster, options):
    lines = [*ASKING, *MISPLACED]
    assert steps(cluster, options, lines) == dict.fromkeys(lines, "78")


def test_a_step_that_asks_for_no_more_runs(cluster):
    assert list(steps(cluster, (), [*INNOCENT, "srun --tee-platform=sev true"]).values()) == [
        "0",
        "0",
        "0",
        "ran bare --tee=restricted.log --tee results --teeth=enclave 0",
        "ran bare --tee=restricted 0",
        "ran bare 0",
        "78",
    ]
    met = ["srun ./tagged.sh", "SRUN_TEE=clinical srun ./job.sh"]
    assert steps(cluster, ["--tee=restricted"], met) == dict.fromkeys(met, "ran snp 0")


def test_a_task_prolog_runs_or_the_step_is_refused(cluster):
    prolog = cluster.write("prolog.sh", "#!/bin/sh\necho export A=set\n")
    step = (f"--task-prolog={prolog}", "printenv", "A")
    assert cluster.run("srun", *step).stdout == "set\n"
    tagged = cluster.run("srun", *SEV, *step, check=False)
    expected = (0, "set\n") if slurm.release() >= (23, 11) else (78, "")
    assert (tagged.returncode, tagged.stdout) == expected


def test_salloc_refuses_work_that_starts_no_step(cluster):
    cluster.write("work.sh", "#!/bin/bash\n#SBATCH --tee=restricted\necho b | sort\n")
    for line, program in (
        ("salloc ./work.sh", "sort"),
        ("SALLOC_TEE=restricted salloc printenv", "printenv"),
        ("salloc -Q --tee=restricted sh -c 'true; ./test'", "./test"),
        ("salloc --tee=restricted < work.sh", "sort"),
    ):
        refused = cluster.run("sh", "-c", line, check=False)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert f"salloc would run `{program}` on this host" in refused.stderr
    assert "heterogeneous" in outcome(cluster, "salloc -n1 : -n 1 ./tagged.sh")
    assert cluster.run("salloc", "./job.sh").stdout == "ran bare\n"


@pytest.mark.slow
def test_salloc_still_drives_steps_and_gives_a_shell(cluster):
    cluster.write("steps.sh", "#!/bin/sh\nfor n in 1 2; do\n  srun ./job.sh $n\ndone\necho end\n")
    driven = cluster.run("salloc", "-Q", *SEV, "./steps.sh")
    assert driven.stdout == "ran sev 1\nran sev 2\nend\n"
    assert ONLY_STEPS in driven.stderr
    for text in ('RUN="srun -n1"; $RUN ./job.sh', 'eval "srun ./job.sh"'):
        script = cluster.write("indirect.sh", f"#!/bin/sh\n{text}\n")
        assert cluster.run("salloc", *SEV, script).stdout == "ran sev\n"
    # The test's user has no shell of their own.
    for shell in ([], ["sh"]):
        typed = cluster.run("salloc", "-Q", *SEV, *shell, admin=not shell, stdin="srun ./job.sh\n")
        assert typed.stdout == "ran sev\n"
        assert ONLY_STEPS in typed.stderr


def test_only_the_real_srun_leaves_nothing_outside(cluster):
    cluster.write("bin/srun", "#!/bin/sh\n")
    for command, is_outside in (
        ("srun true", False),
        ("bin/srun true", True),
        ("srun --prolog=./job.sh true", True),
        ("srun --epi ./job.sh true", True),
    ):
        said = cluster.run("salloc", "-Q", "-J", "outside", *SEV, *command.split()).stderr
        assert (ONLY_STEPS in said) == is_outside
        listed = cluster.run("squeue", "-htall", "-noutside", "-Si", "-Oadmin_comment:").stdout
        assert ("outside=yes" if is_outside else "outside=no") in listed.splitlines()[-1]


def test_a_refusal_names_a_port_once(cluster):
    job = cluster.batch(*SEV, "--wrap", "srun --tee-port=8888 true; true")
    assert "asks for --tee-port=8888, which" in job.output


def test_what_one_command_asked_is_not_held_against_the_next(cluster):
    inner = "salloc --tee=restricted srun ./job.sh; sbatch --test-only job.sh --tee=enclave"
    cluster.write("outer.sh", f"#!/bin/sh\nenv -u SLURM_JOB_ID -u SLURM_JOBID sh -c '{inner}'\n")
    nested = cluster.run("salloc", "--tee=none", "./outer.sh", check=False)
    assert nested.stdout == "ran snp\n"
    assert "comes after the script's name" in nested.stderr
