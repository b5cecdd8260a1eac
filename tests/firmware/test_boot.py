"""The firmware of a real job's bundle, byte for byte, under QEMU and a host that may cheat."""

import json
import select
import subprocess

import pytest

from cluster import ROOT

OWN_BROKER = True
PATIENCE_S = 300
# What the sealed init says first under SEV-SNP's options, where there is no such chip.
INIT_RAN = b"sev-snp"


@pytest.fixture(scope="module")
def bundle(laptop):
    bundle = laptop.seal("true", emulated=False)
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "options").write_text(manifest["kernel_options"]["sev_snp"])
    return bundle


def boot(bundle, *more, firmware=None, **changes):
    """The first that the firmware or init says. A change is what to offer instead, or None."""
    items = {"kernel": "vmlinuz", "initramfs": "sealed.cpio", "options": "options"} | changes
    argv = ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-m", "256M"]
    argv += ["-machine", "q35,smm=off", "-accel", "tcg,thread=single", "-cpu", "max,la57=off"]
    argv += ["-bios", firmware or "firmware.fd", "-chardev", "stdio,id=out,mux=on"]
    argv += ["-serial", "chardev:out", "-device", "virtio-serial-pci"]
    argv += ["-device", "virtserialport,chardev=out", *more]
    for name, file in items.items():
        argv += ["-fw_cfg", f"name=opt/teesched/{name},file={file}"] * bool(file)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(argv, cwd=bundle, **pipes) as qemu:
        try:
            said, patience_s = b"", PATIENCE_S
            while select.select([qemu.stdout], [], [], patience_s)[0]:
                part = qemu.stdout.read(4096)
                assert part, said
                said, patience_s = said + part, 1
            return said
        finally:
            qemu.kill()


def changed(bundle, name):
    """A copy of the same size, whose last byte differs."""
    content = (bundle / name).read_bytes()
    (bundle / "changed").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    return "changed"


def test_it_boots_the_measured_kernel_and_ignores_all_else_on_offer(bundle):
    """The shim is another EFI program, and OVMF would start it or the kernel of `-kernel`."""
    shim, kernel = changed(bundle, "vmlinuz"), ROOT / "build/guest/vmlinuz"
    offers = ["-fw_cfg", f"name=etc/boot/shim,file={shim}", "-fw_cfg", f"name=opt/shim,file={shim}"]
    offers += ["-kernel", kernel, "-append", "console=ttyS0 rdinit=/absent"]
    offers += ["-drive", f"if=virtio,format=raw,readonly=on,file={shim}"]
    said = boot(bundle, *offers)
    assert INIT_RAN in said
    assert b"Linux version" not in said


@pytest.mark.parametrize("withheld", [False, True])
@pytest.mark.parametrize(
    ("item", "file", "what"),
    [
        ("kernel", "vmlinuz", "the kernel"),
        ("initramfs", "sealed.cpio", "the initramfs"),
        ("options", "options", "the kernel's command line"),
    ],
)
def test_it_halts_on_a_wrong_or_withheld_part(bundle, item, file, what, withheld):
    # The right files stay on offer in the usual way.
    usual = ["-kernel", "vmlinuz", "-initrd", "sealed.cpio"]
    said = boot(bundle, *usual, **{item: None if withheld else changed(bundle, file)})
    assert said.decode() == f"teesched-firmware: {what} is not the measured one\n"


@pytest.mark.parametrize(
    ("more", "check"),
    [
        (["-smp", "2"], "ProcessorNumber == "),
        (["-m", "64M"], "may_be_ram"),
        (["-machine", "pc", "-m", "3500M"], "may_be_ram"),
    ],
)
def test_it_halts_on_another_count_of_cpus_or_an_unsafe_memory_map(bundle, more, check):
    said = boot(bundle, *more).decode()
    assert said.startswith("ASSERT [PlatformPei]")
    assert check in said


def test_with_a_blank_table_it_boots_nothing(bundle):
    assert b"cpus <= " in boot(bundle, firmware=ROOT / "build/teesched-firmware.fd")
