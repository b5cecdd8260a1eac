"""`teesched image build`, and what `doctor` makes of an image."""

import json
import os
import shutil
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

import evidence
from cluster import ROOT, TEESCHED

IMAGE = ROOT / "build/guest"
BUILT = json.loads((IMAGE / "image.json").read_text())
VERSION = BUILT["kernel"]
KERNEL = next((ROOT / "build/kernel").glob(f"*/boot/vmlinuz-{VERSION}")).parents[1]


def build(folder, kernel, *options, **keywords):
    argv = [TEESCHED, "image", "build", "-o", folder / "out", "--kernel", kernel, "--json"]
    return subprocess.run([*argv, *options], capture_output=True, text=True, **keywords)


def kernel_without(folder, *names):
    absent = shutil.ignore_patterns(*names, "gpu", "media", "sound", "wireless")
    return shutil.copytree(
        KERNEL, folder / "kernel", symlinks=True, ignore=absent, copy_function=os.symlink
    )


def faults(image, tee="sev", emulated="true"):
    """What `doctor` fails a platform with this image for."""
    site = image.parent / "site.toml"
    site.write_text(f'[platform.p]\ntee = "{tee}"\nemulated = {emulated}\nqemu.image = "{image}"\n')
    check = [ROOT / "build/teesched-launch", "check", "--config", site]
    return " ".join(json.loads(subprocess.check_output(check))["p"])


def test_the_image_is_reproducible_and_readable_whatever_the_umask(tmp_path):
    assert json.loads(build(tmp_path, KERNEL, umask=0o077).stdout) == BUILT
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o755, 0o644}


@pytest.mark.parametrize(
    ("archive", "init"), [("initramfs.cpio", "init"), ("sealed.cpio", "sealed-init")]
)
def test_an_initramfs_holds_a_static_init_and_nothing_of_this_machine(archive, init):
    listed = subprocess.check_output(["busybox", "cpio", "-tF", IMAGE / archive], text=True).split()
    assert [name for name in listed if not name.startswith("modules")] == [
        "dev",
        "dev/null",
        "init",
    ]
    program = ROOT / f"build/teesched-{init}"
    assert program.read_bytes() in (IMAGE / archive).read_bytes()
    with program.open("rb") as file:
        assert not list(ELFFile(file).iter_segments("PT_INTERP"))


def test_a_dropped_driver_is_named_and_a_dropped_cipher_is_not_missed(tmp_path):
    groups = [
        "base",
        "overlay",
        "network",
        "link",
        "sev-snp",
        "tdx",
        "idle-poll",
        "scratch",
        "data",
    ]
    assert BUILT["drivers"] == groups
    done = build(tmp_path, kernel_without(tmp_path, "ghash*", "tdx-guest*"))
    assert set(groups) - set(json.loads(done.stdout)["drivers"]) == {"tdx"}
    assert "has no tdx driver, so TDX receipts will hold no quote" in done.stderr


def test_a_directory_without_a_kernel_is_refused(tmp_path):
    done = build(tmp_path, tmp_path)
    assert done.returncode == 1
    assert "holds no kernel" in done.stderr


@pytest.mark.parametrize(
    ("version", "name", "change", "message"),
    [
        ("6.11.9", "config", bytes, "Linux 6.11.9 is too old"),
        ("6.12.1", "config", lambda b: b.replace(b"P_FILTER=y", b""), "CONFIG_SECCOMP_FILTER=y"),
        ("6.12.1", "vmlinuz", lambda b: b.replace(b"HdrS", b"ARMd"), "not an x86 kernel"),
        ("6.12.1", "vmlinuz", lambda b: b[: 1 << 20], "cut short"),
        ("7.0.1", "config", bytes, "lacks virtio_"),
    ],
)
def test_a_kernel_that_cannot_work_is_refused(tmp_path, version, name, change, message):
    modules = tmp_path / f"lib/modules/{version}"
    modules.mkdir(parents=True)
    (modules / "modules.builtin").write_text(
        "" if version == "7.0.1" else "virtio_pci.ko\nvirtio_console.ko\nvirtiofs.ko\ndummy.ko\n"
    )
    for each in ("config", "vmlinuz"):
        content = (KERNEL / f"boot/{each}-{VERSION}").read_bytes()
        (modules / each).write_bytes(change(content) if each == name else content)
    done = build(tmp_path, tmp_path)
    assert (done.returncode, list((tmp_path / "out").iterdir())) == (1, [])
    assert message in done.stderr


def test_an_images_firmware_is_the_one_that_its_tee_boots(tmp_path):
    (tmp_path / "none.fd").write_bytes(bytes(8192))
    assert "serves no TEE" in build(tmp_path, KERNEL, f"--firmware={tmp_path}/none.fd").stderr
    (tmp_path / "amd.fd").write_bytes(evidence.firmware())
    manifest = json.loads(build(tmp_path, KERNEL, f"--firmware={tmp_path}/amd.fd").stdout)
    assert manifest["firmware"] == ["sev", "sev-es", "sev-snp"]
    (tmp_path / "out/.teesched-build").mkdir()
    assert json.loads(build(tmp_path, KERNEL).stdout) == manifest
    assert not (tmp_path / "out/.teesched-build").exists()
    for tee, boots_it in (("sev-snp", True), ("tdx", False)):
        faults(tmp_path / "out", tee, emulated="false")
        launch = [TEESCHED, "launch", f"--config={tmp_path}/site.toml", "--platform=p", "--dry-run"]
        shown = subprocess.check_output([*launch, "--", "true"], text=True)
        assert (f"-bios {tmp_path}/out/firmware.fd" in shown) == boots_it


def test_doctor_fails_an_image_that_no_job_can_boot(launcher):
    image = launcher.base / "guest"
    assert faults(image) == ""
    old = (ROOT / "tests/launcher/data/image-1.json").read_bytes()
    older = json.dumps(BUILT | {"protocol": BUILT["protocol"] - 1}).encode()
    for name, content, fault in [
        ("image.json", old, "is from another version of teesched"),
        ("image.json", older, "is from another version of teesched"),
        ("initramfs.cpio", b"cut", "has lost or changed initramfs.cpio"),
    ]:
        (image / name).write_bytes(content)
        assert f"{fault}; run `teesched image build -o {image}`" in faults(image)
        shutil.copy(IMAGE / name, image)
    if os.geteuid() == 0:
        (image / "vmlinuz").chmod(0o640)
        assert "users cannot read the guest image" in faults(image)
