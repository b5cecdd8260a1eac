"""The guest image: a kernel, and an initramfs that holds teesched-init and a few modules."""

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from teesched import userfiles
from teesched._core import TeeschedError
from teesched.image import cpio, kernel, package

FORMAT = 1

# What init loads, by the directory that it looks in. A guest needs the first, and can do without
# the others. sev-guest asks for its cipher by name, which is no recorded dependency.
MODULES = {
    "base": ["virtio_pci", "virtio_console", "virtiofs", "dummy"],
    "9p": ["9pnet_virtio", "9p"],
    "overlay": ["overlay"],
    "network": ["virtio_net"],
    "sev-snp": ["ctr", "ghash_generic", "gcm", "sev_guest"],
    "tdx": ["tdx_guest"],
}


def build(output: Path, init: Path, source: str | None, cache: Path | None) -> dict[str, Any]:
    """Write the image to `output` and return its manifest."""
    _check_replaceable(output)
    try:
        output.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=output, prefix=".build-")
    except OSError as error:
        raise TeeschedError(
            f"cannot write to {output}: {error.strerror}; run as its owner, or give -o DIR"
        ) from error
    with staging as scratch:
        linux = kernel.Kernel(package.unpacked(source, cache or Path(scratch) / "kernel"))
        files = {"vmlinuz": linux.packed(), "initramfs.cpio": _initramfs(linux, init)}
        if unpacked := linux.unpacked():
            files["vmlinux"] = unpacked
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        manifest = {"format": FORMAT, "kernel": linux.version, "sha256": digests}
        files["image.json"] = (json.dumps(manifest, indent=2) + "\n").encode()
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
            (Path(scratch) / name).chmod(0o644)
        # Running guests keep the old files, and nothing is replaced until all has been written.
        if "vmlinux" not in files:
            (output / "vmlinux").unlink(missing_ok=True)
        for name in files:
            (Path(scratch) / name).replace(output / name)
    return manifest


def _check_replaceable(output: Path) -> None:
    """A directory such as /boot has files of the same names."""
    manifest = output / "image.json"
    userfiles.check_replaceable(manifest, "guest image", b'"initramfs.cpio"')
    for name in () if manifest.exists() else ("vmlinuz", "vmlinux", "initramfs.cpio"):
        if os.path.lexists(output / name):
            raise TeeschedError(
                f"the guest image would overwrite {output / name}, which is not part of one; "
                "give another directory to -o"
            )


def _initramfs(linux: kernel.Kernel, init: Path) -> bytes:
    files = {"init": init.read_bytes()}
    for library in re.findall(r"(/\S+) \(0x", package.run("ldd", init).decode()):
        # The loader is named by its path. It finds libraries in a system directory.
        name = Path(library).name
        folder = "lib64" if name.startswith("ld-") else _library_folder(library)
        files[f"{folder}/{name}"] = Path(library).read_bytes()
    folders = []
    for group, names in MODULES.items():
        if missing := [name for name in names if not linux.has(name)]:
            if group == "base":
                raise TeeschedError(
                    f"Linux {linux.version} lacks {', '.join(missing)}; "
                    "use a general kernel, not a cloud one"
                )
            continue
        folders.append(f"modules/{group}")
        for index, (name, content) in enumerate(linux.modules(names).items()):
            files[f"modules/{group}/{index:02}-{name}.ko"] = content
    return cpio.archive(files, folders)


def _library_folder(library: str) -> str:
    system = library.startswith(("/lib", "/usr/lib"))
    return str(Path(library).parent).lstrip("/") if system else "lib"
