"""Run every benchmark, and exit 1 if any misses a target."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = (
    "accuracy",
    "controller",
    "replay",
    "audit",
    "survey",
    "predict",
    "profiler",
    "counting",
    "launcher",
    "nodes",
    "files",
    "enclave",
    "sealing",
    "study",
    "calibration",
)


def main() -> int:
    missed = []
    for name in BENCHMARKS:
        print(f"\n== {name}", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        if subprocess.run([sys.executable, script], check=False).returncode != 0:
            missed.append(name)
    print(f"\nmissed a target: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
