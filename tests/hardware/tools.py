"""What these tests need beyond Debian's stable release. Running this file unpacks it in build/."""

import json
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
# The first release with a QEMU that knows TDX, and with OVMF's AmdSev build.
SUITE = "forky"
PACKAGES = ("qemu-system-x86", "ovmf-amdsev", "ovmf-generic", "ovmf-inteltdx")
NEWER = BUILD / "hardware" / SUITE
# The ordinary image, but for its two report drivers, which are reports.c.
IMAGE = BUILD / "hardware/guest"


def kernel_version():
    return json.loads((BUILD / "guest/image.json").read_text())["kernel"]


def kernel_tree():
    return next((BUILD / "kernel").glob(f"*/boot/vmlinuz-{kernel_version()}")).parents[1]


def modules(names):
    """The kernel's modules by name, each after those that it depends on."""
    files = {p.name.split(".")[0].replace("-", "_"): p for p in kernel_tree().rglob("*.ko.xz")}
    ordered = {}
    for name in filter(None, names):
        content = lzma.decompress(files[name.replace("-", "_")].read_bytes())
        ordered |= modules(re.search(rb"\0depends=(.*?)\0", content)[1].decode().split(","))
        ordered[name] = content
    return ordered


def run(*argv, **options):
    return subprocess.check_output(argv, text=True, **options)


def unpack(debs, target):
    draft = target.with_name(f"{target.name}.new")
    draft.mkdir(parents=True, exist_ok=True)
    for deb in debs:
        run("dpkg-deb", "--extract", deb, draft)
    draft.rename(target)


def private_apt(scratch, archive, suite):
    """apt-get, with an index of its own, of a suite on this machine's mirror."""
    mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    (scratch / "sources.list").write_text(f"deb {mirror.rstrip('/')}{archive} {suite} main\n")
    for folder in ("lists", "archives"):
        (scratch / folder).mkdir()
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State": scratch,
        "Dir::State::status": os.devnull,
        "Dir::Cache": scratch,
    }
    apt = ["apt-get", *(f"--option={key}={value}" for key, value in settings.items())]
    run(*apt, "--error-on=any", "update")
    return apt


def fetch_newer(scratch):
    """With all their libraries. Nothing is installed."""
    apt = private_apt(scratch, "", SUITE)
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *PACKAGES)
    unpack(scratch.glob("archives/*.deb"), NEWER)


def headers(scratch):
    """The directory in which modules for the image's kernel are built."""
    version = kernel_version()
    release, target = version.removesuffix("-amd64"), BUILD / f"hardware/headers-{version}"
    if not target.exists():
        names = [f"linux-headers-{version}", f"linux-headers-{release}-common"]
        names += [f"linux-kbuild-{release}"]
        is_for_12 = "+deb12" in version
        apt = private_apt(scratch, "-security", "bookworm-security") if is_for_12 else ["apt-get"]
        run(*apt, "download", *names, cwd=scratch)
        unpack(scratch.glob("*.deb"), target)
    makefile = target / f"usr/src/linux-headers-{version}/Makefile"
    makefile.write_text(makefile.read_text().replace(" /usr/src", f" {target}/usr/src"))
    return makefile.parent


def build_image(scratch):
    (scratch / "Kbuild").write_text("obj-m = sev-guest.o tdx-guest.o\nCFLAGS_tdx-guest.o = -DTDX\n")
    for name in ("sev-guest.c", "tdx-guest.c"):
        shutil.copy(HERE / "reports.c", scratch / name)
    make = ["make", "--silent", "-C", headers(scratch), f"M={scratch}", "modules"]
    make += ["CONFIG_DEBUG_INFO_BTF_MODULES="]
    subprocess.run(make, check=True, env={"PATH": os.environ["PATH"]})
    tree, real = scratch / "kernel", shutil.ignore_patterns("sev-guest.ko*", "tdx-guest.ko*")
    shutil.copytree(kernel_tree(), tree, symlinks=True, ignore=real, copy_function=os.symlink)
    for module in scratch.glob("*.ko"):
        shutil.copy(module, next(tree.glob(f"**/modules/{kernel_version()}")))
    run(BUILD / "teesched-image", "build", "-o", IMAGE, "--kernel", tree)


if __name__ == "__main__":
    for step in [fetch_newer] * (not NEWER.exists()) + [build_image]:
        with tempfile.TemporaryDirectory() as folder:
            step(Path(folder))
