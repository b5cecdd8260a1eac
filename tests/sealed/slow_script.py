"""Slurm's variables in a sealed guest for each way to ask for CPUs, and very large scripts."""

import pytest

from sealing import upload

VM = True
SCRIPT = (
    "#!/bin/sh\n#SBATCH -t5 --mem-per-cpu=64 {}\nenv | grep -E '^SLURM_.*(TASKS|PER|NODES|CPUS)'\n"
)


@pytest.mark.parametrize(
    "words",
    ["", "-c2", "--mincpus=2", "-n2 --ntasks-per-node=2", "-N1 --hint=nomultithread"],
)
def test_the_same_counts_are_set_to_the_same_values(cluster, laptop, words):
    native = cluster.batch(cluster.write("job.sh", SCRIPT.format(words)))
    bundle = upload(cluster, laptop.seal(SCRIPT.format(words), header=""))
    assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
    sealed = (laptop.unseal(bundle) / "stdout").read_text()
    assert "SLURM_MEM_PER_CPU=64\n" in sealed
    assert sorted(sealed.split()) == sorted(native.output.split())


@pytest.mark.parametrize("first", ["#!/bin/sh", "#!/bin/python3"])
@pytest.mark.parametrize("piece", ["$(", "<<a\n", "eval ", "SLURM_A ", "'srun ", "a=$a$a;"])
def test_a_large_odd_script_is_read_in_time(laptop, first, piece):
    laptop.write("job.sh", f"{first}\n{piece * ((1 << 20) // len(piece))}")
    with laptop.start("seal", "job.sh", "--root=absent", "-o", "new") as seal:
        try:
            assert seal.wait(timeout=60) == 1
        finally:
            seal.kill()
