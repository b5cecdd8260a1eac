"""A host that puts an old copy of the scratch disk back."""

import os

from cluster import assert_refused, wait_for
from sealing import scratch_disk, upload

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
        # dm-integrity's superblock, which its tags follow.
        assert b"integrt" not in old
        assert os.pwrite(disk.fileno(), old, 0) == len(old)
    assert_refused(cluster.wait(job), "the scratch disk was changed")
    assert "missing" in laptop.rejection(bundle)
