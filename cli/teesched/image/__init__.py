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
from teesched.image import cpio, kernel, package, sealed

FORMAT = 1

# What init loads, by the directory that it looks in. A guest needs the first, and can do without
# the others.
MODULES = {
    "base": ["virtio_pci", "virtio_console", "virtiofs", "dummy"],
    "9p": ["9pnet_virtio", "9p"],
    "overlay": ["overlay"],
    "network": ["virtio_net"],
    "sev-snp": ["sev_guest"],
    "tdx": ["tdx_guest"],
}
# Taken where the kernel has them. An older sev-guest asks for its cipher by name, which is no
# recorded dependency.
CIPHERS = {"sev-snp": ["ctr", "ghash_generic", "gcm"]}
# The kernel's command line turns it on, so it must be built in.
POLLING = "cpuidle_haltpoll"
# What a guest loses without each group of drivers.
LOSSES = {
    "9p": 'it cannot serve `qemu.file_sharing = "9p"`',
    "overlay": "containers cannot use overlays",
    "network": 'it cannot serve `network = "user"`',
    "sev-snp": "SEV-SNP receipts will hold no report",
    "tdx": "TDX receipts will hold no quote",
    "idle-poll": "idle vCPUs will not poll",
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
        groups = _groups(linux)
        files = {
            "vmlinuz": linux.packed(),
            "initramfs.cpio": _initramfs(linux, {"init": init}, groups),
        }
        if programs := sealed.programs(linux, init):
            files[sealed.NAME] = _initramfs(
                linux, programs, sealed.groups(linux, groups), sealed.FILES
            )
        if unpacked := linux.unpacked():
            files["vmlinux"] = unpacked
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        drivers = [*groups, *["idle-poll"] * linux.has_built_in(POLLING)]
        manifest = {
            "format": FORMAT,
            "kernel": linux.version,
            "drivers": drivers,
            "sha256": digests,
        }
        files["image.json"] = (json.dumps(manifest, indent=2) + "\n").encode()
        for name, content in files.items():
            (Path(scratch) / name).write_bytes(content)
            (Path(scratch) / name).chmod(0o644)
        # Running guests keep the old files, and nothing is replaced until all has been written.
        for name in {"vmlinux", sealed.NAME} - files.keys():
            (output / name).unlink(missing_ok=True)
        for name in files:
            (Path(scratch) / name).replace(output / name)
    return manifest


def _check_replaceable(output: Path) -> None:
    """A directory such as /boot has files of the same names."""
    manifest = output / "image.json"
    userfiles.check_replaceable(manifest, "guest image", b'"initramfs.cpio"')
    for name in () if manifest.exists() else ("vmlinuz", "vmlinux", "initramfs.cpio", sealed.NAME):
        if os.path.lexists(output / name):
            raise TeeschedError(
                f"the guest image would overwrite {output / name}, which is not part of one; "
                "give another directory to -o"
            )


def _groups(linux: kernel.Kernel) -> dict[str, list[str]]:
    """Return the modules of each group that this kernel can provide."""
    if missing := [name for name in MODULES["base"] if not linux.has(name)]:
        raise TeeschedError(
            f"Linux {linux.version} lacks {', '.join(missing)}; "
            "use a general kernel, not a cloud one"
        )
    return {
        group: [*filter(linux.has, CIPHERS.get(group, [])), *names]
        for group, names in MODULES.items()
        if all(map(linux.has, names))
    }


def _initramfs(
    linux: kernel.Kernel,
    programs: dict[str, Path],
    groups: dict[str, list[str]],
    empty_files: tuple[str, ...] = (),
) -> bytes:
    files = {name: path.read_bytes() for name, path in programs.items()}
    files |= dict.fromkeys(empty_files, b"")
    for library in re.findall(r"(/\S+) \(0x", package.run("ldd", *programs.values()).decode()):
        # The loader is named by its path. It finds libraries in a system directory.
        name = Path(library).name
        folder = "lib64" if name.startswith("ld-") else _library_folder(library)
        files[f"{folder}/{name}"] = Path(library).read_bytes()
    for group, names in groups.items():
        for index, (name, content) in enumerate(linux.modules(names).items()):
            files[f"modules/{group}/{index:02}-{name}.ko"] = content
    return cpio.archive(files, [f"modules/{group}" for group in groups])


def _library_folder(library: str) -> str:
    system = library.startswith(("/lib", "/usr/lib"))
    return str(Path(library).parent).lstrip("/") if system else "lib"
