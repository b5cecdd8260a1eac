"""The CPU time of `teesched audit` for a large study, with and without slurmdbd.

The study's tasks really run, and leave receipts. Their platform passes them through, so the
receipts hold no hardware report.
"""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from controller import TEESCHED, Cluster, cluster

TASKS = 10_000
TARGET_S = 10
SITE = '[platform.sev]\nemulated = false\nlauncher = "command"\ncommand = ["env"]\n'
CONF = f"MaxArraySize={TASKS + 1}\nMaxJobCount={2 * TASKS}\nMinJobAge=86400\n"


def timed(running: Cluster, *command: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [*running.entry, *command],
        env=running.environment,
        capture_output=True,
        text=True,
        check=False,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done


def measure(running: Cluster, stray: str, page: Path) -> bool:
    cpu_s, done = timed(running, TEESCHED, "audit", "--json", f"--html={page}")
    base_s, _ = timed(running, "squeue", "--states=all", "--format=%all")
    found = json.loads(done.stdout)
    checked = sum(job["receipt"].startswith("does not verify") for job in found["jobs"])
    if (done.returncode, found["jobs"][0]["job_id"], checked) != (1, stray, TASKS):
        raise SystemExit(f"a wrong audit of job {stray}: {found['jobs'][0]}; {checked} receipts")
    print(
        f"from {found['source']}: {cpu_s:.1f} s of CPU time (at most {TARGET_S}), "
        f"{cpu_s / base_s:.1f}x that of squeue{'  MISSED' * (cpu_s > TARGET_S)}"
    )
    return cpu_s <= TARGET_S


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="teesched-bench-") as top:
        folder = Path(top)
        (folder / "site.toml").write_text(SITE)
        with cluster(
            folder / "sandbox", additions=folder / "site.toml", accounts=True, settings=CONF
        ) as running:
            running.environment["XDG_DATA_HOME"] = top
            job = ("sbatch", "--parsable", "--mem=10", "-o/dev/null", "--wrap=true")
            running.output(*job, "--tee=confidential", "--tee-platform=sev", f"--array=1-{TASKS}")
            stray = running.output(*job).strip()
            while running.output("squeue", "-h"):
                time.sleep(5)
            with_database = measure(running, stray, folder / "page.html")
            running.sandbox.daemons.stop("slurmctld")
            conf = running.sandbox.layout.slurm_conf
            conf.write_text(re.sub(r"(?m)^AccountingStorage.*", "", conf.read_text()))
            running.sandbox.start_controller()
            return int(not (measure(running, stray, folder / "page.html") and with_database))


if __name__ == "__main__":
    sys.exit(main())
