"""What the qemu launcher adds to a boot, and what trimming the boot saved.

Every case boots the same kernel in the same emulated machine. Cases take turns, and each is given
its shortest time, since other load on the machine only ever adds.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from teesched.image import cpio, kernel
from teesched.system import native

TARGET = 1.10
SITE = """
[platform.guest]
tee = "sev"
emulated = true

[platform.ninep]
tee = "sev"
emulated = true
qemu.file_sharing = "9p"
"""

HALT = "#!/busybox sh\n/busybox echo booted\n/busybox reboot -f\n"
BY_HAND = """#!/busybox sh
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 share0 /host
/busybox chroot /host /bin/echo booted
/busybox reboot -f
"""


def busybox() -> bytes:
    if path := shutil.which("busybox"):
        return Path(path).read_bytes()
    raise SystemExit("busybox is not on PATH; install busybox-static, as `make bench` does")


def without_launcher(qemu: list[str], initramfs: Path, script: str, modules: bool) -> list[str]:
    """Return the launcher's QEMU command, with a busybox script for its init and its sockets."""
    files = {"init": script.encode(), "busybox": busybox()}
    if modules:
        trees = sorted(native.find("kernel").glob("*/boot"))
        needed = kernel.Kernel(trees[-1].parent).modules(["9pnet_virtio", "9p"])
        files |= {f"modules/{n}.ko": content for n, content in enumerate(needed.values())}
    initramfs.write_bytes(cpio.archive(files, ["host"]))
    words = [f"null,{word.split(',')[1]}" if word.startswith("socket,") else word for word in qemu]
    return replaced(words, "-initrd", str(initramfs))


def replaced(words: list[str], option: str, value: str) -> list[str]:
    at = words.index(option) + 1
    return [*words[:at], value, *words[at + 1 :]]


def seconds(command: list[str]) -> float:
    started = time.monotonic()
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=600)
    if b"booted" not in output:
        raise SystemExit(f"the guest did not run its command: {output[-500:]!r}")
    return time.monotonic() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("site.toml").write_text(SITE)
        launch = [str(native.find("teesched-launch")), "run", "--config=site.toml"]
        job = ["--mem=100", "--", "/bin/echo", "booted"]
        # QEMU serves 9p by itself, so that command line also runs without the launcher.
        ninep = [*launch, "--platform=ninep"]
        shown = subprocess.run([*ninep, "--dry-run", *job], capture_output=True, check=True)
        qemu = shlex.split(shown.stdout.decode())
        bare = without_launcher(qemu, Path("bare.cpio"), HALT, modules=False)
        stock = replaced(bare, "-kernel", str(native.find("guest") / "vmlinuz"))
        cases = {
            "launcher": [*launch, "--platform=guest", *job],
            "9p": [*ninep, *job],
            "bare": bare,
            "by hand": without_launcher(qemu, Path("hand.cpio"), BY_HAND, modules=True),
            "untrimmed": replaced(stock, "-append", "console=ttyS0 quiet panic=-1 no_timer_check"),
        }
        runs = [{name: seconds(words) for name, words in cases.items()} for _ in range(rounds)]
    best = {name: min(run[name] for run in runs) for name in cases}

    def compare(name: str, meaning: str) -> str:
        return f"launcher / {meaning} ({best[name]:.2f} s): {best['launcher'] / best[name]:.2f}"

    print(f"a job in an emulated guest, start to exit: {best['launcher']:.2f} s")
    print(compare("bare", "bare boot, trimmed alike"), f"(target: at most {TARGET:.2f})")
    print(compare("9p", "the launcher over 9p"), "(target: at most 1)")
    print(compare("untrimmed", "bare boot of the kernel as packaged"))
    print(compare("by hand", "trimmed boot whose script mounts the host and runs the job"))
    return int(best["launcher"] / best["bare"] > TARGET or best["launcher"] > best["9p"])


if __name__ == "__main__":
    raise SystemExit(main())
