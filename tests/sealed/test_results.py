"""What comes back from a sealed job, and what Slurm learns of its end."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from cluster import wait_for
from sealing import Laptop, flip, scratch_disk, upload

VM = True
DATA = Path(__file__).parent / "data"
SCRIPT = """
mkdir -p /tmp/work/deep sub; echo kept >/tmp/work/deep/file; echo gone >/tmp/forgotten
ln -s /tmp/work /tmp/work/deep/loop; ln -s /tmp/work work; ln -s ../input/set/a.bam staged
echo own >own; ln -s /output/own sub/absolute; ln -s ../own sub/relative; mkfifo pipe
ln -s /proc/1/environ peek
echo index >/input/set/a.bam.bai; echo more >>/input/set/log
cat /dev/zero >/tmp/spill 2>/dev/null; echo "the answer is 42"; echo said >&2; rm /tmp/spill
"""


@pytest.fixture(scope="module")
def filled(module_cluster, laptop):
    """A script that exits with 0 after a write has failed: its job, result and `unseal`'s words."""
    for name in ("set/a.bam", "set/log", "set/untouched/file"):
        laptop.write(name, "input\n").chmod(0o644)
    bundle = upload(module_cluster, laptop.seal(SCRIPT, "--input=set"))
    job = module_cluster.batch(bundle / "job.sbatch")
    return job, laptop.unseal(bundle, code=1), laptop.said


def test_a_full_tmp_fails_the_job_and_spares_its_streams(filled):
    job, result, said = filled
    assert (job.state, job.exit_code) == ("FAILED", 1)
    assert (result / "stdout").read_text() == "the answer is 42\n"
    assert (result / "stderr").read_text() == "said\n"
    assert "filled the guest" in said
    assert "exited with 0, but its output is not whole" in said


def test_links_bring_their_content_and_the_rest_is_named(filled):
    _, result, said = filled
    output = result / "output"
    assert (output / "work/deep/loop/deep/file").read_text() == "kept\n"
    assert (output / "staged").read_text() == "input\n"
    assert [str(link.readlink()) for link in (output / "sub").iterdir()] == ["../own"] * 2
    assert not os.path.lexists(output / "peek")
    assert all(name in said for name in ("output/pipe", "output/peek", "/tmp/forgotten"))


def test_what_the_script_wrote_beside_its_inputs_comes_back(filled):
    found = {path.name: path.read_text() for path in (filled[1] / "input/set").iterdir()}
    assert found == {"a.bam.bai": "index\n", "log": "input\nmore\n"}


def test_explain_and_the_receipt_give_no_exit_code(cluster, filled):
    job = filled[0].fields["JobId"]
    path = Path(json.loads(cluster.teesched("explain", "--json", job).stdout)["receipt"]["path"])
    receipt = json.loads(path.read_text())
    assert (receipt["exit_code"], receipt["settings"]["exit_code"]) == (None, "sealed")
    assert "the script failed" in cluster.teesched("explain", job).stdout
    # As release 0.1 wrote it.
    path.write_text(json.dumps(receipt | {"exit_code": 0, "failure": None}))
    said = cluster.teesched("explain", job).stdout
    assert "the exit code is sealed" in said
    assert "exit 0" not in said


@pytest.mark.slow
def test_harmless_refusals_fail_nothing_and_no_changed_input_is_lost(cluster, laptop, refused):
    script = """set -e
        refused probe big; refused sigreturn /tmp/.a; refused truncated short
        if echo >/dev/full; then exit 9; fi
        echo kept >/var/tmp/x; ln -s /var/tmp/x x
        cd /input/more
        refused edit mapped
        touch -r dated /tmp/.time; echo INPUT >dated; touch -r /tmp/.time dated
        ln -s linked old; ln -s dated new
    """
    for name in ("mapped", "dated", "linked", "untouched"):
        laptop.write(f"more/{name}", "input\n").chmod(0o644)
    bundle = upload(cluster, laptop.seal(script, "--input=more"))
    job = cluster.batch(bundle / "job.sbatch")
    result = laptop.unseal(bundle)
    assert job.state == "COMPLETED"
    assert (result / "output/x").read_text() == "kept\n"
    assert "/tmp/x" not in laptop.said
    found = {path.name: path.read_text() for path in (result / "input/more").iterdir()}
    assert found == {"mapped": "Input\n", "dated": "INPUT\n", "old": "input\n", "new": "INPUT\n"}
    assert (result / "input/more/new").is_symlink()


def test_a_hidden_failure_is_completed_and_its_size_says_little(cluster, laptop):
    bundle = upload(cluster, laptop.seal("seq 9999 >&2; exit 78", "--hide-status"))
    job = cluster.batch(bundle / "job.sbatch")
    assert (job.state, job.exit_code) == ("COMPLETED", 0)
    assert json.loads((bundle / "manifest.json").read_text())["hide_status"]
    assert 0 < (bundle / "result.age").stat().st_size - (1 << 20) < 1000
    assert (laptop.unseal(bundle, code=78) / "stderr").read_text().endswith("9999\n")


@pytest.mark.slow
def test_a_named_signal_arrives_and_a_cancelled_rerun_spoils_nothing(cluster, laptop):
    script = """#SBATCH --signal=B:usr1@1
        trap 'echo checkpoint; exit 0' USR1; trap 'echo other' USR2; trap 'echo stop; exit 0' TERM
        echo calls >chr1.vcf; dd if=/dev/zero of=large bs=1M count=6 conv=fsync; sleep 900 & wait
    """
    bundle = upload(cluster, laptop.seal(script, "--scratch=64M"))

    def running():
        job = cluster.submit(bundle / "job.sbatch")
        wait_for(lambda: (disk := scratch_disk(bundle)) and disk.stat().st_blocks * 512 > 5 << 20)
        return job

    job = running()
    for name in ("USR2", "USR1"):
        cluster.run("scancel", "--batch", f"--signal={name}", job)
    ended = cluster.wait(job)
    assert ended.state == "COMPLETED"
    assert f"signal {signal.SIGUSR2.value} cannot reach" in ended.output
    assert (laptop.unseal(bundle, code=1) / "stdout").read_text() == "checkpoint\n"
    assert "SIGUSR1, so the job may have been cut short" in laptop.said
    laptop.teesched("unseal", bundle, "-o", laptop.new_name(), "--allow-signal")
    first = (bundle / "result.age").read_bytes()

    job = running()
    cluster.run("scancel", job)
    assert cluster.wait(job).state == "CANCELLED"
    cluster.settle()
    assert (bundle / "result.age").read_bytes() == first
    assert (laptop.unseal(bundle, code=1) / "stdout").read_text() == "checkpoint\n"
    (later,) = bundle.glob("result.later-*.age")
    assert f"unseal {later}" in laptop.said
    result = laptop.unseal(later, code=1)
    assert "was cut short" in laptop.said
    assert (result / "stdout").read_text() == "stop\n"
    assert (result / "output/chr1.vcf").read_text() == "calls\n"
    assert not any(bundle.glob("partial-*"))


@pytest.fixture
def owner():
    """The owner of the stored bundle, which is in `bundle`."""
    laptop = Laptop()
    with laptop.scratch:
        laptop.write(laptop.keys / "keys.json", (DATA / "keys-1.json").read_bytes()).chmod(0o644)
        shutil.copytree(DATA / "bundle-1", laptop.folder / "bundle")
        yield laptop


def test_a_launcher_that_dies_between_the_two_files_leaves_the_earlier_result(owner):
    bundle = owner.folder / "bundle"
    for kind in ("age", "json"):
        (bundle / f"result.{kind}").rename(bundle / f"result.earlier-1.{kind}")
    (bundle / "result.json").write_text("the next run's")
    assert (owner.unseal(bundle, code=3) / "stdout").read_text() == "out\n"


@pytest.mark.parametrize("damage", ["half", "unsigned", "changed"])
def test_a_damaged_result_is_skipped_unless_it_is_the_only_one(owner, damage):
    bundle = owner.folder / "bundle"
    later = Path(shutil.copy(bundle / "result.age", bundle / "result.later-1.age"))
    if damage != "unsigned":
        shutil.copy(bundle / "result.json", later.with_suffix(".json"))
    if damage == "half":
        os.truncate(later, later.stat().st_size // 2)
    if damage == "changed":
        flip(later, -1)
    assert (owner.unseal(bundle, code=3) / "stdout").read_text() == "out\n"
    assert f"skipped a damaged result, {later}" in owner.said
    assert "earlier run" not in owner.said
    assert later.name in owner.rejection(later)
    (bundle / "result.age").unlink()
    assert later.name in owner.rejection(bundle)


def test_unseal_removes_what_a_dead_one_left(owner):
    left = owner.write(f"out/teesched-partial-{os.uname().nodename}+abc/stdout", "secret").parent
    others = owner.write("out/teesched-partial-elsewhere+abc/stdout", "in use").parent
    # The program may run as another user than the test.
    made = owner.unseal("bundle", code=3).stat()
    for path in (left.parent, left, others):
        os.chown(path, made.st_uid, made.st_gid)
    owner.teesched("unseal", "bundle", "-o", "out/result", code=3)
    assert {path.name for path in left.parent.iterdir()} == {others.name, "result"}
