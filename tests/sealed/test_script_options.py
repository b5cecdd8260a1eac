"""A sealed script beside the same script untagged, and what sbatch and predict make of a bundle."""

import json
import re
import shutil
from pathlib import Path

import pytest

from sealing import upload

VM = True
SECRET = "quality-30"
SCRIPT = f"""#!/bin/sh
#SBATCH --mem=64M -t5 # {SECRET}
#SBATCH --export='ALL,FIRST={SECRET},"SECOND=a, b",THIRD=lost' --comment="it's #1 \\\\"
#SBATCH --tasks-per-node 2 --signal=B:USR1@9
cd $SLURM_SUBMIT_DIR
echo "$FIRST|$SECOND|$SLURM_JOB_NAME|$SLURM_MEM_PER_NODE|${{SLURM_CPUS_PER_TASK-none}}" >kept
echo "$THIRD"; env | grep ^SLURM
"""


@pytest.fixture(scope="module")
def bundle(module_cluster, laptop):
    return upload(module_cluster, laptop.seal(SCRIPT, "--env=THIRD=given", header=""))


def test_the_script_gets_what_it_gets_natively_and_the_cluster_does_not(cluster, laptop, bundle):
    native = cluster.batch(cluster.write("job.sh", SCRIPT))
    idle = ["--export=ALL,TMPDIR=/tmp", "-n2", "-c1", "--time=6", "--signal=B:10@5", "--input=none"]
    job = cluster.batch(*idle, bundle / "job.sbatch")
    result = laptop.unseal(bundle)
    kept = (result / "output/kept").read_text()
    assert kept == (cluster.work / "kept").read_text() == f"{SECRET}|a, b|job.sh|64|none\n"
    third, *variables = (result / "stdout").read_text().splitlines()
    assert third == "given"
    assert set(variables) - set(native.output.splitlines()) == {"SLURM_SUBMIT_DIR=/output"}
    assert {"SLURM_NTASKS=2", "SLURM_CPUS_ON_NODE=2", "SLURM_JOB_NUM_NODES=1"} < set(variables)

    assert re.findall(f"{SECRET}|FIRST|job.sh", (bundle / "job.sbatch").read_text()) == []
    assert job.fields["Comment"] == native.fields["Comment"] == "it's #1 \\"
    digest = re.search("[0-9a-f]{64}", (bundle / "job.sbatch").read_text())[0]
    assert job.fields["JobName"] == f"sealed-{digest[:16]}"


def test_a_command_that_no_reading_would_find_fails_the_job(cluster, laptop):
    script = """module purge; echo "$? $SLURM_NTASKS ${SLURM_CPUS_PER_TASK-none}"
        $(echo sinfo); $(echo srun) work; $(echo module) load bwa; echo done
    """
    own = laptop.write("own/sinfo", "#!/bin/sh\necho own")
    own.chmod(0o755)
    path = "--env=PATH=/usr/bin:/bin:/input"
    bundle = upload(cluster, laptop.seal(script, f"--input={own}", path))
    assert cluster.batch(bundle / "job.sbatch").state == "FAILED"
    result = laptop.unseal(bundle, code=1)
    assert "the job ran `srun`" in laptop.said
    assert (result / "stdout").read_text() == "0 1 none\nown\ndone\n"
    assert re.findall("ran `(.*?)`", (result / "stderr").read_text()) == ["srun", "module"]


def test_sbatch_refuses_what_cannot_reach_the_script(cluster, bundle):
    script, file = bundle / "job.sbatch", cluster.write("some", "A=1\0")
    for option, message in {
        "--export=ALL,MINQ=100": "--export cannot reach a sealed script",
        "--export=MINQ": "seal --env",
        f"--export-file={file}": "--export-file cannot reach",
        f"-i{file}": "--input cannot reach",
        "--get-user-env": "--get-user-env cannot reach",
        "--propagate": "ulimit",
        "--signal=B:USR2": "--signal=B:12 cannot reach",
        "-c4": "sealed with --ntasks=2 --cpus-per-task=1",
        "-n1": "sealed with --ntasks=2",
        "--ntasks-per-node=3": "sealed with --ntasks=2",
        "-N2": "runs a sealed job on only one node",
        "--mincpus=4": "sealed with --ntasks=2",
        "--mem=128M": "the script reads SLURM_MEM_PER_NODE",
        "-Jother": "the script reads SLURM_JOB_NAME",
    }.items():
        assert message in cluster.refusal(option, script)
    assert "give them to `seal` after --" in cluster.refusal(script, "chr7")
    assert "--export cannot" in cluster.refusal(script, env={"SBATCH_EXPORT": "ALL,A=1"})
    assert "--input cannot" in cluster.refusal(stdin=script.read_text(), env={"SBATCH_INPUT": "a"})
    cluster.run("sbatch", "--test-only", "-A", "other", script, env={"SBATCH_EXPORT": "NONE"})


def test_a_bundle_of_the_first_release_is_held_to_its_own_lines(cluster):
    text = (Path(__file__).parent / "data/bundle-1/job.sbatch").read_text()
    plain = cluster.write("plain", text)
    rich = cluster.write("rich", text.replace("--time=5", "-c 2 --export=ALL,A=1 --input=plain"))
    cluster.run("sbatch", "--test-only", "--mem=128M", "-J", "other", plain)
    cluster.run("sbatch", "--test-only", rich)
    assert "--export cannot" in cluster.refusal("--export=A=1", plain)
    assert "--cpus-per-task=1" in cluster.refusal("--exclusive", plain)
    assert "--cpus-per-task=2" in cluster.refusal("-c4", rich)


def decision(cluster, *options, **keywords):
    return json.loads(cluster.teesched("predict", "--json", *options, **keywords).stdout)[
        "decision"
    ]


def test_predict_says_of_a_bundle_what_sbatch_says(cluster, bundle):
    def said(*options):
        return cluster.run("sbatch", "--test-only", *options, check=False).stderr

    for options in ([], ["--time=5:00:00"], ["-c4"]):
        answer = decision(cluster, "--bundle", bundle, *options)
        assert answer["message"] in said(*options, bundle / "job.sbatch")
        assert (answer["platform"] is None) == (options == ["-c4"])
    assert "expires before its --begin" in said("--begin=now+400days", bundle / "job.sbatch")
    stale = Path(shutil.copytree(bundle, cluster.work / "stale")) / "job.sbatch"
    stale.write_text(re.sub(r'"expires":\d+', '"expires":1', stale.read_text()))
    assert "this bundle expired" in cluster.refusal(stale)
    answer = decision(cluster, "--bundle", stale.parent)
    assert answer["platform"] is None
    assert "this bundle expired" in answer["message"]


@pytest.mark.parametrize(
    ("lines", "options", "env"),
    [
        ("--tee=restricted -t 5:00:00 --mem=8G -c4 --tee-platform=snp", [], {}),
        ("--tee confidential --time=90 --mem-per-cpu=100 -n2 -c2 --tee-keep-time", [], {}),
        ("--tee=restricted --time=90 --mem=100 -n2", ["--mem=1G", "-c2", "--tee=none"], {}),
        ("--export=ALL,TEESCHED_LEVEL=enclave -t9 --mem=50", [], {"SBATCH_TIMELIMIT": "20"}),
        ("--array=1-9 -t9 --mem=50", [], {"TEESCHED_LEVEL": "restricted", "SBATCH_ARRAY_INX": "1"}),
    ],
)
def test_predict_says_of_a_script_what_sbatch_says(cluster, lines, options, env):
    script = cluster.write("any.sh", f"#!/bin/sh\n#SBATCH {lines}\ntrue\n#SBATCH --mem=1T\n")
    answer = decision(cluster, "--script", script, *options, env=env)
    assert answer["platform"]
    assert (
        answer["message"] in cluster.run("sbatch", "--test-only", *options, script, env=env).stderr
    )


def test_predict_reads_a_script_as_it_was_saved_and_names_its_faults(cluster):
    text = "#!/bin/sh\n#SBATCH --mem=8G\n#SBATCH -t 600\ntrue\n"
    saved = cluster.write("saved.sh", "\ufeff" + text.replace("\n", "\r\n"))
    assert decision(cluster, "--script", saved) == decision(cluster, "--mem=8G", "-t600", "-c1")
    wide = cluster.write("wide.sh", text.replace("-t 600", "--gpus=1"))
    assert "asks for a GPU" in decision(cluster, "--script", wide)["message"]
    late = cluster.write("late.sh", text + "#SBATCH --tee=enclave\n")
    assert "line 5: Slurm does not read" in decision(cluster, "--script", late)["message"]
    array = cluster.write("array.sh", text.replace("-t 600", "--array=9-1"))
    assert (
        "not a list of tasks" in cluster.teesched("predict", "--script", array, check=False).stderr
    )
    wrong = cluster.write("wrong.sh", text.replace("600", "soon"))
    failed = cluster.teesched("predict", "--script", wrong, check=False)
    assert failed.returncode == 1
    assert "wrong.sh: line 3: `#SBATCH --time`: 'soon' is not a time" in failed.stderr
