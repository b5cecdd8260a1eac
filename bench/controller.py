"""What the plugins cost Slurm, paired against the same cluster without them."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from teesched.sandbox.cluster import Sandbox
from teesched.sandbox.settings import node_names
from teesched.system import native

ROOT = Path(__file__).resolve().parents[1]
TEESCHED = str(Path(sys.executable).with_name("teesched"))
PAIRS = 500
SUBMISSIONS = 10_000
CLIENTS = 4
SLICES = 100
# Held, so that no job runs and competes with the clients.
PLAIN = ("sbatch", "--quiet", "--hold", "--time=60", "--mem=1G", "--wrap=true")


class Cluster:
    """A running sandbox."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.entry = sandbox.entry()
        self.environment = {"PATH": os.environ["PATH"]} | sandbox.layout.environment()

    def output(self, *command: str) -> str:
        return subprocess.check_output([*self.entry, *command], env=self.environment, text=True)

    def time(self, command: Sequence[str]) -> float:
        argv = [*self.entry, *command]
        quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
        start = time.perf_counter()
        pid = os.posix_spawnp(argv[0], argv, self.environment, file_actions=quiet)
        if os.waitpid(pid, 0)[1] != 0:
            raise SystemExit(f"failed: {' '.join(command)}")
        return time.perf_counter() - start

    def flood(self, command: Sequence[str], count: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(self.time, [command] * count))
        return time.perf_counter() - start

    def controller_bytes(self) -> int:
        status = Path(f"/proc/{self.sandbox.daemons.pid('slurmctld')}/status").read_text()
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])


@contextmanager
def cluster(
    directory: Path,
    *,
    plugins: bool = True,
    additions: Path | None = None,
    accounts: bool = False,
    settings: str = "",
    guests: int = 0,
) -> Iterator[Cluster]:
    """`additions` is for the site file, and `settings` for slurm.conf.

    With `guests`, each platform has that many nodes, and runs real ones.
    """
    sandbox, nodes = Sandbox(directory), max(guests, 1)
    try:
        sandbox.claim_directory()
        site = sandbox.configure(vm=guests > 0, additions=additions, accounts=accounts, nodes=nodes)
        conf = sandbox.layout.slurm_conf
        conf.write_text(conf.read_text() + settings)
        if not plugins:
            ours = r"(?m)^(JobSubmitPlugins|PrologFlags)=.*"
            conf.write_text(re.sub(ours, "", conf.read_text()))
            (directory / "plugstack.conf").write_text("")
        sandbox.start(node_names(site, nodes))
        yield Cluster(sandbox)
    finally:
        sandbox.down()


def paired(sides: Sequence[tuple[Cluster, Sequence[str]]], rounds: int) -> list[float]:
    """Return each side's median seconds. The sides take turns in going first."""
    times: list[list[float]] = [[] for _ in sides]
    for turn in range(rounds):
        for index in np.roll(range(len(sides)), turn):
            times[index].append(sides[index][0].time(sides[index][1]))
    return [statistics.median(side) for side in times]


def scikit_learn_us() -> float:
    """One call for all six platforms, with a second-degree model of five features."""
    random = np.random.default_rng(0)
    model = make_pipeline(PolynomialFeatures(2), Ridge()).fit(
        random.random((99, 5)), random.random(99)
    )
    rows = random.random((6, 5))
    return (
        statistics.median(timeit.repeat(lambda: model.predict(rows), number=50, repeat=21))
        / 50
        * 1e6
    )


def measure(folder: Path) -> Iterator[tuple[str, bool]]:
    profile = folder / "profile.json"
    sweep = [str(native.find("teesched-suite")), "scan", "--size", "256"]
    subprocess.run(
        [native.find("teesched-profile"), "-o", profile, "--", *sweep],
        check=True,
        capture_output=True,
    )
    tagged = (*PLAIN, "--tee=confidential", f"--tee-profile={profile}")

    decide = [ROOT / "target/release/examples/decision", profile]
    turns = [(float(subprocess.check_output(decide)), scikit_learn_us()) for _ in range(7)]
    ours, theirs = np.median(turns, axis=0)
    yield f"one decision over 6 platforms: {ours:.1f} us (at most 20)", ours <= 20
    ratio = theirs / ours
    yield f"  faster than scikit-learn's predict: {ratio:.0f}x (at least 50)", ratio >= 50

    with (
        cluster(folder / "bare", plugins=False) as bare,
        cluster(folder / "tee") as tee,
    ):
        sides = []
        for side in (bare, tee):
            job = side.output("sbatch", "--parsable", "-o", os.devnull, "--wrap=sleep 600").strip()
            while side.output("squeue", "-h", "-j", job, "-o%T") != "RUNNING\n":
                time.sleep(0.1)
            sides.append((side, ("srun", f"--jobid={job}", "--overlap", "true")))
        base, step = paired(sides, PAIRS // 5)
        yield f"untagged step: {step / base:.3f}x of {base * 1e3:.1f} ms (no target)", True
        base, step = paired(
            [(bare, ("srun", "-psev", "true")), (tee, ("srun", "-psev", "true"))], 15
        )
        yield (
            f"untagged srun, allocating: {step * 1e3:.0f} ms against {base * 1e3:.0f} (no target)",
            True,
        )

    with (
        cluster(folder / "bare", plugins=False) as bare,
        cluster(folder / "flood") as tee,
    ):
        share = SUBMISSIONS // SLICES
        slices = [(bare.flood(PLAIN, share), tee.flood(tagged, share)) for _ in range(SLICES)]
        base, flood = map(sum, zip(*slices, strict=True))
        figure = f"{base / flood:.3f}x of {SUBMISSIONS / base:.0f} a second (at least 0.9)"
        yield (
            f"{SUBMISSIONS} tagged submissions from {CLIENTS} clients: {figure}",
            base / flood >= 0.9,
        )
        queued = tee.output("squeue", "-h", "--Format=admin_comment:").count("teesched:")
        logged = len((tee.sandbox.layout.log / "audit.jsonl").read_text().splitlines())
        yield f"  queued {queued}, in the audit log {logged} (all)", queued == logged == SUBMISSIONS

        tee.output(TEESCHED, "load")
        base, *others = paired([(bare, PLAIN), (tee, PLAIN), (tee, tagged)], PAIRS)
        for name, seconds, target in zip(("untagged", "tagged"), others, (1.05, 1.15), strict=True):
            figure = f"{seconds / base:.3f}x of {base * 1e3:.1f} ms (at most {target})"
            yield f"{name} sbatch behind those, with a snapshot: {figure}", seconds / base <= target

    # Slurm keeps each queued job, which would hide a leak. It keeps nothing of a dry run.
    with cluster(folder / "tee") as tee:
        dry = (*tagged, "--test-only")
        tee.flood(dry, SUBMISSIONS // 10)
        before = tee.controller_bytes()
        tee.flood(dry, SUBMISSIONS)
        growth = (tee.controller_bytes() - before) / SUBMISSIONS
        # The smallest leak is one 32-byte malloc chunk each time.
        yield (
            f"  slurmctld's growth over {SUBMISSIONS} dry runs: {growth:.1f} bytes each (under 32)",
            growth < 32,
        )


def main() -> int:
    build = ["cargo", "build", "--quiet", "--release", "--workspace", "--example=decision"]
    subprocess.run(build, cwd=ROOT, check=True)
    results = []
    with tempfile.TemporaryDirectory(prefix="teesched-bench-") as folder:
        for line, met in measure(Path(folder)):
            print(line if met else f"{line}  MISSED", flush=True)
            results.append(met)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
