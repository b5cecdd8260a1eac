"""What the firmware makes of the memory map that a TDX host gives it."""

import struct
import subprocess

import pytest

from cluster import ROOT

GIB, MIB = 1 << 30, 1 << 20
RAM, DEVICE, UNACCEPTED = 0, 1, 7
HANDOFF = struct.pack("<HH4xI44x", 1, 56, 9)
END = struct.pack("<HH4x", 0xFFFF, 8)


@pytest.fixture(scope="module")
def rewrite(tmp_path_factory):
    subprocess.run(["make", "--silent", "-C", ROOT, "build/edk2/headers"], check=True)
    program, headers = tmp_path_factory.mktemp("hob") / "td_hob", ROOT / "build/edk2/headers/MdePkg"
    folders = [ROOT / "image/firmware", headers / "Include", headers / "Include/X64"]
    flags = ["-Wall", "-Werror", "-fshort-wchar", "-fsanitize=address,undefined"]
    flags += ["-fno-sanitize-recover", *(f"-I{folder}" for folder in folders)]
    subprocess.run(["cc", *flags, ROOT / "tests/firmware/td_hob.c", "-o", program], check=True)

    def run(given):
        done = subprocess.run([program], input=given, capture_output=True)
        assert done.stderr == b""
        return None if done.returncode else done.stdout

    return run


def hob(ranges):
    described = (struct.pack("<HH20xIIQQ", 3, 48, kind, 7, a, b - a) for kind, a, b in ranges)
    return HANDOFF + b"".join(described) + END


def ranges_in(listed):
    found = []
    for at in range(len(HANDOFF), len(listed), 48):
        if listed[at:].startswith(END):
            return found
        kind, start, size = struct.unpack_from("<24xI4xQQ", listed, at)
        found.append((kind, start, start + size))
    raise AssertionError("the list has no end")


def as_qemu_gives(low, high=0):
    """The firmware's metadata says which pages QEMU adds (tdx_finalize_vm)."""
    firmware = (ROOT / "build/teesched-firmware.fd").read_bytes()
    at = firmware.rindex(b"TDVF")
    sections = struct.iter_unpack("<8xQQI4x", firmware[at + 16 :][: 32 * firmware[at + 12]])
    ranges, end = [], 0
    for start, size, _ in sorted(section for section in sections if section[2] >= 2):
        ranges += [(UNACCEPTED, end, start)] * (start > end) + [(RAM, start, end := start + size)]
    return ranges + [(UNACCEPTED, end, low)] + [(UNACCEPTED, 4 * GIB, 4 * GIB + high)] * (high > 0)


def pages(ranges):
    """The ranges, with neighbours of one kind joined."""
    joined = ranges[:1]
    for kind, start, end in ranges[1:]:
        joins = (kind, start) == (joined[-1][0], joined[-1][2])
        joined.append((kind, joined.pop()[1] if joins else start, end))
    return joined


@pytest.mark.parametrize(("low", "high"), [(224 * MIB, 0), (2750 * MIB, 0), (2 * GIB, 4000 * GIB)])
def test_an_honest_map_keeps_its_meaning(rewrite, low, high):
    given = as_qemu_gives(low, high)
    assert ranges_in(rewrite(hob(given))) == pages(given)


@pytest.mark.parametrize("kind", [RAM, DEVICE, UNACCEPTED])
def test_the_host_chooses_the_size_and_not_the_kind_of_any_page(rewrite, kind):
    assert ranges_in(rewrite(hob([(kind, 0, GIB)]))) == pages(as_qemu_gives(GIB))


@pytest.mark.parametrize(
    "given",
    [
        pytest.param(hob([(UNACCEPTED, 0, GIB), (DEVICE, 64 * MIB, 65 * MIB)]), id="overlap"),
        pytest.param(hob([(UNACCEPTED, 0, 16 * MIB)]), id="too little"),
        pytest.param(hob([(UNACCEPTED, 0, 4 * GIB - MIB)]), id="over the devices"),
        pytest.param(hob([(UNACCEPTED, 0, GIB + 1)]), id="part of a page"),
        pytest.param(hob([(UNACCEPTED, 0, GIB), (UNACCEPTED, 4 * GIB, 1 << 47)]), id="shared bit"),
        pytest.param(hob([(RAM, 0, GIB), (RAM, GIB, (1 << 64) + GIB // 2)]), id="wraps"),
        pytest.param(hob([(RAM, 0, GIB)])[:-8] + struct.pack("<HH44x", 5, 48) + END, id="volume"),
        pytest.param(hob([(RAM, n * MIB, (n + 1) * MIB) for n in range(200)])[:8192], id="endless"),
        pytest.param(b"", id="none"),
    ],
)
def test_any_other_map_is_refused(rewrite, given):
    assert rewrite(given) is None
