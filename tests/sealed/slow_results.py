"""Sealed jobs that lose a write or run out of time. See `make test-sealed`."""

import pytest

from cluster import assert_refused, wait_for
from sealing import broker_events, upload

VM = True
# It leaves 64 KiB, which a file takes and gives back at once.
BURST = """
    fallocate -l $(($(df -Pk . | awk 'END { print $4 }') - 64))K /tmp/.most
    (exec >cut; rm cut; exec head -c 99999 /dev/zero); rm /tmp/.most"""


def test_the_tags_get_memory_and_a_guest_without_it_takes_no_key(cluster, laptop):
    bundle = upload(cluster, laptop.seal("df -Pm /tmp | awk 'END { print $4 }'", "--scratch=40G"))
    script = bundle / "job.sbatch"
    assert '"tags_mib":281' in script.read_text()
    assert cluster.batch(script).state == "COMPLETED"
    assert int((laptop.unseal(bundle) / "stdout").read_text()) > 38_000
    script.write_text(script.read_text().replace('"tags_mib":281', '"tags_mib":0'))
    assert_refused(cluster.batch(script), "too little memory for the 281 MiB")
    assert broker_events(cluster.layout.broker, bundle) == ["deposited", "released"]


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        ("refused fill mapped", [], "filled the guest"),
        ("refused fill mapped", ["--scratch=64M"], "filled the guest"),
        (BURST, [], "filled the guest"),
        (f"echo >/dev/full; {BURST}", [], "filled the guest"),
        ("cat /dev/zero >cut; rm cut", ["--scratch=64M"], "filled the guest"),
        ("dd if=/dev/zero of=/dev/null bs=1G count=1", [], "out of memory"),
        ("tail /dev/zero", [], "out of memory"),
    ],
)
@pytest.mark.usefixtures("refused")
def test_a_loss_that_the_script_ignores_fails_it(cluster, laptop, script, options, reason):
    bundle = upload(cluster, laptop.seal(f"{script}; echo done", *options))
    job = cluster.submit(bundle / "job.sbatch")
    after = cluster.submit(f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap=:")
    assert (cluster.wait(job).state, cluster.wait(after).state) == ("FAILED", "CANCELLED")
    assert (laptop.unseal(bundle, code=1) / "stdout").read_text() == "done\n"
    assert reason in laptop.said


@pytest.mark.usefixtures("refused")
def test_harmless_refusals_on_a_scratch_disk_fail_nothing(cluster, laptop):
    script = "refused truncated short && sleep 1 && refused probe big"
    bundle = upload(cluster, laptop.seal(script, "--scratch=64M"))
    assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
    laptop.unseal(bundle)


@pytest.mark.parametrize(
    ("large", "loss"),
    [("huge", "such as output/huge"), ("/dev/stdout", "only the end of stdout came back")],
)
def test_the_draft_of_a_job_that_succeeded_does_not_exit_with_0(cluster, laptop, large, loss):
    bundle = upload(cluster, laptop.seal(f"truncate -s 500G {large}; echo last"))
    job = cluster.submit(bundle / "job.sbatch")
    # The draft has come, and the whole result has begun.
    wait_for(lambda: len(list(bundle.glob("partial-*"))) == 2)
    cluster.run("scancel", job)
    cluster.wait(job)
    cluster.settle()
    stdout = (laptop.unseal(bundle, code=1) / "stdout").read_bytes()
    assert "exited with 0, but its output is not whole" in laptop.said
    assert loss in laptop.said
    assert stdout == b"last\n".rjust(0 if large == "huge" else 256 << 10, b"\0")


def test_at_the_time_limit_the_streams_come_back_though_a_file_is_too_large(cluster, laptop):
    script = """#SBATCH --time=1 --tee-keep-time
        trap '' TERM
        echo so far; echo calls >small; truncate -s 500G huge; sleep 900
    """
    bundle = upload(cluster, laptop.seal(script))
    job = cluster.submit(bundle / "job.sbatch")
    assert cluster.wait(job, seconds=400).state == "TIMEOUT"
    cluster.settle()
    result = laptop.unseal(bundle, code=137)
    assert "was cut short" in laptop.said
    assert "1 files could come back, such as output/huge" in laptop.said
    assert (result / "stdout").read_text() == "so far\n"
    assert [path.name for path in (result / "output").iterdir()] == ["small"]
    assert not any(bundle.glob("partial-*"))
    assert "cut short" in cluster.teesched("explain", job).stdout


def test_a_rerun_keeps_the_first_result_and_a_killed_unseal_leaves_nothing(cluster, laptop):
    bundle = upload(cluster, laptop.seal("head -c 9 /dev/urandom; truncate -s 30M large"))
    results = []
    for _ in range(2):
        assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
        results.append((laptop.unseal(bundle) / "stdout").read_bytes())
    earlier = laptop.unseal(bundle / "result.earlier-1.age") / "stdout"
    assert earlier.read_bytes() == results[0] != results[1]

    parent = laptop.new_name()
    with laptop.start("unseal", bundle, "-o", parent / "result") as unseal:
        while not (staged := list(parent.glob("teesched-partial-*/stdout"))):
            assert unseal.poll() is None
        unseal.kill()
    wait_for(lambda: not staged[0].parent.exists())
    assert list(parent.iterdir()) == []
