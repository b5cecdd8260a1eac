"""A `qemu.binary` that does what TEE hardware would, except protect: stand_in.py JSON ARGUMENT...

It takes the protection and the firmware off a real platform's command line, and becomes a real QEMU
with all the rest. It has the guest bounce its I/O, opens /dev/sev, and answers the launcher's
questions about protection. An emulated platform keeps its firmware, which gets the kernel's hashes.
The keys of JSON:

    qemu    the real QEMU
    record  a file for this process's id and the launcher's arguments
    wrong   which of the kernel, initrd and append gets a wrong hash
    touch   whether QEMU touches all of the guest's memory
    more    further arguments
    says    a line for the console
"""

import hashlib
import json
import os
import select
import socket
import struct
import sys
from pathlib import Path
from uuid import UUID

# From QEMU's target/i386/sev.c.
HASH_AREA = UUID("7255371f-3a3b-4b04-927b-1da6efa8d454").bytes_le
HASH_TABLE = UUID("9438d606-4f22-4cc9-b479-a793d411fd21").bytes_le
HASHES = {
    "append": UUID("97d02dd8-bd20-4c94-aa78-e7714d36ab2a").bytes_le,
    "initrd": UUID("44baf731-3a2f-4bd7-9af1-41e29169781d").bytes_le,
    "kernel": UUID("4de79437-abd2-427f-b835-d5b172d2045b").bytes_le,
}
ATTACHMENT = ",confidential-guest-support=cg"


def value(words, option):
    return words[words.index(option) + 1]


def hash_table(words, wrong):
    """The arguments that put it where the firmware's footer asks."""
    entries = b""
    for name, guid in HASHES.items():
        given = value(words, f"-{name}")
        content = f"{given}\0".encode() if name == "append" else Path(given).read_bytes()
        digest = hashlib.sha256(content + b"!" * (name == wrong)).digest()
        entries += guid + struct.pack("<H", 50) + digest
    table = os.memfd_create("hashes", 0)
    os.write(table, HASH_TABLE + struct.pack("<H", 18 + len(entries)) + entries)
    firmware = Path(value(words, "-bios")).read_bytes()
    (address,) = struct.unpack_from("<I", firmware, firmware.rindex(HASH_AREA) - 10)
    return ["-device", f"loader,file=/proc/self/fd/{table},addr={address},force-raw=on"]


def unprotected(words):
    """The rest of the line, and the object that was taken from it."""
    at = next(i for i, word in enumerate(words) if word.replace('"', "").count("-guest,"))
    rest = [word.replace(ATTACHMENT, "") for word in words[: at - 1] + words[at + 1 :]]
    # A QEMU that emulates a host aborts if a guest's OVMF writes CR8 while an interrupt waits.
    del rest[rest.index("-bios") : rest.index("-bios") + 2]
    rest[rest.index("-append") + 1] += " swiotlb=force"
    return rest, words[at]


def answers(protection):
    keys = dict(pair.split("=") for pair in protection.split(",") if "=" in pair)
    policy = {"snp-policy" if "snp" in protection else "policy": int(keys.get("policy", "0"), 0)}
    return {
        b"confidential-guest-support": "/objects/cg",
        b"attributes": 0,
        b"query-sev": {"enabled": True} | policy,
    }


def relay(launcher, qemu, known):
    while True:
        for source in select.select([launcher, qemu], [], [])[0]:
            if not (data := source.recv(65536)):
                return
            own = [answer for key, answer in known.items() if key in data and source is launcher]
            if own:
                launcher.sendall(json.dumps({"return": own[0]}).encode() + b"\n")
            else:
                (qemu if source is launcher else launcher).sendall(data)


def intercept_monitor(words, known):
    descriptor = int(next(w for w in words if "id=monitor" in w).rpartition("=")[2])
    launcher, (ours, theirs) = socket.socket(fileno=os.dup(descriptor)), socket.socketpair()
    if not os.fork():
        for other in set(range(256)) - {launcher.fileno(), ours.fileno()}:
            os.closerange(other, other + 1)
        try:
            relay(launcher, ours, known)
        finally:
            os._exit(0)
    os.dup2(theirs.fileno(), descriptor)


def main(options, words):
    if "-kernel" in words:
        Path(options["record"]).write_text(json.dumps({"pid": os.getpid(), "words": words}))
        print(options.get("says", ""), flush=True)
        protection = ""
        if ATTACHMENT in value(words, "-machine"):
            words, protection = unprotected(words)
            intercept_monitor(words, answers(protection))
        if protection.startswith("sev"):
            words += ["-object", "rng-random,id=sev,filename=/dev/sev"]
        if "-bios" in words:
            words += hash_table(words, options.get("wrong"))
        if options.get("touch"):
            words = [word.replace("share=on", "share=on,prealloc=on") for word in words]
        words += options.get("more", [])
    os.execv(options["qemu"], [options["qemu"], *words])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
