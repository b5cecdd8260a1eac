"""Reports and quotes laid out as the vendors specify, and signed with our own key or not at all.

They can never verify, since no vendor's root vouches for them. Every other check can be tried.
"""

import struct
import subprocess

TCB = bytes([3, 0, 0, 0, 0, 0, 8, 115])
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


def snp_report(folder, data=b"", policy=0x30000, tcb=TCB, chip=CHIP, launch_tcb=TCB):
    """A version 2 report, signed with the key that make_chip left in `folder`."""
    body = bytearray(0x2A0)
    struct.pack_into("<IIQ", body, 0, 2, 0, policy)
    fields = {
        0x34: b"\1",
        0x50: data,
        0x90: MEASUREMENT,
        0x180: tcb,
        0x1A0: chip,
        0x1F0: launch_tcb,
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
