"""What the shim and the twins cost, against plain gramine-direct with the node's files mounted.

A shared machine's speed drifts over minutes. So the two ways take turns, and the cost is the median
of the ratios of neighbouring runs.
"""

import argparse
import gzip
import shutil
import subprocess
import tempfile
import time
import tomllib
from pathlib import Path
from statistics import median

import tomli_w

from teesched.system import native

EXAMPLES = Path("/usr/share/doc/bowtie2/examples")
READ_COPIES = 20
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
# Each case's script, and the most that it may cost.
CASES = {
    "Bowtie2 on 200,000 reads": ("bowtie2 --quiet -x ref -U reads.fq -S out.sam", 1.05),
    "200 short commands": ("for i in {1..100}; do /bin/echo $i > $i; cat $i; done", 1.3),
    "write 256 MiB in blocks of 4 KiB": ("dd if=/dev/zero of=f bs=4K count=64K status=none", None),
    "the same, as appends": ("dd if=/dev/zero bs=4K count=64K status=none >> g; : > g", None),
    "read 256 MiB in blocks of 1 MiB": ("dd if=f of=/dev/null bs=1M status=none", None),
}


def prepare(folder: Path, runner: str) -> None:
    site = {"tee": "sgx2", "emulated": True, "edmm": True}
    site["gramine"] = {"bin_dir": str(Path(runner).parent)}
    (folder / "site.toml").write_text(tomli_w.dumps({"platform": {"direct": site}}))
    reads = gzip.decompress((EXAMPLES / "reads/reads_1.fq.gz").read_bytes())
    (folder / "reads.fq").write_bytes(reads * READ_COPIES)
    build = ["bowtie2-build", "-q", str(EXAMPLES / "reference/lambda_virus.fa.gz"), "ref"]
    subprocess.run(build, cwd=folder, check=True)


def write_plain_manifest(folder: Path, dry_run: list[str], argv: list[str]) -> None:
    """teesched's own manifest, with the node's files and the program in place of the shim."""
    manifest = tomllib.loads(
        subprocess.check_output(dry_run, cwd=folder, env=ENVIRONMENT, text=True)
    )
    manifest["fs"] = {"root": {"uri": "file:/"}, "start_dir": str(folder)}
    manifest["sgx"] |= {"trusted_files": [], "allowed_files": ["file:/"]}
    manifest["libos"]["entrypoint"] = argv[0]
    manifest["loader"]["argv"] = argv
    (folder / "plain.manifest").write_text(tomli_w.dumps(manifest))


def seconds(command: list[str], folder: Path) -> float:
    began = time.monotonic()
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)
    return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    if not (runner := shutil.which("gramine-direct")):
        print("gramine-direct is not on PATH; install Gramine 1.9")
        return 1
    launch = [str(native.find("teesched-launch")), "run", "--config=site.toml", "--platform=direct"]
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder, runner)
        for meaning, (script, target) in CASES.items():
            argv = ["/bin/bash", "-ec", script]
            write_plain_manifest(folder, [*launch, "--dry-run", "--", *argv], argv)
            ways = {"plain": [runner, "plain"], "teesched": [*launch, "--", *argv]}
            runs = [{way: seconds(ways[way], folder) for way in ways} for _ in range(rounds)]
            cost = median(run["teesched"] / run["plain"] for run in runs)
            times = ", ".join(f"{way} {median(run[way] for run in runs):.2f} s" for way in ways)
            wanted = f" (target: at most {target})" if target else ""
            print(f"{meaning}: {times}; teesched / plain {cost:.3f}{wanted}", flush=True)
            missed |= cost > (target or cost)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
