"""What goes into the initramfs of a sealed guest, which `teesched seal` puts in each bundle."""

import os
import shutil
import sys
from pathlib import Path

from teesched.image.kernel import Kernel

NAME = "sealed.cpio"
# This guest has no console, so its init starts with no streams, and opens this in their place.
FILES = ("dev/null",)
# No driver for a network or for shared files is among them. aesni_intel does not load without
# AES-NI, so a host cannot force a cipher whose table look-ups it could watch.
_BASE = ["virtio_pci", "virtio_console", "virtio_blk", "dm_verity", "squashfs", "overlay", "dummy"]
_SCRATCH = ["aesni_intel", "dm_integrity", "dm_crypt", "crc32c_generic", "ext4"]


def groups(linux: Kernel, ordinary: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the modules by group. The report drivers are those of an ordinary guest."""
    reports = {tee: ordinary[tee] for tee in ("sev-snp", "tdx") if tee in ordinary}
    if "sev-snp" in reports:
        # Its driver encrypts each request with whichever AES is loaded by then.
        reports["sev-snp"] = ["aesni_intel", *reports["sev-snp"]]
    scratch = {"scratch": _SCRATCH} if all(map(linux.has, _SCRATCH)) else {}
    return {"base": _BASE} | scratch | reports


def programs(linux: Kernel, ordinary_init: Path) -> dict[str, Path]:
    """Return the programs by name; or none, with a warning, if there can be no sealed guest."""
    init = ordinary_init.with_name("teesched-sealed-init")
    mke2fs = shutil.which("mke2fs", path=f"/usr/sbin:/sbin:{os.environ.get('PATH', '')}")
    missing = [f"the module {name}" for name in [*_BASE, "aesni_intel"] if not linux.has(name)]
    missing += [] if init.exists() else [str(init)]
    if mke2fs and not missing:
        return {"init": init, "mke2fs": Path(mke2fs)}
    lacking = ", ".join(missing) or "mke2fs, from e2fsprogs"
    print(f"teesched: warning: to seal jobs with this image, add {lacking}", file=sys.stderr)
    return {}
