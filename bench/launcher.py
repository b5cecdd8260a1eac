"""What the qemu launcher adds to a boot, and what trimming the boot saved.

Every case boots the same kernel in the same emulated machine. Cases take turns, and each is given
its shortest time, since other load on the machine only ever adds. BEFORE may name a copy of
another build/ directory, to be no slower than.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from teesched.system import native

TARGET = 1.10
BEFORE_TARGET = 1.05
SITE = """
[platform.guest]
tee = "sev"
emulated = true
"""

HALT = "#!/busybox sh\n/busybox echo booted\n/busybox reboot -f\n"


def busybox() -> str:
    if path := shutil.which("busybox"):
        return path
    raise SystemExit("busybox is not on PATH; install busybox-static, as `make bench` does")


def without_launcher(qemu: list[str]) -> list[str]:
    """Return the launcher's QEMU command, with a script for its init, and no sockets or files."""
    Path("init").write_text(HALT)
    Path("init").chmod(0o755)
    shutil.copy(busybox(), "busybox")
    pack = [busybox(), "cpio", "-o", "-H", "newc", "-F", "bare.cpio"]
    subprocess.run(pack, input=b"init\nbusybox\n", check=True)
    at = qemu.index("socket,id=files,fd=5")
    qemu = [word.replace("/proc/self/fd/6", "/dev/shm") for word in qemu[: at - 1] + qemu[at + 3 :]]
    words = [f"null,{word.split(',')[1]}" if word.startswith("socket,") else word for word in qemu]
    return replaced(words, "-initrd", "bare.cpio")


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
    before = Path(os.environ["BEFORE"]).resolve() if os.environ.get("BEFORE") else None
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("site.toml").write_text(SITE)
        launch = [str(native.find("teesched-launch")), "run", "--config=site.toml"]
        job = ["--mem=100", "--", "/bin/echo", "booted"]
        launch.append("--platform=guest")
        shown = subprocess.check_output([*launch, "--dry-run", *job], text=True)
        bare = without_launcher(shlex.split(shown))
        stock = replaced(bare, "-kernel", str(native.find("guest") / "vmlinuz"))
        cases = {
            "launcher": [*launch, *job],
            "bare": bare,
            "untrimmed": replaced(stock, "-append", "console=ttyS0 quiet panic=-1 no_timer_check"),
        }
        if before:
            cases["before"] = [str(before / "teesched-launch"), *launch[1:], *job]
        runs = [{name: seconds(words) for name, words in cases.items()} for _ in range(rounds)]
    best = {name: min(run[name] for run in runs) for name in cases}

    def compare(name: str, meaning: str) -> str:
        return f"launcher / {meaning} ({best[name]:.2f} s): {best['launcher'] / best[name]:.2f}"

    print(f"a job in an emulated guest, start to exit: {best['launcher']:.2f} s")
    print(compare("bare", "bare boot, trimmed alike"), f"(target: at most {TARGET:.2f})")
    print(compare("untrimmed", "bare boot of the kernel as packaged"))
    if before:
        print(compare("before", "the other build"), f"(target: at most {BEFORE_TARGET:.2f})")
    limits = {"bare": TARGET, "before": BEFORE_TARGET}
    return int(any(best["launcher"] / best[name] > limits[name] for name in limits.keys() & best))


if __name__ == "__main__":
    raise SystemExit(main())
