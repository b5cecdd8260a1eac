"""Site files whose platforms use the newer QEMU and firmware."""

import json
import shlex
import shutil
from pathlib import Path

import tomli_w

from hardware import tools

AMDSEV, ORDINARY, SECURE_BOOT = "OVMF.amdsev.fd", "OVMF.fd", "OVMF.inteltdx.ms.fd"


class Platforms:
    """Writes to `folder`. `newer` is tools.NEWER, where the user who launches can reach it."""

    def __init__(self, folder, newer=tools.NEWER):
        self.folder, self.newer = folder, newer
        self.site, self.record = folder / "site.toml", folder / "record"
        libraries, share = newer / "usr/lib/x86_64-linux-gnu", newer / "usr/share"
        self.qemu = self.script(
            "qemu",
            *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries),
            *(newer / "usr/bin/qemu-system-x86_64", "-L", share / "qemu", "-L", share / "seabios"),
        )

    def script(self, name, *argv):
        path = self.folder / name
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n')
        path.chmod(0o755)
        return path

    def stand_in(self, **options):
        program = shutil.copy(tools.HERE / "stand_in.py", self.folder)
        self.record.unlink(missing_ok=True)
        given = json.dumps({"qemu": self.qemu, "record": self.record} | options, default=str)
        return self.script("stand-in", "/usr/bin/python3", "-I", "-S", program, given)

    def running_qemu(self):
        """Its /proc directory, and the arguments that the launcher gave the stand-in."""
        record = json.loads(self.record.read_text())
        return Path(f"/proc/{record['pid']}"), record["words"]

    def firmware(self, name):
        return self.newer / "usr/share/ovmf" / name

    def write(self, tee, binary, firmware=None, emulated=False, **qemu):
        """The site file, whose one platform is called p."""
        firmware = self.firmware(firmware or (ORDINARY if tee == "tdx" else AMDSEV))
        qemu = json.loads(json.dumps(qemu | {"binary": binary, "firmware": firmware}, default=str))
        platform = {"tee": tee, "emulated": emulated, "qemu": qemu}
        self.site.write_text(tomli_w.dumps({"platform": {"p": platform}}))
        return self.site

    def launch(self, *options):
        """The words that go before a command."""
        launcher = tools.BUILD / "teesched-launch"
        return [launcher, "run", f"--config={self.site}", "--platform=p", *options, "--"]
