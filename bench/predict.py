"""How long `teesched predict` takes, against importing scikit-learn."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REPEATS = 11
TARGET = 0.2


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> int:
    predict = [str(Path(sys.executable).with_name("teesched")), "predict", "--mem=8G", "--cpus=4"]
    commands = {
        "import sklearn": [sys.executable, "-c", "import sklearn"],
        "predict, request": predict,
        "predict, profile": [*predict, str(ROOT / "models/profiles/npb-cg.json")],
    }
    rounds = [[seconds(command) for command in commands.values()] for _ in range(REPEATS)]
    baseline, *medians = map(statistics.median, zip(*rounds, strict=True))
    print(f"import sklearn: {baseline * 1000:.0f} ms")
    for name, median in zip(list(commands)[1:], medians, strict=True):
        ratio = median / baseline
        verdict = "ok" if ratio <= TARGET else "MISSED"
        print(f"{name}: {median * 1000:.0f} ms, ratio {ratio:.3f} (at most {TARGET}) {verdict}")
    return int(max(medians) / baseline > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
