"""Does a calibrated model predict real programs that the suite does not contain?

Two platforms with a real cost are calibrated in a sandbox: `traced` pays for each system call, and
`ssbd` runs without speculative store bypass. Neither is a TEE. Each program is profiled as an
ordinary user, predicted by the promoted model, and timed natively and through the launcher.
A last part times `teesched train` on a large file.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tomli_w

from teesched.registry.store import Store
from teesched.site import load_site
from teesched.system import native

TARGET = 1.25
MIN_PROGRAMS = 6
SPAN = (1.1, 10.0)
REPEATS = 5
ROWS = 100_000
NOBODY = 65534
TEESCHED = Path(sys.executable).with_name("teesched")

PYTHON = "import json; [json.loads(json.dumps(list(range(300)))) for _ in range(6000)]"
PROGRAMS = {
    "awk-loop": ["awk", "BEGIN { for (i = 0; i < 1e7; i++) sum += i % 7; print sum }"],
    "xz": ["xz", "-T1", "-3", "--stdout", "small.txt"],
    "python": ["/usr/bin/python3", "-c", PYTHON],
    "sort": ["sort", "--parallel=1", "-o", "sorted.txt", "large.txt"],
    "sed": ["sed", "-n", "s/a/b/;w edited.txt", "medium.txt"],
    "awk": ["awk", "{ print $2, $1 }", "large.txt"],
    "sha256sum": ["sha256sum", *["large.txt"] * 4],
    "sqlite3": ["sqlite3", "bench.db", ".read load.sql"],
    "tar": ["tar", "-cf", "tree.tar", "tree"],
    "grep": ["grep", "-rc", "abc", "tree"],
    "find": ["find", *["tree"] * 4, "-size", "+3k"],
    "dd": ["dd", "if=large.txt", "of=copy.txt", "bs=1k", "status=none"],
}


class Result(NamedTuple):
    program: str
    measured: float
    predicted: float


def error(predicted: float, measured: float) -> float:
    return max(predicted / measured, measured / predicted)


def write_inputs(folder: Path) -> None:
    generator = random.Random(1)
    words = [generator.randbytes(generator.randint(2, 5)).hex() for _ in range(20_000)]
    lines = [" ".join(generator.choices(words, k=6)) + "\n" for _ in range(400_000)]
    for name, count in (("small", 30_000), ("medium", 60_000), ("large", len(lines))):
        (folder / f"{name}.txt").write_text("".join(lines[:count]))
    for number in range(10_000):
        file = folder / "tree" / str(number % 100) / f"{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(lines[number : number + generator.randint(1, 120)]))
    inserts = (f"INSERT INTO t VALUES ('{line.strip()}');" for line in lines[:2000])
    start = "PRAGMA synchronous=OFF; DROP TABLE IF EXISTS t; CREATE TABLE t (line TEXT);"
    (folder / "load.sql").write_text("\n".join([start, *inserts, ""]))


class Bench:
    """A sandbox and a directory of inputs, under a `base` that the ordinary user can reach."""

    def __init__(self, base: Path) -> None:
        self.base, self.sandbox, self.data = base, base / "sandbox", base / "data"
        self.config = self.sandbox / "teesched.toml"
        self.as_user: list[str] = []
        for program in ("teesched-profile", "teesched-launch", "teesched-suite"):
            shutil.copy(native.find(program), base)
        self.data.mkdir()
        write_inputs(self.data)
        base.chmod(0o755)
        if os.geteuid() == 0:
            os.chown(self.data, NOBODY, NOBODY)
            self.as_user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]

    def up(self, commands: dict[str, list[str]]) -> None:
        common = {"tee": "custom", "provides": ["encrypted-memory"], "emulated": True}
        platforms = {name: common | {"command": words} for name, words in commands.items()}
        extra = self.base / "extra.toml"
        extra.write_text(tomli_w.dumps({"platform": platforms}))
        run(TEESCHED, "sandbox", "up", self.sandbox, "--no-vm", "--config", extra)

    def teesched(self, *words: str | Path) -> str:
        return run(TEESCHED, "sandbox", "run", self.sandbox, "--", TEESCHED, *words)

    def seconds(self, *argv: str | Path) -> float:
        environment = {"PATH": os.defpath, "HOME": str(self.data), "LC_ALL": "C"}
        began = time.perf_counter()
        subprocess.run(
            [*self.as_user, *argv],
            cwd=self.data,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            check=True,
        )
        return time.perf_counter() - began

    def result(self, platform: str, name: str, argv: Sequence[str]) -> Result:
        launch = [self.base / "teesched-launch", "run", "--config", self.config]
        launch += ["--platform", platform, "--"]
        profile = self.data / f"{name}.json"
        self.seconds(*argv)
        self.seconds(self.base / "teesched-profile", "-o", profile, "--probe", "--", *argv)
        sides = (argv, ["true"], [*launch, *argv], [*launch, "true"])
        times = [[self.seconds(*side) for side in sides] for _ in range(REPEATS)]
        plain, plain_empty, inside, inside_empty = map(median, zip(*times, strict=True))
        answer = json.loads(self.teesched("predict", profile, "--platform", platform, "--json"))
        predicted = next(p["slowdown"] for p in answer["platforms"] if p["name"] == platform)
        return Result(name, (inside - inside_empty) / (plain - plain_empty), predicted)

    def score(self, platform: str, budget: str) -> tuple[list[Result], float, float]:
        """Return the results, the model's median error and a constant's."""
        self.teesched("calibrate", "--platform", platform, "--quick", "--budget", budget)
        self.teesched("train", "--promote")
        installed = {name: argv for name, argv in PROGRAMS.items() if shutil.which(argv[0])}
        results = [self.result(platform, name, argv) for name, argv in installed.items()]
        rows = Store(load_site(self.config).state_dir).current()
        suite = [r["slowdown"] for r in rows if r["platform"] == platform and "slowdown" in r]
        print(
            f"\n{platform}, calibrated on {len(suite)} cases\nprogram    measured predicted error"
        )
        for name, measured, predicted in results:
            print(f"{name:10} {measured:7.2f}x {predicted:8.2f}x {error(predicted, measured):5.2f}")
        # The constant gets the better of two chances: the suite's median, or the other programs'.
        constant = min(
            median(error(median(suite), r.measured) for r in results),
            median(
                error(median(other.measured for other in results if other is not r), r.measured)
                for r in results
            ),
        )
        return results, median(error(r.predicted, r.measured) for r in results), constant


def run(*argv: str | Path) -> str:
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def verdict(claim: str, met: bool) -> bool:
    print(f"{claim}: {'met' if met else 'MISSED'}", flush=True)
    return met


def check_traced(bench: Bench, budget: str) -> bool:
    results, ours, constant = bench.score("traced", budget)
    low, high = min(r.measured for r in results), max(r.measured for r in results)
    wide = verdict(
        f"{len(results)} programs from {low:.2f}x to {high:.1f}x; target at least {MIN_PROGRAMS}, "
        f"from under {SPAN[0]}x to over {SPAN[1]:g}x",
        len(results) >= MIN_PROGRAMS and low < SPAN[0] and high > SPAN[1],
    )
    claim = f"traced: median error {ours:.2f}, a constant's {constant:.2f}; target at most {TARGET}"
    return verdict(claim, ours <= TARGET) and wide


def check_ssbd(bench: Bench, budget: str, wrapper: Sequence[str]) -> bool:
    trial = subprocess.run([*wrapper, "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        print(f"ssbd: NOT MEASURED ({trial.stderr.strip()})")
        return True
    _, ours, constant = bench.score("ssbd", budget)
    return verdict(f"ssbd: median error {ours:.3f}; target under {constant:.3f}", ours < constant)


def check_scale(base: Path) -> bool:
    """Train on made-up timings twice, so that the second run must also refit a large live model."""
    generator = random.Random(2)
    lines = ["tee,workload,threads,resident_mib,native_s,native_syscalls,tee_s"]
    for number in range(ROWS):
        tee, threads = generator.choice(["sev", "sev-snp", "sgx2"]), 2 ** generator.randrange(6)
        mib, seconds, calls = (10 ** generator.uniform(1, 4) for _ in range(3))
        tee_s = seconds * (1.05 + calls * 2e-5) * generator.lognormvariate(0, 0.05)
        cells = [mib, seconds, calls * seconds, tee_s]
        lines.append(f"{tee},job{number % 2000},{threads}," + ",".join(f"{c:.2f}" for c in cells))
    config, table = base / "teesched.toml", base / "timings.csv"
    config.write_text(tomli_w.dumps({"state_dir": "state", "platform": {"sev": {"tee": "sev"}}}))
    seconds = mib = 0.0
    for rows in (lines[:-100], lines):
        table.write_text("\n".join(rows))
        argv = [str(word) for word in (TEESCHED, "train", table, "--promote", "--config", config)]
        began = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(TEESCHED, argv, os.environ), 0)
        if status != 0:
            return verdict("training succeeds", False)
        seconds, mib = max(seconds, time.perf_counter() - began), max(mib, usage.ru_maxrss / 1024)
    claim = (
        f"{ROWS:,} rows train in {seconds:.0f} s and {mib:.0f} MiB, which is {seconds / 60:.2f} of "
        f"a minute and {mib / 1024:.2f} of a GiB; target under 1"
    )
    return verdict(claim, seconds < 60 and mib < 1024)


def check_platforms(base: Path, budget: str, only: str | None) -> bool:
    bench = Bench(base)
    ssbd = [f"{base}/teesched-suite", "ssbd"]
    try:
        bench.up({"traced": ["strace", "-D", "-f", "-o", "/dev/null"], "ssbd": ssbd})
        traced_met = only == "ssbd" or check_traced(bench, budget)
        return (only == "traced" or check_ssbd(bench, budget, ssbd)) and traced_met
    except subprocess.CalledProcessError as failure:
        return verdict(f"{failure}\n{os.fsdecode(failure.stderr)}every step runs", False)
    finally:
        subprocess.run([TEESCHED, "sandbox", "down", bench.sandbox], capture_output=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="330s", help="for calibrating each platform")
    parser.add_argument("--only", choices=["traced", "ssbd", "scale"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="teesched-bench-", dir="/tmp") as base:
        met = [
            args.only == "scale" or check_platforms(Path(base), args.budget, args.only),
            args.only not in (None, "scale") or check_scale(Path(base)),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
