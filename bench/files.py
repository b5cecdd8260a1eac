"""File speed in an emulated guest with forced bounce buffers: virtiofs, against 9p and native.

The ways take turns, and each is given its shortest time, since other load only ever adds.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from teesched.system import native

LARGE_MIB = 128
SMALL_FILES = 500
SITE = """
[platform.{0}]
tee = "sev"
emulated = true
qemu = {{ file_sharing = "{0}", bounce_buffers = true }}
"""
WORK = f"""
import json, os, subprocess, time

def write():
    with open("large", "wb", 0) as file:
        assert sum(file.write(block) for _ in range({LARGE_MIB})) == {LARGE_MIB} << 20

def read():
    with open("large", "rb", 0) as file:
        assert sum(iter(lambda: file.readinto(block), 0)) == {LARGE_MIB} << 20

def small():
    names = [str(number) for number in range({SMALL_FILES})]
    for name in names:
        with open(name, "wb", 0) as file:
            file.write(block[:1000])
    for name in names:
        with open(name, "rb", 0) as file:
            assert file.read() == block[:1000]
        os.unlink(name)

def python():
    for _ in range(3):
        subprocess.run(["/usr/bin/python3", "-c", "import json"], check=True)

block, seconds = bytearray(b"x" * (1 << 20)), dict()
for case in write, read, small, python:
    began = time.monotonic()
    case()
    seconds[case.__name__] = time.monotonic() - began
os.unlink("large")
print(json.dumps(seconds))
"""
# Each case's meaning, and how many times as fast as 9p it should be.
CASES = {
    "write": (f"write {LARGE_MIB} MiB", 5),
    "read": (f"read {LARGE_MIB} MiB", 5),
    "small": (f"create, read and delete {SMALL_FILES} files", 1),
    "python": ("start Python three times", None),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "site.toml").write_text(SITE.format("virtiofs") + SITE.format("9p"))
        launch = [str(native.find("teesched-launch")), "run", "--config=site.toml", "--mem=300"]
        ways: dict[str, list[str]] = {"native": []}
        ways |= {way: [*launch, f"--platform={way}", "--"] for way in ("virtiofs", "9p")}

        def measure(way: str) -> dict[str, float]:
            command = [*ways[way], "/usr/bin/python3", "-c", WORK]
            output = subprocess.check_output(command, cwd=scratch, stdin=subprocess.DEVNULL)
            return dict(json.loads(output))

        runs = [{way: measure(way) for way in ways} for _ in range(rounds)]
    missed = False
    for case, (meaning, target) in CASES.items():
        best = {way: min(run[way][case] for run in runs) for way in ways}
        gain = best["9p"] / best["virtiofs"]
        times = ", ".join(f"{way} {seconds:.3f} s" for way, seconds in best.items())
        wanted = f" (target: at least {target})" if target else ""
        print(f"{meaning}: {times}; 9p / virtiofs {gain:.2f}{wanted}")
        missed |= gain < (target or 0)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
