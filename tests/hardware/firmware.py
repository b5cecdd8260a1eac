"""Debian's builds of OVMF boot the image under emulation. `make test-hardware` runs this."""

import math
import subprocess
import time

import pytest

from hardware import tools
from hardware.platforms import AMDSEV, ORDINARY, SECURE_BOOT, Platforms
from measuring import assert_agreement


@pytest.fixture(scope="module")
def platforms(tmp_path_factory):
    return Platforms(tmp_path_factory.mktemp("ovmf"))


def boot(platforms, firmware, binary, **settings):
    platforms.write("sev-snp", binary, firmware, emulated=True, **settings)
    argv, env = [*platforms.launch(), "echo", "ran"], {"XDG_DATA_HOME": platforms.folder}
    env["PATH"] = "/usr/bin:/bin"
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env)


def faults(platforms, tee, firmware):
    site = platforms.write(tee, platforms.qemu, firmware)
    argv = [tools.BUILD / "teesched-launch", "check", f"--config={site}"]
    return subprocess.check_output(argv, text=True)


@pytest.fixture(scope="module")
def boot_s(platforms):
    """How long a job takes through AmdSev, with the right hashes."""
    began = time.monotonic()
    job = boot(platforms, AMDSEV, platforms.stand_in())
    assert (job.returncode, job.stdout) == (0, "ran\n"), job.stderr
    return time.monotonic() - began


@pytest.mark.parametrize("wrong", ["kernel", "initrd", "append"])
def test_amdsev_boots_with_the_right_hashes_and_never_with_a_wrong_one(platforms, boot_s, wrong):
    patience_s = math.ceil(3 * boot_s)
    job = boot(platforms, AMDSEV, platforms.stand_in(wrong=wrong), boot_timeout_s=patience_s)
    assert (job.returncode, job.stdout) == (78, "")
    assert f"did not boot within {patience_s} s" in job.stderr


def test_ordinary_ovmf_ignores_a_wrong_hash_and_so_is_refused_for_amd(platforms):
    assert boot(platforms, ORDINARY, platforms.stand_in(wrong="initrd")).stdout == "ran\n"
    assert "does not check the kernel" in faults(platforms, "sev-snp", ORDINARY)
    assert "firmware" not in faults(platforms, "sev-snp", AMDSEV)


def test_ordinary_ovmf_serves_tdx_and_secure_boot_is_blamed(platforms):
    assert "firmware" not in faults(platforms, "tdx", ORDINARY)
    job = boot(platforms, SECURE_BOOT, platforms.qemu)
    assert (job.returncode, "one without Secure Boot" in job.stderr) == (78, True), job.stderr


def test_the_measurement_of_the_real_image_and_firmware_equals_the_public_tools(chip, platforms):
    # Debian's build starts a shim unchecked.
    assert_agreement(chip, tools.BUILD / "guest", platforms.firmware(AMDSEV), boot="warning")
