"""`teesched seal` and `unseal` on 2 GiB, against the age command on the same files.

A real emulated guest writes the result, which takes some minutes and is not timed. The commands
take turns, and each is given its shortest time, since other load only ever adds.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TEESCHED = Path(sys.executable).with_name("teesched")
MIB = 2048
MOST_RATIO = 1.3
MOST_MIB = 100
# A sparse file needs no memory, and is encrypted like any other.
SCRIPT = f"#!/bin/sh\n#SBATCH --mem=256M --time=60\nbusybox truncate -s {MIB}M /output/large\n"

Command = list[str | Path]


def measure(command: Command, output: Path) -> tuple[float, float]:
    """Return the seconds, and the peak MiB of the largest process. Removes the output."""
    os.sync()
    began = time.monotonic()
    timed: Command = ["/usr/bin/time", "--format=%M", *command]
    said = subprocess.run(timed, check=True, capture_output=True, text=True).stderr
    seconds = time.monotonic() - began
    files = [output] if output.is_file() else output.rglob("*")
    if sum(file.stat().st_size for file in files) < MIB << 20:
        raise RuntimeError(f"{command[0]} wrote less than {MIB} MiB")
    subprocess.run(["rm", "-r", output], check=True)
    return seconds, int(said.split()[-1]) / 1024


def compare(
    name: str,
    own: Command,
    age: Command,
    rounds: int,
    most_ratio: float = MOST_RATIO,
    most_mib: int = MOST_MIB,
) -> bool:
    """Return whether the targets are met. Both commands write `out`."""
    runs = [[measure(command, Path("out")) for command in (own, age)] for _ in range(rounds)]
    own_s, age_s = (min(run[side][0] for run in runs) for side in (0, 1))
    peak = max(run[0][1] for run in runs)
    print(
        f"{name} {MIB} MiB: {own_s:.2f} s, age {age_s:.2f} s; ratio {own_s / age_s:.2f} "
        f"(target: at most {most_ratio}); {peak:.0f} MiB (target: under {most_mib})"
    )
    return own_s <= most_ratio * age_s and peak < most_mib


def write_noise(path: Path, mib: int) -> None:
    with path.open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(mib))


def write_key() -> None:
    """The user's key for results, as age takes it."""
    keys = json.loads(Path("data/teesched/sealing/keys.json").read_text())
    Path("key").write_text(keys["results"])


def serve(address: str) -> tuple[subprocess.Popen[str], str]:
    command: Command = [TEESCHED, "broker", "serve", "broker", f"--listen={address}"]
    broker = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert broker.stdout
    return broker, broker.stdout.readline().split()[1]


def make_root() -> None:
    Path("root/bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox") or "busybox", "root/bin")
    Path("root/bin/sh").symlink_to("busybox")


def run(rounds: int) -> bool:
    make_root()
    Path("job.sh").write_text(SCRIPT)
    seal: Command = [TEESCHED, "seal", "job.sh", "--root=root", "--keys-on-cluster"]
    inside: Command = [TEESCHED, "sandbox", "run", "cluster", "--"]
    subprocess.run([TEESCHED, "sandbox", "up", "cluster"], check=True, capture_output=True)
    try:
        for command in (
            [*seal, "--allow-emulated", "-o", "bundle"],
            ["sbatch", "-W", "bundle/job.sbatch"],
        ):
            subprocess.run([*inside, *command], check=True, capture_output=True)
    finally:
        subprocess.run([TEESCHED, "sandbox", "down", "cluster"], check=True, capture_output=True)
    write_key()
    decrypt: Command = ["age", "-d", "-i", "key", "-o", "out", "bundle/result.age"]
    met = compare("unseal", [TEESCHED, "unseal", "bundle", "-o", "out"], decrypt, rounds)
    shutil.rmtree("bundle")

    write_noise(Path("large"), MIB)
    init: Command = [TEESCHED, "broker", "init", "broker", "--keys-on-cluster"]
    subprocess.run(init, check=True, capture_output=True)
    broker, url = serve("127.0.0.1:0")
    with broker:
        try:
            seal += ["--broker", url, "--input=large", "-o", "out"]
            encrypt: Command = ["age", "-e", "-i", "key", "-o", "out", "large"]
            return compare("seal", seal, encrypt, rounds) and met
        finally:
            broker.kill()


def main(benchmark: Callable[[int], bool], description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        os.chdir(scratch)
        os.environ["XDG_DATA_HOME"] = f"{scratch}/data"
        return int(not benchmark(rounds))


if __name__ == "__main__":
    raise SystemExit(main(run, __doc__))
