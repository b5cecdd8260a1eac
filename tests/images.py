"""Container images, written as the common tools write them."""

import gzip
import hashlib
import io
import json
import re
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path
from typing import Any

OCI = "application/vnd.oci.image."
Json = dict[str, Any]


def add_programs(tree: Path, *names: str) -> None:
    """Puts this machine's programs in /bin, with their libraries."""
    for name in names:
        program = shutil.which(name, path="/usr/bin:/bin")
        assert program, name
        needed = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
        for source, target in [(program, f"/bin/{name}"), *zip(needed, needed, strict=True)]:
            copy = tree / target[1:]
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            shutil.copy(source, copy)


def put(tree: Path, files: dict[str, str], mode: int = 0o755) -> None:
    """Content that starts with `->` makes a link."""
    for name, content in files.items():
        path = tree / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if content.startswith("->"):
            path.symlink_to(content[2:])
        else:
            path.write_text(content)
            path.chmod(mode)


def tar(files: dict[str, bytes | str], mode: int = 0o755) -> bytes:
    """Text makes a link: `->` a symbolic one, and `=>` a hard one."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = mode
            if isinstance(content, str):
                entry.type = tarfile.SYMTYPE if content.startswith("->") else tarfile.LNKTYPE
                entry.linkname = content[2:]
                archive.addfile(entry)
            else:
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def config(layers: list[bytes], arch: str = "amd64", env: tuple[str, ...] = ()) -> bytes:
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    whole = {"os": "linux", "architecture": arch, "config": {"Env": env}, "rootfs": rootfs}
    return json.dumps(whole).encode()


def compress(kind: str, content: bytes) -> bytes:
    if kind.endswith("zstd"):
        return subprocess.run(["zstd"], input=content, capture_output=True, check=True).stdout
    return gzip.compress(content, 1) if kind.endswith("gzip") else content


class Layout:
    """An OCI layout. Its methods return descriptors."""

    def __init__(self) -> None:
        self.files: dict[str, bytes | str] = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(self, kind: str, content: bytes) -> Json:
        self.files["blobs/" + digest(content).replace(":", "/")] = content
        return {"mediaType": kind, "digest": digest(content), "size": len(content)}

    def image(
        self,
        layers: list[bytes],
        kind: str = OCI + "layer.v1.tar+gzip",
        arch: str = "amd64",
        env: tuple[str, ...] = (),
    ) -> Json:
        manifest = {
            "config": self.blob(OCI + "config.v1+json", config(layers, arch, env)),
            "layers": [self.blob(kind, compress(kind, layer)) for layer in layers],
        }
        described = self.blob(OCI + "manifest.v1+json", json.dumps(manifest).encode())
        return described | {"platform": {"os": "linux", "architecture": arch}}

    def attestation(self) -> Json:
        statement = self.image([b"{}"], "application/vnd.in-toto+json", "unknown")
        return statement | {"platform": {"os": "unknown", "architecture": "unknown"}}

    def index(self, *entries: Json) -> Json:
        return self.blob(OCI + "index.v1+json", json.dumps({"manifests": entries}).encode())

    def name(self, tags: dict[str, Json]) -> None:
        key = "org.opencontainers.image.ref.name"
        entries = [entry | {"annotations": {key: tag}} for tag, entry in tags.items()]
        self.files["index.json"] = json.dumps({"manifests": entries}).encode()

    def write(self, folder: Path) -> Path:
        for name, content in self.files.items():
            assert isinstance(content, bytes)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


def docker_save(images: dict[str, list[bytes]]) -> bytes:
    """As before Docker 25, where a layer that is met again is a link."""
    files: dict[str, bytes | str] = {}
    manifest, first = [], dict[bytes, str]()
    for tag, layers in images.items():
        names = [f"{len(files) + index}/layer.tar" for index in range(len(layers))]
        for name, layer in zip(names, layers, strict=True):
            files[name] = layer if first.setdefault(layer, name) == name else f"->../{first[layer]}"
        own = digest(config(layers))[7:] + ".json"
        files[own] = config(layers)
        manifest.append({"Config": own, "RepoTags": [tag], "Layers": names})
    return tar(files | {"manifest.json": json.dumps(manifest).encode()})


def sif(
    tree: Path,
    path: Path,
    *options: str,
    kind: int = 0x4004,
    file_system: int = 1,
    arch: bytes = b"02",
) -> Path:
    """Its files belong to root. `options` are mksquashfs's."""
    pack = ["mksquashfs", tree, path, "-all-root", "-noappend", "-quiet", "-no-progress"]
    subprocess.run([*pack, "-mem", "64M", *(options or ("-comp", "lz4"))], check=True)
    content, start = path.read_bytes(), 8192
    header = struct.pack("<32x10s46x2q", b"SIF_MAGIC", 1, 4096)
    entry = struct.pack("<i?12x2q168x2i3s", kind, True, start, len(content), file_system, 2, arch)
    path.write_bytes((header.ljust(4096, b"\0") + entry).ljust(start, b"\0") + content)
    return path
