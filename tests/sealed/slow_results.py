"""Sealed jobs that lose a write, meet an old block or run out of time. See `make test-sealed`."""

import os

import pytest

from cluster import assert_refused, wait_for
from sealing import broker_events, scratch_disk, upload

VM = True
MIB = 1 << 20


def written(bundle, mib):
    """Waits until the job's scratch disk holds so much, and returns it."""
    wait_for(lambda: (disk := scratch_disk(bundle)) and disk.stat().st_blocks * 512 > mib * MIB)
    return scratch_disk(bundle)


def test_an_old_scratch_block_that_is_put_back_leaves_no_result(cluster, laptop):
    script = """#SBATCH --signal=B:USR1@1
        rewrite() {
            yes new | dd of=/tmp/file bs=1M count=4 iflag=fullblock conv=fsync,notrunc
            dd if=/dev/zero of=/tmp/mark bs=1M count=4 conv=fsync
            while dd if=/tmp/file of=/dev/shm/copy bs=1M iflag=direct; do
                [ "$(md5sum </dev/shm/copy)" = "${sum:=$(md5sum </tmp/file)}" ] || break
            done
            exit 0
        }
        trap rewrite USR1
        yes old | dd of=/tmp/file bs=1M count=4 iflag=fullblock conv=fsync
        dd if=/dev/zero of=/tmp/first bs=1M count=4 conv=fsync
        sleep 900 & wait
    """
    bundle = upload(cluster, laptop.seal(script, "--scratch=64M"))
    job = cluster.submit(bundle / "job.sbatch")
    with written(bundle, 8).open("r+b", buffering=0) as disk:
        old = disk.read()
        cluster.run("scancel", "--batch", "--signal=USR1", job)
        written(bundle, 12)
        # Only the rewritten file goes back: no other whole MiB has changed in every block.
        count = 0
        for start in range(0, 64 * MIB, MIB):
            then, now = old[start : start + MIB], os.pread(disk.fileno(), MIB, start)
            blocks = [(then[at : at + 4096], now[at : at + 4096]) for at in range(0, MIB, 4096)]
            if all(any(before) and before != after for before, after in blocks):
                count += os.pwrite(disk.fileno(), then, start) // MIB
    assert count >= 3
    assert_refused(cluster.wait(job), "the scratch disk was changed")
    assert "missing" in laptop.rejection(bundle)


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
        ("fallocate -l 9G big; rm big", [], "filled the guest"),
        ("cat /dev/zero >cut; rm cut", ["--scratch=64M"], "filled the guest"),
        ("sh -c 'kill -BUS $$'", [], "got SIGBUS"),
        ("tail /dev/zero", [], "out of memory"),
    ],
)
def test_a_loss_that_the_script_ignores_fails_it(cluster, laptop, script, options, reason):
    bundle = upload(cluster, laptop.seal(f"{script}; echo done", *options))
    job = cluster.submit(bundle / "job.sbatch")
    after = cluster.submit(f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap=:")
    assert (cluster.wait(job).state, cluster.wait(after).state) == ("FAILED", "CANCELLED")
    assert (laptop.unseal(bundle, code=1) / "stdout").read_text() == "done\n"
    assert reason in laptop.said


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
