"""Each SSE and AVX instruction must give the CPU's own result under the counter."""

import itertools
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    " avx2 " not in Path("/proc/cpuinfo").read_text(), reason="the CPU has no AVX2"
)

DATA_DISTANCE = 1 << 24
# Ranges of opcodes after 0F, 0F 38 and 0F 3A.
OPCODES = {
    1: [(0x10, 0x17), (0x28, 0x2F), (0x50, 0x76), (0x7C, 0x7F), (0xC2, 0xC6), (0xD0, 0xFE)],
    2: [(0x00, 0x47), (0x58, 0x5A), (0x78, 0x79), (0x8C, 0x8E), (0x96, 0xBF)],
    3: [(0x00, 0x4C)],
}
# Those to which the bit W matters. Valgrind aborts on some others that have it set.
WITH_W = {
    1: {0x2A, 0x2C, 0x2D, 0x6E, 0x7E},
    2: {0x45, 0x47, 0x8C, 0x8E, *range(0x96, 0xC0)},
    3: {0x00, 0x01, 0x16, 0x22},
}
WITH_IMMEDIATE = {0x70, 0x71, 0x72, 0x73, 0xC2, 0xC4, 0xC5, 0xC6}
# The bits R, X and B of REX, and the bytes from ModRM on. Those from 71 to 73 need a reg of 2.
REGISTERS = [(0b000, b"\xd1"), (0b101, b"\xcb")]
INDEXED = (0b110, b"\x4c\x53\x10")
RELATIVE = (0b000, b"\x0d")
# `addpd %xmm14, %xmm15` makes the block one of those that stubs run.
ARITHMETIC = bytes.fromhex("66450f58fe")


def openings(table, prefix, w, rxb):
    """What comes before the opcode, for SSE and for each form of AVX."""
    legacy = [b"", b"\x66", b"\xf3", b"\xf2"][prefix] + bytes([0x40 | w << 3 | rxb, 0x0F])
    yield legacy + [b"", b"\x38", b"\x3a"][table - 1]
    for source, is_long in itertools.product([0, 5], [0, 1]):
        last = (~source & 15) << 3 | is_long << 2 | prefix
        if (table, w, rxb) == (1, 0, 0):
            yield bytes([0xC5, 0x80 | last])
        else:
            yield bytes([0xC4, (~rxb & 7) << 5 | table, w << 7 | last])


def encodings():
    for table, ranges in OPCODES.items():
        opcodes = [opcode for low, high in ranges for opcode in range(low, high + 1)]
        forms = itertools.product(opcodes, range(4), [0, 1], [*REGISTERS, INDEXED, RELATIVE])
        for opcode, prefix, w, (rxb, operand) in forms:
            if w and opcode not in WITH_W[table]:
                continue
            immediate = b"\x05" * (table == 3 or (table == 1 and opcode in WITH_IMMEDIATE))
            for opening in openings(table, prefix, w, rxb):
                code = ARITHMETIC + opening + bytes([opcode]) + operand
                if (rxb, operand) == RELATIVE:
                    code += (DATA_DISTANCE - len(code) - 4 - len(immediate)).to_bytes(4, "little")
                yield (code + immediate).hex()


def results(profiler, lines, rounding=0, counted=False):
    tool = f"--tool={'../' * 16}{profiler.tools}/teesched-count"
    valgrind = ["valgrind", "--quiet", tool, "--fifo=/dev/null"] * counted
    done = profiler.execute([*valgrind, "instructions", str(rounding)], input="\n".join(lines))
    assert done.returncode == 0, done.stderr
    return dict(zip(lines, done.stdout.split(), strict=True))


@pytest.mark.parametrize("rounding", [0, 2], ids=["to nearest", "upward"])
def test_every_form_gives_the_cpus_result(profiler, rounding):
    native = results(profiler, list(encodings()), rounding)
    valid = [code for code, result in native.items() if result != "SIGILL"]
    counted = results(profiler, valid, rounding, counted=True)
    known = [code for code in valid if counted[code] != "SIGILL"]
    assert len(known) > 5000
    assert [code for code in known if counted[code] != native[code]] == []


@pytest.mark.parametrize(
    "code",
    [
        # vaddpd %ymm2, %ymm1, %ymm1; vmovq %rcx, %xmm2; vptest %ymm1, %ymm2; setz %al
        pytest.param("c5f558ca c4e1f96ed1 c4e27d17d1 0f94c0" * 3, id="between Valgrind's"),
        # ucomisd %xmm1, %xmm2; seta %al; subsd %xmm2, %xmm1; ucomisd %xmm1, %xmm2; seta %dl
        pytest.param("660f2ed1 0f97c0 f20f5cca 660f2ed1 0f97c2", id="read again"),
        # vmulps %ymm1, %ymm2, %ymm3; vmovups %ymm3, (%rbx); mov 20(%rbx), %rax;
        # mov %rcx, 8(%rbx); vaddps (%rbx), %ymm3, %ymm4
        pytest.param("c5ec59d9 c5fc111b 488b4314 48894b08 c5e45823", id="through memory"),
        # mulsd %xmm2, %xmm1; vaddpd %ymm1, %ymm1, %ymm3; vzeroupper; vsubpd %ymm3, %ymm1, %ymm2
        pytest.param("f20f59ca c5f558d9 c5f877 c5f55cd3", id="both widths"),
        # vfmadd231ps N(%rbx), %ymm2, %ymm1
        pytest.param("".join(f"c4e26db84b{4 * n:02x}" for n in range(15)), id="many operands"),
        # vfnmsub213sd %xmm3, %xmm2, %xmm1
        pytest.param("c4e2e9afcb" * 24, id="a long row"),
        # addps 4(%rbx), %xmm1
        pytest.param("0f584b04", id="misaligned"),
    ],
)
def test_instructions_in_a_row_give_the_cpus_result(profiler, code):
    lines = [code.replace(" ", "")]
    native = results(profiler, lines)
    assert "SIGILL" not in native.values()
    assert results(profiler, lines, counted=True) == native
