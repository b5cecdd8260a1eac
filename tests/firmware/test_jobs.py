"""Sealed jobs under the firmware, from `seal` to `unseal`."""

import pytest

from sealing import upload

VM = True
SCRIPT = """nproc
ls /sys/firmware
ls /sys/class/dmi/id /sys/hypervisor/type 2>/dev/null
cat /sys/devices/system/clocksource/clocksource0/available_clocksource >/output/clocks
"""


def assert_ran(laptop, bundle, cpus):
    """An emulated guest has EFI only from this firmware, and no table of the host's reaches it."""
    result = laptop.unseal(bundle)
    assert (result / "stdout").read_text().split() == [str(cpus), "efi", "memmap"]
    assert "acpi_pm" in (result / "output/clocks").read_text()


def test_a_job_runs_under_it_through_sbatch(cluster, laptop):
    bundle = upload(cluster, laptop.seal(SCRIPT))
    assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
    assert_ran(laptop, bundle, 1)


@pytest.mark.slow
def test_all_of_six_cpus_start_with_memory_above_4_gib(laptop):
    bundle = laptop.seal("#SBATCH -c 6\n" + SCRIPT)
    site = laptop.write("site.toml", '[platform.p]\ntee = "sev-snp"\nemulated = true\n')
    laptop.teesched("launch", "--config", site, "--platform=p", "--mem=5G", "--bundle", bundle)
    assert_ran(laptop, bundle, 6)
