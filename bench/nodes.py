"""What a job on several nodes costs: the start of its guests, its steps, and the nodes' forwarding.

The guests are emulated and share this machine's CPUs, so only the forwarding is as on a real node.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from controller import Cluster, cluster

ROUNDS = 3
STREAM_MIB = 1024
TARGET_S_PER_GIB = 2.0
JOB = ("sbatch", "--parsable", "--tee=restricted", "--mem=300", "--time=60")
# Each line reaches the file at once, and this process notes when.
STEPS = "echo; srun true; echo; srun true; echo"
STREAM = f"""
import os, socket, time
if os.environ["SLURM_NODEID"] == "0":
    peer = socket.create_server(("", 5000)).accept()[0]
    print(flush=True)
    room, total = bytearray(1 << 20), 0
    while count := peer.recv_into(room):
        total += count
    print(total, flush=True)
    time.sleep(5)
else:
    while (peer := socket.socket()).connect_ex(("snp-node", 5000)):
        time.sleep(0.1)
    time.sleep(1)
    for _ in range({STREAM_MIB}):
        peer.sendall(bytes(1 << 20))
"""


class Job:
    def __init__(self, running: Cluster, nodes: int, script: str) -> None:
        self.running = running
        self.id = running.output(*JOB, f"--nodes={nodes}", f"--wrap={script}").strip()
        self.output = Path(f"slurm-{self.id}.out")

    def printed(self, lines: int) -> float:
        """Return when the job has printed so many lines. With 0, when Slurm has started it."""
        deadline = time.monotonic() + 1200
        while not self.output.exists() or self.output.read_text().count("\n") < lines:
            if time.monotonic() > deadline:
                raise SystemExit(f"job {self.id} printed fewer than {lines} lines")
            time.sleep(0.005)
        return time.monotonic()

    def finish(self, expected: str) -> None:
        while self.running.output("squeue", "--noheader", f"--jobs={self.id}"):
            time.sleep(0.2)
        if (said := self.output.read_text()) != expected:
            raise SystemExit(f"job {self.id} failed: {said}")


def starts(running: Cluster, nodes: int) -> list[float]:
    """Return the seconds until the script starts, and those of its first and second step."""
    job = Job(running, nodes, STEPS)
    times = [job.printed(lines) for lines in range(4)]
    job.finish("\n" * 3)
    return [times[next_one] - times[next_one - 1] for next_one in range(1, 4)]


def keepers_s(running: Cluster) -> float:
    """Return the CPU time of this cluster's keepers, without their QEMUs."""
    ours = str(running.sandbox.layout.lib)
    ticks = []
    for pid in subprocess.check_output(["pgrep", "-x", "teesched-keeper"], text=True).split():
        if Path(f"/proc/{pid}/exe").resolve().is_relative_to(ours):
            fields = Path(f"/proc/{pid}/stat").read_text().split()
            ticks.append(int(fields[13]) + int(fields[14]))
    if len(ticks) != 2:
        raise SystemExit(f"found {len(ticks)} keepers, not 2")
    return sum(ticks) / os.sysconf("SC_CLK_TCK")


def forwarding(running: Cluster) -> bool:
    Path("stream.py").write_text(STREAM)
    job = Job(running, 2, "srun /usr/bin/python3 stream.py")
    began, before_s = job.printed(1), keepers_s(running)
    took_s, used_s = job.printed(2) - began, keepers_s(running) - before_s
    job.finish(f"\n{STREAM_MIB << 20}\n")
    cost = used_s * 1024 / STREAM_MIB
    print(
        f"forwarding, both nodes together: {cost:.2f} CPU-s a GiB (target: at most "
        f"{TARGET_S_PER_GIB:g}), at {STREAM_MIB / took_s:.0f} MiB/s"
    )
    return cost <= TARGET_S_PER_GIB


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="teesched-bench-") as top:
        os.chdir(top)
        with cluster(Path(top) / "sandbox", guests=4) as running:
            running.environment["XDG_DATA_HOME"] = top
            rounds = [{n: starts(running, n) for n in (1, 2, 4)} for _ in range(ROUNDS)]
            best = {n: [min(run[n][at] for run in rounds) for at in range(3)] for n in rounds[0]}
            for nodes, (start, first, second) in best.items():
                print(
                    f"{nodes} guests: the script starts after {start:.1f} s, "
                    f"{start / best[1][0]:.2f}x one guest; "
                    f"its first srun takes {first:.1f} s, and its second {second:.1f} s"
                )
            return int(not forwarding(running))


if __name__ == "__main__":
    raise SystemExit(main())
