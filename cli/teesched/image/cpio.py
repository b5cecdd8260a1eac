"""A reproducible initramfs (Documentation/driver-api/early-userspace in Linux)."""

import stat
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath


def archive(files: Mapping[str, bytes], empty_folders: Iterable[str] = ()) -> bytes:
    """Return a newc archive in which everything is root's, executable, and dated 1970."""
    folders = set(empty_folders)
    folders |= {str(up) for name in [*files, *folders] for up in PurePosixPath(name).parents[:-1]}
    entries = [(name, stat.S_IFDIR | 0o755, b"") for name in sorted(folders)]
    entries += [(name, stat.S_IFREG | 0o755, files[name]) for name in sorted(files)]
    out = bytearray()
    for inode, (name, mode, content) in enumerate([*entries, ("TRAILER!!!", 0, b"")]):
        path = name.encode() + b"\0"
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path), 0)
        for part in (b"070701" + b"".join(b"%08x" % n for n in fields) + path, content):
            out += part
            out += bytes(-len(out) % 4)
    return bytes(out)
