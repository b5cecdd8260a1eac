"""A kernel and its modules, as a distribution lays them out."""

import gzip
import lzma
import re
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path

from teesched._core import TeeschedError
from teesched.image.package import run

# An ELF note of Xen's, type 18, is the entry point by which QEMU boots an unpacked kernel.
_PVH_NOTE = re.compile(rb"\x04\0\0\0[\x04\x08]\0\0\0\x12\0\0\0Xen\0")


class Kernel:
    """The newest kernel under `root`."""

    def __init__(self, root: Path) -> None:
        found = [
            (image, modules)
            for modules in [*root.glob("lib/modules/*"), *root.glob("usr/lib/modules/*")]
            for image in (root / f"boot/vmlinuz-{modules.name}", modules / "vmlinuz")
            if image.is_file()
        ]
        if not found:
            raise TeeschedError(
                f"{root} holds no kernel; it needs boot/vmlinuz-VERSION and lib/modules/VERSION"
            )
        self._image, modules = max(found, key=lambda pair: _numbers(pair[1].name))
        self.version = modules.name
        if _numbers(self.version) < [6, 6]:
            raise TeeschedError(
                f"Linux {self.version} cannot share files as a job needs; use 6.12 or later"
            )
        self._files = {_module_name(path.name): path for path in sorted(modules.rglob("*.ko*"))}
        built_in = (modules / "modules.builtin").read_text().split()
        self._built_in = {_module_name(Path(path).name) for path in built_in}

    def packed(self) -> bytes:
        return self._image.read_bytes()

    def unpacked(self) -> bytes | None:
        """Return the kernel as ELF, if QEMU can boot that (Documentation/arch/x86/boot.rst)."""
        image = self.packed()
        if image[0x202:0x206] != b"HdrS":
            raise TeeschedError(f"{self._image} is not an x86 kernel; use one for amd64")
        offset, length = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1F1] + 1) * 512 + offset
        # The last four bytes are the unpacked size, which only gzip counts as its own.
        payload = image[start : start + length]
        elf = _decompress(payload if payload.startswith(b"\x1f\x8b") else payload[:-4])
        return elf if elf and _PVH_NOTE.search(elf) else None

    def has(self, module: str) -> bool:
        return module in self._files or module in self._built_in

    def has_built_in(self, module: str) -> bool:
        return module in self._built_in

    def modules(self, names: Iterable[str]) -> dict[str, bytes]:
        """Return the modules that are not built in, each after those that it depends on."""
        ordered: dict[str, bytes] = {}
        for name in names:
            if name in self._built_in:
                continue
            content = _decompress(self._files[name].read_bytes()) if self.has(name) else None
            if not content:
                raise TeeschedError(f"cannot read the module {name}; install zstd, or check it")
            depends = re.search(rb"\0depends=([\w,-]+)\0", content)
            if depends:
                ordered |= self.modules(map(_module_name, depends[1].decode().split(",")))
            ordered[name] = content
        return ordered


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _module_name(file_name: str) -> str:
    return file_name.partition(".")[0].replace("-", "_")


def _decompress(content: bytes) -> bytes | None:
    if content.startswith(b"\x7fELF"):
        return content
    if content.startswith(b"\xfd7zXZ"):
        return lzma.decompress(content)
    if content.startswith(b"\x1f\x8b"):
        return gzip.decompress(content)
    if content.startswith(b"\x28\xb5\x2f\xfd") and shutil.which("zstd"):
        return run("zstd", "--decompress", "--stdout", stdin=content)
    return None
