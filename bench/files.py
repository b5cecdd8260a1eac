"""File speed in an emulated guest with forced bounce buffers.

teesched's file server runs beside the node itself, stock virtiofsd and, if one is given,
another build. The ways take turns, in an order that is reversed each round. A ratio is the median
of the rounds' own ratios.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from teesched.system import native

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from network_fs import CAN_MOUNT, ROOT, mounted

LARGE_MIB = 128
SMALL_FILES = 500
LATENCY_MS = 5
READERS = 16
# The most that one reader can make in its second.
READS = 1000 // LATENCY_MS
READERS_TARGET = 10
# No slower, with an allowance for noise.
BEFORE_TARGET = 1.05

SITE = """
[platform.{name}]
tee = "sev"
emulated = true
qemu = {{ {setting} }}
"""
# Joins QEMU to virtiofsd, and leaves teesched's own server idle. virtiofsd does not offer
# ACCESS_PLATFORM, so QEMU refuses it to a guest with bounce buffers.
WITH_STOCK = """#!/bin/bash
words=()
for word; do
    if [[ $word = socket,id=files,* ]]; then
        word=socket,id=files,path=$0.$$
        setpriv --pdeathsig KILL {virtiofsd} --socket-path="$0.$$" --shared-dir=/ --sandbox=none \\
            --inode-file-handles=never --log-level=error {options} &
        until [[ -S $0.$$ ]]; do kill -0 $! && sleep .01 || exit; done
    fi
    words+=("$word")
done
exec /usr/bin/qemu-system-x86_64 "${{words[@]}}"
"""
STOCK_OPTIONS = {"stock": "", "stock-pool": "--thread-pool-size=64"}
WORK = f"""
import json, os, subprocess, sys, time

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
if len(sys.argv) > 1:
    for kind in "blocks", "files":
        for first, count in (0, 1), (1, {READERS}):
            readers = [sys.argv[1], kind, str(first), str(count), "{READS}"]
            rate = float(subprocess.check_output(readers, cwd="network"))
            seconds[f"{{kind}} {{count}}"] = 1 / rate
print(json.dumps(seconds))
"""
# Each case's meaning, and its most time against another build.
LOCAL_CASES = {
    "write": (f"write {LARGE_MIB} MiB", BEFORE_TARGET),
    "read": (f"read {LARGE_MIB} MiB", BEFORE_TARGET),
    "small": (f"create, read and delete {SMALL_FILES} files", BEFORE_TARGET),
    "python": ("start Python three times", None),
}
# Each case's meaning, and how many times as fast as one reader all should be.
NETWORK_CASES = {
    "blocks": ("read scattered blocks", READERS_TARGET),
    "files": ("open, read and close small files", None),
}

# Each case's seconds, by way.
Round = dict[str, dict[str, float]]


def prepare_ways(scratch: Path, before: Path | None) -> dict[str, list[str]]:
    """Writes the site file, and returns the words that run a command in each way."""
    settings = {"teesched": "bounce_buffers = true", "unbounced": "bounce_buffers = false"}
    virtiofsd = shlex.quote(str(ROOT / "build/virtiofsd/bin/virtiofsd"))
    for name, options in STOCK_OPTIONS.items():
        wrapper = scratch / f"{name}.sh"
        wrapper.write_text(WITH_STOCK.format(virtiofsd=virtiofsd, options=options))
        wrapper.chmod(0o755)
        settings[name] = f"bounce_buffers = false, binary = {json.dumps(str(wrapper))}"
    platforms = (SITE.format(name=name, setting=setting) for name, setting in settings.items())
    (scratch / "site.toml").write_text("".join(platforms))

    def on(platform: str, launcher: Path) -> list[str]:
        return [
            str(launcher),
            "run",
            "--config=site.toml",
            "--mem=300",
            f"--platform={platform}",
            "--",
        ]

    ways: dict[str, list[str]] = {"native": []}
    if before:
        # A launcher takes the image that lies beside it.
        ways["before"] = on("teesched", before.resolve() / "teesched-launch")
    return ways | {name: on(name, native.find("teesched-launch")) for name in settings}


def make_readers_files(folder: Path) -> None:
    for reader in range(1 + READERS):
        with (folder / str(reader)).open("wb") as file:
            file.truncate((READS + 1) << 20)
        for number in range(READS):
            (folder / f"{reader}.{number}").write_bytes(b"x" * 4096)


def measure(scratch: Path, way: list[str]) -> dict[str, float]:
    """A new mount has nothing in its caches."""
    command = [*way, "/usr/bin/python3", "-c", WORK, *[str(ROOT / "build/readers")] * CAN_MOUNT]
    network = mounted(scratch / "backing", scratch / "network", LATENCY_MS)
    with network if CAN_MOUNT else nullcontext():
        output = subprocess.check_output(command, cwd=scratch, stdin=subprocess.DEVNULL)
    return dict(json.loads(output))


def ratios(rounds: list[Round], case: str, way: str, other: str) -> list[float]:
    return [run[way][case] / run[other][case] for run in rounds]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f}, from {min(values):.2f} to {max(values):.2f}"


def report_local(rounds: list[Round]) -> bool:
    """Returns whether every target was met, as does `report_network`."""
    met = True
    for case, (meaning, most) in LOCAL_CASES.items():
        best = {way: min(run[way][case] for run in rounds) for way in rounds[0]}
        print(f"{meaning}: " + ", ".join(f"{way} {time:.3f} s" for way, time in best.items()))
        for stock in STOCK_OPTIONS:
            print(f"  unbounced / {stock}: {spread(ratios(rounds, case, 'unbounced', stock))}")
        if "before" in best:
            costs = ratios(rounds, case, "teesched", "before")
            wanted = f" (target: at most {most})" if most else ""
            print(f"  teesched / before: {spread(costs)}{wanted}")
            met &= not most or median(costs) <= most
    return met


def report_network(rounds: list[Round]) -> bool:
    if not CAN_MOUNT:
        print(f"{READERS} readers against one: not measured; run this as root, with /dev/fuse")
        return False
    met = True
    for case, (meaning, target) in NETWORK_CASES.items():
        print(f"{meaning}, with {LATENCY_MS} ms of latency:")
        for way in rounds[0]:
            pairs = [(run[way][f"{case} 1"], run[way][f"{case} {READERS}"]) for run in rounds]
            one, many = (1 / min(seconds) for seconds in zip(*pairs, strict=True))
            gains = [alone / together for alone, together in pairs]
            least = target if way == "teesched" else None
            wanted = f" (target: at least {least})" if least else ""
            rates = f"one reader {one:.0f} a second, {READERS} readers {many:.0f}"
            print(f"  {way}: {rates}; {READERS} / 1: {spread(gains)}{wanted}")
            met &= median(gains) >= (least or 0)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--before",
        type=Path,
        default=os.environ.get("BEFORE") or None,
        metavar="DIR",
        help="another build's teesched-launch and guest/, to be no slower than (default: $BEFORE)",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; give at least 1")
    for part in ("teesched-launch", "guest/image.json"):
        if options.before and not (options.before / part).exists():
            parser.error(f"{options.before} has no {part}; give a copy of a build/ directory")
    subprocess.run(["make", "--silent", "-C", ROOT, "bench-tools"], check=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ways = prepare_ways(scratch, options.before)
        for folder in ("backing", "network"):
            (scratch / folder).mkdir()
        make_readers_files(scratch / "backing")
        rounds = []
        for number in range(options.rounds):
            order = reversed(ways) if number % 2 else iter(ways)
            rounds.append({way: measure(scratch, ways[way]) for way in order})
    if not options.before:
        print("no other build was compared; give one with --before, or `make bench BEFORE=DIR`")
    return int(not all([report_local(rounds), report_network(rounds)]))


if __name__ == "__main__":
    raise SystemExit(main())
