"""What `seal` makes of a script's #SBATCH lines, and of its use of Slurm. No job runs here."""

import re

import pytest

from cluster import ROOT
from sealing import Laptop

# `seal` looks at the root only once it has accepted the script.
ACCEPTED = "--root absent is not"
PYTHON, R, PERL = (f"#!/usr/bin/env {name}\n" for name in ("python3", "Rscript", "perl"))


@pytest.fixture(scope="module")
def offline():
    made = Laptop()
    made.url = "unused"
    # Python would take longer to start than the program takes to answer.
    made.program = [ROOT / "build/teesched-seal"]
    with made.scratch:
        yield made


def verdict(laptop: Laptop, script: str, *options: str) -> str:
    laptop.write("job.sh", script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
    return laptop.teesched("seal", "job.sh", "--root=absent", "-o", "new", *options, code=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--input=samples.txt", "`#SBATCH --input` cannot reach a sealed script"),
        ("-Qi samples.txt", "exec </input/NAME"),
        ("--export=ALL,TOKEN", "give `seal --env TOKEN=VALUE`"),
        ("--export=TMPDIR=/scratch", "sets TMPDIR to a directory"),
        ("--export-f vars", "`#SBATCH --export-file` cannot reach"),
        ("--get-user-env", "seal --env"),
        ("--propagate=STACK", "ulimit"),
        ("-D /scratch/study", "starts in /output"),
        ("-N2", "use --nodes=1"),
        ("-w n[1-2]", "name only one"),
        ("-n8 --ntasks-per-node=4", "needs several nodes"),
        ("--gres=tmp:1,gpu:a100:1", "asks for a GPU"),
        ("-n2 --ntasks-per-node=4", "differs from --ntasks"),
        ("-G1", "asks for a GPU"),
        ("--container=/oci", "outside the TEE"),
        ("-n1 --exclusive", "add --ntasks and --cpus-per-task"),
        ("-B 2:4", "add --ntasks and --cpus-per-task"),
        ("-c2 --mincpus=3", "not a multiple"),
        ("-On4", "--overcommit"),
        ("--wrap=true", "put its command in the script"),
        ("hetjob", "cannot run in one TEE"),
        ("--tee-port=8888", "needs a network"),
        ("--tee-record=run", "off for sealed jobs"),
        ("--memory=4G", "`#SBATCH --memory` is not an option"),
        ("--cpus=4", "could be --cpus-per-task or --cpus-per-gpu"),
        ("--mem=1G --mem-per-cpu=1G", "keep one"),
        ("--mem=lots", "'lots' is not an amount of memory"),
        ("--hold=yes", "takes no value"),
        ("--comment", "needs a value"),
        ("-J two words", "`words` in an #SBATCH line is not an option"),
        ("-J it's # private", "quote that is not closed"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_refused(offline, words, message):
    said = verdict(offline, f"#SBATCH {words}\ntrue")
    assert "job.sh: line 2: " in said
    assert message in said


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("#!/bin/sh\r#SBATCH -c 4\rtrue\r", "carriage return alone"),
        ("#SLURM --input=samples.txt", "line 2: `#SBATCH --input`"),
        ("true\n#PBS -l ncpus=4", "line 3: sbatch would act on this #PBS line"),
        ("true\n#SBATCH --tee=enclave", "line 3: Slurm does not read this --tee"),
        ("#SBATCH -" + "Q" * 1001, "over 1000 options"),
        ("#SBATCH -n 4096 -c 4096", "cannot have 16777216 CPUs; ask for 1 to 255"),
        ('\ncp a "out.$SLURM_JOB_ID"', "line 3 needs SLURM_JOB_ID"),
        ("sed -n ${SLURM_ARRAY_TASK_ID}p list", "seal --env SLURM_ARRAY_TASK_ID=VALUE"),
        ("java -Xmx${SLURM_MEM_PER_NODE}m", "add `#SBATCH --mem=SIZE`"),
        ("#DW stage_in source=a", "line 2: a burst buffer"),
        ("/usr/bin/time -o t.log -f %e srun bwa", "runs `srun`"),
        ("type module || . /etc/modules.sh\nmodule load bwa", "line 3 runs `module`"),
        ("if ! command -v module; then . m.sh; fi; module load bwa", "runs `module`"),
        ("which srun\nsrun bwa", "line 3 runs `srun`"),
        ("case $1 in a|b) x;; (c) srun y;; esac", "runs `srun`"),
        ("case $1 in a) x;; esac; a=(b); [[ a ]] && ((1)) && ml bwa", "runs `ml`"),
        ('[ -z "${SLURM_JOB_ID:-}" ] && exit 0', "or remove the test"),
        ("[[ -d a && -v SLURM_JOB_ID ]] || exit", "or remove the test"),
        (PYTHON + 'if "SLURM_JOB_ID" in os.environ: work()', "or remove the test"),
        ('export SLURM_JOB_ID="${SLURM_JOB_ID}_x"', "needs SLURM_JOB_ID"),
        ("echo $SLURM_JOB_ID\nSLURM_JOB_ID=1", "line 2 needs"),
        ("RUN=${RUN:-$SLURM_JOB_ID}", "needs SLURM_JOB_ID"),
        ("echo ${TMPDIR:-a}/$SLURM_JOB_ID", "needs SLURM_JOB_ID"),
        (R + 'Sys.getenv(x = "SLURM_JOB_ID")', "line 2 needs"),
        (PYTHON + 'os.environ.get(\n    "SLURM_JOB_ID"\n)', "line 3 needs"),
        ("cd ${SLURM_TMPDIR:?}", "needs SLURM_TMPDIR"),
        ("echo SLURM_JOB_ID=$SLURM_JOB_ID", "needs SLURM_JOB_ID"),
        ('[ -n "$SLURM_JOB_ID" ] && work', "needs SLURM_JOB_ID"),
        ("seed=$((SLURM_JOB_ID + 1))", "needs SLURM_JOB_ID"),
        ("cat <<E\nit's\n# $SLURMD_NODENAME\nE", "line 4 needs SLURMD_NODENAME"),
        ("xargs sh -e -c 'echo $SLURM_JOBID'", "needs SLURM_JOBID"),
        ("python3 - <<'E'\nprint(os.environ['SLURM_JOB_ID'])\nE", "line 3 needs SLURM_JOB_ID"),
        (PYTHON + 'n = int(os.getenv("SLURM_ARRAY_TASK_ID"))', "line 2 needs"),
        (PYTHON + 'os.system("echo ${SLURM_JOB_ID}")', "line 2 needs"),
        (R + 'n <- Sys.getenv("SLURM_ARRAY_TASK_ID")', "line 2 needs"),
        (PERL + "print $ENV{SLURM_JOB_ID};", "line 2 needs"),
        ("cat <<E\ndon't\nE\nif true; then A=1 srun -n1 work; fi", "line 5 runs `srun`"),
        ("time timeout 5 /usr/bin/srun work", "runs `srun`"),
        ('RUN="srun -n1"\n$RUN work', "line 3 runs `srun`"),
        ("function step { srun work; }", "runs `srun`"),
        ("id=$(sbatch next.sh)", "runs `sbatch`"),
        ("trap 'scontrol requeue 1' USR1", "runs `scontrol`"),
        ("bash <<'E'\nmodule load bwa\nE", "line 3 runs `module`"),
        (PYTHON + 'subprocess.run(\n    ["srun", "work"])', "line 3 runs `srun`"),
        (R + 'system(paste("sbatch", next))', "runs `sbatch`"),
    ],
)
def test_a_script_that_needs_the_cluster_is_refused(offline, script, message):
    assert message in verdict(offline, script)


@pytest.mark.parametrize(
    "script",
    [
        "#SBATCH -N 1-2 -p a,b -A x --mail-type=END --nice -k --no-requeue --open-mode append",
        "#SBATCH --exclusive -c4 --gres=gpu:0 -i /dev/null -D . --export=NONE --signal=B:USR1@60",
        "#SBATCH --ignore-pbs\n#PBS -l ncpus=4\n#SLURM settings\n##SBATCH -i a\nx\n#SBATCH -i b",
        "#SBATCH --export=SLURM_JOB_ID=1,GIVEN,HOME\necho $SLURM_JOB_ID $SLURM_GIVEN",
        "# srun $SLURM_JOB_ID\nwork # os.environ['SLURM_JOB_ID']",
        "echo ${SLURM_JOB_ID:-0} ${SLURM_JOBID-0} '$SLURM_JOB_ID' \\$SLURM_JOB_ID srun $MY_SLURM_X",
        "SLURM_LOGS=logs; : ${SLURM_JOB_ID:=0}; echo $SLURM_LOGS $SLURM_JOB_ID",
        'if [ -n "$SLURM_ARRAY_TASK_ID" ]; then echo $SLURM_ARRAY_TASK_ID; fi',
        "cat >next.sh <<'E'\nsrun work $SLURM_JOB_ID\nE",
        'command -v module >/dev/null && module load bwa\nsrun() { "$@"; }; srun work',
        "#SBATCH -c4\necho ${SLURM_CPUS_PER_TASK:-$SLURM_NPROCS} ${TMPDIR:-/a/${SLURM_JOB_ID}}",
        "tools=(module gene\nsrun x); case $1 in ml|bayes) ;; a | srun | b) ;; esac",
        "(( ml > 2 )); [[ $a =~ ^(srun|nj)$ ]]; parallel iqtree -m ml {} ::: srun nj",
        "#BBMap is next\nmodule purge 2>/dev/null || true; time -p grep srun log",
        'A=1; echo ${A:-$SLURM_JOB_ID}; [ -n "${SLURM_JOB_RESERVATION:-}" ] && work',
        "echo [[; case a in a) cat <<'E' ;;\nb) srun $SLURM_JOB_ID\nE\nesac",
        "bwa -t $SLURM_CPUS_PER_TASK -n $SLURM_NTASKS",
        'if [ -z "${SLURM_JOB_ID:-}" ]; then\nSLURM_JOB_ID=0\nfi; echo $SLURM_JOB_ID',
        PYTHON + 'os.environ.get("SLURM_CPUS_PER_TASK"), os.getenv("SLURM_MEM_PER_NODE")',
        PYTHON + 'try:\n  n = os.environ["SLURM_ARRAY_TASK_ID"]\nexcept KeyError:\n  n = 0',
        R + 'n <- as.integer(Sys.getenv("SLURM_ARRAY_TASK_ID"))\nif (is.na(n)) n <- 1',
        "function module { :; }; module load bwa",
        "case $1 in\nsrun) echo 'with\nsrun';; esac; time grep srun log; ./module",
        PYTHON + '"""Use sbatch, $SLURM_JOB_ID"""\nos.environ.get("SLURM_JOB_ID", "0")',
        PYTHON + 'print("srun is gone", os.getenv("SLURM_JOB_ID") or 0)',
        R + 'Sys.getenv("SLURM_JOB_ID", unset = "0"); Sys.getenv("SLURM_SUBMIT_DIR")',
    ],
)
def test_a_script_that_can_run_is_accepted(offline, script):
    assert ACCEPTED in verdict(offline, script, "--env=GIVEN=1", "--env=SLURM_GIVEN=1")


def test_every_option_of_this_sbatch_is_known(offline, module_cluster):
    listed = module_cluster.run("sbatch", "--help").stdout
    names = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)", listed, re.MULTILINE))
    assert len(names) > 80
    said = {name: verdict(offline, f"#SBATCH --{name}=1") for name in names}
    unknown = {name for name, text in said.items() if re.search("teesched knows|could be", text)}
    assert unknown == {"help", "usage", "version"}
