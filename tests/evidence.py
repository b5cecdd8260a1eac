"""Reports and quotes laid out as the vendors specify, and signed with our own key or not at all.

They can never verify, since no vendor's root vouches for them. Every other check can be tried.
"""

import hashlib
import json
import lzma
import random
import struct
import subprocess
from uuid import UUID

# Exactly Milan's floor.
TCB = bytes([3, 0, 0, 0, 0, 0, 27, 222])
CHIP = bytes(range(64))
MEASUREMENT = bytes(range(100, 148))
AMD = "1.3.6.1.4.1.3704.1"


def openssl(*argv, **options):
    return subprocess.run(["openssl", *argv], check=True, capture_output=True, **options).stdout


def make_chip(folder):
    """Writes a key, and vcek.der, which certifies it for TCB and CHIP."""
    levels = {"3.1": TCB[0], "3.2": TCB[1], "3.3": TCB[6], "3.8": TCB[7]}
    extensions = [f"{AMD}.{arc}=ASN1:INTEGER:{level}" for arc, level in levels.items()]
    extensions.append(f"{AMD}.4=DER:{CHIP.hex()}")
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-384", "-nodes", "-keyout", "key"]
    added = [word for extension in extensions for word in ("-addext", extension)]
    certificate = ["-subj", "/CN=SEV-VCEK", "-outform", "der", "-out", "vcek.der"]
    openssl("req", "-x509", *key, *added, *certificate, cwd=folder)


def snp_report(
    folder, data=b"", policy=0x30000, tcb=TCB, chip=CHIP, launch_tcb=TCB, measurement=MEASUREMENT
):
    """A Milan's report of version 5, signed with the key that make_chip left in `folder`."""
    body = bytearray(0x2A0)
    struct.pack_into("<IIQ", body, 0, 5, 0, policy)
    fields = {
        0x34: b"\1",
        0x40: b"\x20",
        0x50: data,
        0x90: measurement,
        0x180: tcb,
        0x188: bytes([25, 1, 1]),
        0x1A0: chip,
        0x1F0: launch_tcb,
        0x1F8: struct.pack("<QQ", 2, 2),
    }
    for offset, value in fields.items():
        body[offset : offset + len(value)] = value
    # A DER sequence of the two integers R and S.
    signature = openssl("dgst", "-sha384", "-sign", folder / "key", input=body)
    r, s = signature[4 : 4 + signature[3]], signature[6 + signature[3] :]
    return bytes(body + r[::-1].ljust(72, b"\0") + s[::-1]).ljust(0x4A0, b"\0")


def sgx_quote(data=b"", debug=False):
    """A version 3 quote, with zeros for its signatures."""
    body = bytearray(384)
    body[48], body[64:96], body[320 : 320 + len(data)] = 2 * debug, MEASUREMENT[:32], data
    signatures = bytes(64 + 64 + 384 + 64) + struct.pack("<HHI", 0, 5, 0)
    header = struct.pack("<HH44x", 3, 2)
    return header + body + struct.pack("<I", len(signatures)) + signatures


def tdx_quote(data=b"", debug=False):
    """A version 4 quote, with zeros for its signatures."""
    body = bytearray(584)
    body[120], body[136:184], body[520 : 520 + len(data)] = debug, MEASUREMENT, data
    inner = bytes(384 + 64) + struct.pack("<HHI", 0, 5, 0)
    signatures = bytes(64 + 64) + struct.pack("<HI", 6, len(inner)) + inner
    header = struct.pack("<HHI40x", 4, 2, 0x81)
    return header + body + struct.pack("<I", len(signatures)) + signatures


def binding(receipt):
    """The report data of a receipt without fractions in its decision."""
    bound = [receipt[key] for key in ("decision", "job_id", "step_id", "task")]
    text = "teesched receipt 1\n" + json.dumps(bound, sort_keys=True, separators=(",", ":"))
    data = hashlib.sha512(text.encode()).digest()
    if not (roster := receipt.get("roster")):
        return data
    data = b"teesched roster 1\n" + data + struct.pack("<I", roster["own"])
    for guest in roster["guests"]:
        name = guest["node"].encode()
        data += struct.pack("<I", len(name)) + name + bytes.fromhex(guest["key"])
    return hashlib.sha512(data).digest()


def firmware(measures_kernel=True, checks_kernel=True, more_code=b""):
    """Random bytes with the tables that OVMF has for SEV-SNP (OvmfPkg/ResetVector in edk2)."""
    # Address, size and kind: memory, secrets, CPUID, calling area, kernel hashes, memory.
    sections = [(0x800000, 0x9000, 1), (0x80D000, 0x1000, 2), (0x80E000, 0x1000, 3)]
    sections += [(0x80F000, 0x1000, 4), *[(0x810000, 0x1000, 16)] * measures_kernel]
    sections += [(0x811000, 0xF000, 1)]
    metadata = struct.pack("<4sIII", b"ASEV", 16 + 12 * len(sections), 1, len(sections))
    metadata += b"".join(struct.pack("<III", *section) for section in sections)

    def entry(guid, data):
        return data + struct.pack("<H", len(data) + 18) + UUID(guid).bytes_le

    table = entry("dc886566-984a-4798-a75e-5585a7bf67cc", struct.pack("<I", 4096))
    table += entry("7255371f-3a3b-4b04-927b-1da6efa8d454", struct.pack("<II", 0x810C00, 0x400))
    table += entry("00f771de-1a7e-4fcb-890e-68c77e2fb44e", struct.pack("<I", 0x80B004))
    footer = entry("96b582de-1fb2-45f7-baea-a366c55a082d", table) + bytes(32)
    # The code that checks a kernel is in a packed section, and names the kernel's hash.
    code = UUID("4de79437-abd2-427f-b835-d5b172d2045b").bytes_le * checks_kernel + bytes(100)
    code += more_code
    section = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le + bytes(4)
    packed = lzma.compress(code, lzma.FORMAT_ALONE)
    section += packed[:5] + struct.pack("<Q", len(code)) + packed[13:]
    body = random.Random(0).randbytes(7 * 4096 - len(section)) + section
    return body + metadata.ljust(4096 - len(footer)) + footer
