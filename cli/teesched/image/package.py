"""Getting a kernel's files from apt without installing it."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from teesched._core import TeeschedError

# Debian 12 has Linux 6.12, which TDX guests and hardware reports need, under a name of its own.
DEFAULT_PACKAGES = ("linux-image-6.12-amd64", "linux-image-amd64")
# From Linux 7 on, Debian's linux-image package is empty, and depends on these.
PARTS = re.compile(r"\blinux-(?:base|binary|modules)-\d[^\s,]+")


def run(*argv: str | Path, cwd: Path | None = None, stdin: bytes = b"") -> bytes:
    """Return a program's output, or raise with its last words."""
    if not shutil.which(argv[0]):
        raise TeeschedError(f"{argv[0]} is not installed; install it, or give --kernel DIR")
    done = subprocess.run(argv, cwd=cwd, input=stdin, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TeeschedError(f"{argv[0]} failed: {said}")
    return done.stdout


def unpacked(source: str | None, cache: Path) -> Path:
    """Return a directory with the kernel's boot/ and lib/modules/."""
    if source and Path(source).is_dir():
        return Path(source)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=".download-") as scratch:
        if source and (source.endswith(".deb") or "/" in source):
            deb = Path(source).absolute()
            with deb.open("rb") as file:
                target = cache / f"deb-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
            if target.is_dir():
                return target
            debs = [deb, *_parts_beside(deb)]
        else:
            options = [] if source else security_archive(Path(scratch).absolute())
            names = _resolve(source, options)
            target = cache / names[0]
            if target.is_dir():
                return target
            try:
                run("apt-get", *options, "download", "--", *names, cwd=Path(scratch))
            except TeeschedError as error:
                raise TeeschedError(f"{error}; run `apt-get update` and try again") from error
            debs = sorted(Path(scratch).glob("*.deb"))
        for deb in debs:
            run("dpkg-deb", "--extract", deb, Path(scratch) / "tree")
        (Path(scratch) / "tree").rename(target)
    return target


def _parts_beside(deb: Path) -> list[Path]:
    version = run("dpkg-deb", "--field", deb, "Version").decode().strip()
    parts = PARTS.findall(run("dpkg-deb", "--field", deb, "Depends").decode())
    found = {part: next(deb.parent.glob(f"{part}_{version}_*.deb"), None) for part in parts}
    # The base package alone also goes with a kernel that is not split.
    if not any(part.startswith("linux-binary-") for part in parts):
        return list(filter(None, found.values()))
    if absent := [f"{part}={version}" for part, path in found.items() if not path]:
        raise TeeschedError(
            f"{deb.name} needs other packages; run `apt-get download {' '.join(absent)}` beside it"
        )
    return list(filter(None, found.values()))


def security_archive(scratch: Path) -> list[str]:
    """Return apt's options for a private index of Debian 12's security archive, if one is needed.

    Only that archive has 6.12, and a minimal installation does not list it.
    """
    listed = run("apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI)").decode()
    mirror = re.search(r"^bookworm (\S+/debian)/$", listed, re.MULTILINE)
    if not mirror or run("apt-cache", "pkgnames", DEFAULT_PACKAGES[0]):
        return []
    (scratch / "lists").mkdir()
    (scratch / "sources.list").write_text(f"deb {mirror[1]}-security bookworm-security main\n")
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
    }
    options = [f"--option={key}={value}" for key, value in settings.items()]
    try:
        run("apt-get", *options, "--error-on=any", "update")
    except TeeschedError as error:
        raise TeeschedError(
            f"Linux 6.12 is not at {mirror[1]}-security ({error}); "
            "add bookworm-security to apt's sources, or give --kernel"
        ) from error
    return options


def _resolve(wanted: str | None, options: Sequence[str]) -> list[str]:
    """Return `NAME=VERSION` of the packages that hold the kernel, behind any metapackage."""
    for name in [wanted] if wanted else DEFAULT_PACKAGES:
        try:
            record = run("apt-cache", *options, "show", "--no-all-versions", "--", name).decode()
        except TeeschedError:
            continue
        depends = "".join(re.findall(r"^Depends:.*", record, re.MULTILINE))
        if real := re.search(r"\blinux-image-\d[^\s,]+", depends):
            return _resolve(real[0], options)
        if version := re.search(r"^Version: (\S+)", record, re.MULTILINE):
            parts = [name.partition("=")[0], *PARTS.findall(depends)]
            return [f"{part}={version[1]}" for part in parts]
    raise TeeschedError(
        f"apt knows no package {wanted or DEFAULT_PACKAGES[-1]!r}; "
        "run `apt-get update`, or give a .deb or a directory with --kernel"
    )
