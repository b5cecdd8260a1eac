"""Whether a guest's pages split evenly over a host with two NUMA nodes.

The host is itself an emulated guest. In it the launcher starts QEMU, which is told to touch all of
its guest's memory and stay paused, and the kernel says where those pages lie.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from teesched.system import native

TARGET = 1.02

TWO_NODES = """#!/bin/bash
for word; do [[ $word =~ ^([0-9]+)M$ ]] && half=$((BASH_REMATCH[1] / 2))M; done
exec /usr/bin/qemu-system-x86_64 "${@/memory-backend=ram,/}" -smp 2,sockets=2 \\
    -object memory-backend-memfd,id=n0,size=$half,share=on -numa node,memdev=n0,cpus=0 \\
    -object memory-backend-memfd,id=n1,size=$half,share=on -numa node,memdev=n1,cpus=1
"""
TOUCH_AND_PAUSE = """#!/bin/bash
exec /usr/bin/qemu-system-x86_64 "${@/share=on/share=on,prealloc=on}" -S -pidfile /dev/shm/pid
"""
INSIDE = """
"$0" run --config=site.toml --platform=guest --mem=1 -- true &
until grep -s 'guest-memory.*dirty=57344 ' /proc/"$(cat /dev/shm/pid 2>&-)"/numa_maps; do
    kill -0 $! || exit
    sleep 1
done
kill $!
"""
SITE = """
[platform.host]
tee = "sev"
emulated = true
qemu.binary = "{folder}/host.sh"

[platform.guest]
tee = "sev"
emulated = true
mem_overhead_mib = 0  # The smallest guest: 57344 pages.
qemu.binary = "{folder}/guest.sh"
"""


def main() -> int:
    launcher = str(native.find("teesched-launch"))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("site.toml").write_text(SITE.format(folder=scratch))
        for name, script in {"host.sh": TWO_NODES, "guest.sh": TOUCH_AND_PAUSE}.items():
            Path(name).write_text(script)
            Path(name).chmod(0o755)
        host = [launcher, "run", "--config=site.toml", "--platform=host", "--cpus=2", "--"]
        mapping = subprocess.check_output(
            [*host, "sh", "-c", INSIDE, launcher], stdin=subprocess.DEVNULL, text=True, timeout=900
        )
    counts = dict(re.findall(r" N(\d)=(\d+)", mapping))
    pages = [int(counts.get(node, 0)) for node in "01"]
    ratio = max(pages) / max(min(pages), 1)
    print(f"policy {mapping.split()[1]}: {pages[0]} pages on node 0, {pages[1]} on node 1")
    print(f"fuller node / emptier node: {ratio:.2f} (target: at most {TARGET:.2f})")
    return int(ratio > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
