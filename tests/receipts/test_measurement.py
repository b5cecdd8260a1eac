"""`teesched verify --image --firmware` computes an SEV-SNP guest's launch measurement."""

import json
import shutil

import pytest

import evidence
from cluster import ROOT
from measuring import OPTIONS, assert_agreement, receipt, statuses, verify


@pytest.fixture
def image(tmp_path):
    (tmp_path / "vmlinuz").write_bytes(b"a kernel")
    (tmp_path / "initramfs.cpio").write_bytes(b"an initramfs")
    return tmp_path


@pytest.fixture
def firmware(tmp_path):
    (tmp_path / "OVMF.fd").write_bytes(evidence.firmware())
    return tmp_path / "OVMF.fd"


def test_it_equals_the_public_tools(chip, image, firmware):
    assert_agreement(chip, image, firmware)


def test_every_input_counts(chip, image, firmware):
    good = receipt(chip, image, firmware)
    changes = [
        {"cpus": 3},
        {"guest_features": 0x21},
        {"vcpu_type": {"family": 25, "model": 1, "stepping": 0}},
        {"kernel_options": f"{OPTIONS} cpuidle_haltpoll.force=1"},
    ]
    others = [good | {"settings": good["settings"] | change} for change in changes]
    assert statuses(chip, others, image, firmware) == [{"measurement": "failed"}] * len(changes)
    for file in (image / "vmlinuz", image / "initramfs.cpio", firmware):
        original = file.read_bytes()
        file.write_bytes(b"?" + original[1:])
        blamed = {"boot": "failed"} if file == firmware else {}
        assert statuses(chip, [good], image, firmware) == [{"measurement": "failed"} | blamed]
        file.write_bytes(original)


def test_a_host_that_owns_up_to_other_kernel_options_still_fails(chip, image, firmware):
    shell = receipt(chip, image, firmware, options=f"{OPTIONS} rdinit=/bin/sh")
    assert statuses(chip, [shell], image, firmware) == [{"boot": "failed", "measurement": "passed"}]


def test_a_receipt_is_held_to_its_own_images_options_and_firmware(chip, image, firmware):
    manifest = json.loads((ROOT / "build/guest/image.json").read_text())
    manifest["kernel_options"]["ordinary"] = "console=ttyS0 other=1"
    (image / "image.json").write_text(json.dumps(manifest | {"firmware": ["sev-snp"]}))
    own, ours = (
        receipt(chip, image, firmware, options=o) for o in ("console=ttyS0 other=1", OPTIONS)
    )
    passed = {"measurement": "passed"}
    assert statuses(chip, [own, ours], image, firmware) == [passed, passed | {"boot": "failed"}]
    shutil.copy(firmware, image / "firmware.fd")
    assert '"measurement"' in verify(chip, [own], f"--image={image}").stdout

    shutil.copy(ROOT / "tests/launcher/data/image-1.json", image / "image.json")
    assert statuses(chip, [own, ours], image, firmware) == [passed | {"boot": "failed"}, passed]
    assert "give --firmware" in verify(chip, [ours], f"--image={image}").stderr


def test_a_firmware_that_ignores_the_kernels_hash_fails(chip, image, firmware):
    firmware.write_bytes(evidence.firmware(checks_kernel=False))
    made = receipt(chip, image, firmware)
    assert statuses(chip, [made], image, firmware) == [{"boot": "failed", "measurement": "passed"}]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (evidence.firmware(measures_kernel=False), {}, "does not measure the kernel"),
        (bytes(8192), {}, "is no firmware for SEV-SNP"),
        (b"", {}, "is no firmware for SEV-SNP"),
        (evidence.firmware(), {"cpus": 0}, "0 vCPUs is not from 1 to 4096"),
        (evidence.firmware(), {"vcpu_type": None}, "give --measurement"),
    ],
    ids=["ordinary", "zeros", "empty", "no-cpus", "older-receipt"],
)
def test_what_cannot_be_measured_is_an_error(chip, image, firmware, content, settings, message):
    made = receipt(chip, image, firmware)
    made["settings"] |= settings
    firmware.write_bytes(content)
    run = verify(chip, [made], f"--image={image}", f"--firmware={firmware}")
    assert (run.returncode, run.stdout) == (1, "")
    assert message in run.stderr
