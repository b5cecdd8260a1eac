"""A sealed study: `data seal` against age, a job's start on a large set, and a busy broker.

Timed commands take turns, and each is given its shortest time, since other load only ever adds.
"""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from sealing import MIB, TEESCHED, Command, compare, main, make_root, serve, write_key, write_noise

SMALL_MIB = 20
MOST_SEAL_RATIO, MOST_MIB, MOST_START_RATIO = 1.5, 200, 1.2
TASKS = 1000
GUESTS = Path(__file__).resolve().parents[1] / "build/tasks"
HEADER = "#!/bin/sh\n#SBATCH --mem=128M --time=60\n"
SITE = '[platform.snp]\ntee = "sev-snp"\nlauncher = "qemu"\nemulated = true\n'
TRIAL = ["--allow-emulated", "--keys-on-cluster"]


def teesched(*words: str) -> str:
    return subprocess.run([TEESCHED, *words], check=True, capture_output=True, text=True).stdout


def seal(name: str, script: str, *options: str) -> None:
    Path("job.sh").write_text(HEADER + script)
    teesched("seal", "job.sh", "--root=root", *TRIAL, *options, "-o", name)


def sealing(rounds: int) -> bool:
    write_key()
    own: Command = [TEESCHED, "data", "seal", "plain-large", *TRIAL, "-o", "out"]
    age: Command = ["age", "-e", "-i", "key", "-o", "out", "plain-large/rest"]
    return compare("data seal", own, age, rounds, MOST_SEAL_RATIO, MOST_MIB)


def start(rounds: int) -> bool:
    """The whole of a job that reads one file of 1 MiB, in an emulated guest."""
    Path("site.toml").write_text(SITE)
    times: dict[str, list[float]] = {"small": [], "large": []}
    for name in times:
        teesched("data", "seal", f"plain-{name}", *TRIAL, "-o", name)
        options = [f"--data={name}", f"--releases={rounds}"]
        seal(f"on-{name}", f"busybox md5sum /data/{name}/sample", *options)
    for name in [*times] * rounds:
        began = time.monotonic()
        teesched(
            "launch", "--config=site.toml", "--platform=snp", "--mem=128M", f"--bundle=on-{name}"
        )
        times[name].append(time.monotonic() - began)
    small, large = map(min, times.values())
    print(
        f"a job that reads one file, emulated: {large:.2f} s on {MIB} MiB, {small:.2f} s on "
        f"{SMALL_MIB} MiB; ratio {large / small:.2f} (target: at most {MOST_START_RATIO})"
    )
    return large <= MOST_START_RATIO * small


def crowd(broker: subprocess.Popen[str], address: str) -> bool:
    """Each task may start only once, so a release that the kill wasted would lose it."""
    seal("array", f"#SBATCH --array=1-{TASKS}\ntrue", "--data=small", "--keep", "--releases=1")
    began, log = time.monotonic(), Path("broker/log.jsonl")
    before = log.read_text().count('"released"')
    with subprocess.Popen([GUESTS, "array"]) as guests:
        while (served := log.read_text().count('"released"') - before) < TASKS // 3:
            if guests.poll() is not None:
                return False
            time.sleep(0.02)
        broker.kill()
        broker.wait()
        with serve(address)[0] as again:
            guests.wait()
            again.kill()
    seconds = time.monotonic() - began
    listed = json.loads(teesched("broker", "list", "broker", "--json"))
    [job] = (job for job in listed["jobs"] if job["name"] == "array")
    print(
        f"{TASKS} tasks at once, and the broker killed after {served} releases: {job['releases']} "
        f"got their keys and {job['kept']} were committed, in {seconds:.1f} s (target: all)"
    )
    return guests.returncode == 0 and served < TASKS == job["releases"] == job["kept"]


def run(rounds: int) -> bool:
    make_root()
    for name, mib in (("small", SMALL_MIB), ("large", MIB)):
        Path(f"plain-{name}").mkdir()
        write_noise(Path(f"plain-{name}/rest"), mib)
        write_noise(Path(f"plain-{name}/sample"), 1)
    teesched("broker", "init", "broker", *TRIAL)
    broker, os.environ["TEESCHED_BROKER"] = serve("127.0.0.1:0")
    with broker:
        try:
            met = [sealing(rounds), start(rounds)]
            shutil.rmtree("large")
            return all([*met, crowd(broker, os.environ["TEESCHED_BROKER"].split("/")[2])])
        finally:
            broker.kill()


if __name__ == "__main__":
    raise SystemExit(main(run, __doc__))
