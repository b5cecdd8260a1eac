"""The sandbox keeps to itself."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from cluster import TEESCHED, started, wait_for


def sandbox(*words):
    return subprocess.run([TEESCHED, "sandbox", *words], capture_output=True, text=True)


def test_it_listens_on_loopback_only_and_leaves_nothing_running():
    with started() as cluster:
        daemons = cluster.sandbox.daemons
        pids = [daemons.pid(name) for name in daemons.names()]
        sockets = cluster.run("ss", "-Hltnp", admin=True).stdout.splitlines()
        ours = [line.split()[3] for line in sockets if any(f"pid={pid}," in line for pid in pids)]
        # The controller, five nodes and the key broker.
        assert len(ours) == 7
        assert all(address.startswith("127.0.0.1:") for address in ours)
        assert "already up" in sandbox("up", cluster.root).stderr

        ran = sandbox("run", cluster.root, "--", "sh", "-c", "pwd; sinfo -ho%P -pnormal; exit 3")
        assert (ran.stdout.split(), ran.returncode) == ([os.path.realpath("."), "normal*"], 3)
        # Snakemake's steps drop SLURM_CONF. The real srun would search DNS, so it is not tried.
        step = "unset SLURM_CONF; command -v srun | grep sandbox && srun echo ran"
        job = f"sbatch -Q --wait -o out --wrap '{step}'"
        typed = subprocess.run(
            [TEESCHED, "sandbox", "shell", cluster.root],
            input=f"{job}; cat out; exit 3",
            env={"PATH": "/usr/bin:/bin", "SHELL": "/bin/bash"},
            cwd=cluster.work,
            capture_output=True,
            text=True,
        )
        assert (typed.stdout.split(), typed.returncode) == (
            [f"{cluster.layout.bin}/srun", "ran"],
            3,
        )
        assert "nothing after --" in sandbox("down", cluster.root, "--", "word").stderr
        cluster.submit("--tee=confidential", "--wrap=sleep 600")
        scratch = cluster.layout.munge.resolve()
        assert sandbox("down", cluster.root).returncode == 0
        assert daemons.names() == []
        assert not scratch.exists()
        assert "no sandbox is up" in sandbox("run", cluster.root, "--", "true").stderr
        assert sandbox("up", cluster.root, "--no-vm").returncode == 0


def test_it_does_not_take_over_a_directory_in_use(tmp_path):
    (tmp_path / "slurm.conf").write_text("mine")
    assert "choose an empty directory" in sandbox("up", tmp_path, "--no-vm").stderr
    assert "not a sandbox" in sandbox("down", tmp_path).stderr
    assert (tmp_path / "slurm.conf").read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "says"),
    [("[platform.a\n", "line 1"), ("[platform.sev]\nemulatd = true\n", "did you mean `emulated`")],
)
def test_a_bad_site_file_is_named(tmp_path, text, says):
    (tmp_path / "extra.toml").write_text(text)
    result = sandbox("up", tmp_path / "box", "--no-vm", "--config", tmp_path / "extra.toml")
    assert (result.returncode, says in result.stderr) == (1, True)


@pytest.mark.parametrize("dead", ["slurmctld", "munged", "snp-node"])
@pytest.mark.slow
def test_down_leaves_nothing_whatever_has_died(dead):
    with started() as cluster:
        script = (
            "setsid env -i sleep 600 & echo $! $$ $PPID > pids.new; mv pids.new pids; sleep 600"
        )
        cluster.submit("--tee=restricted", "--wrap", script)
        wait_for((cluster.work / "pids").exists)
        job = [int(pid) for pid in (cluster.work / "pids").read_text().split()]
        os.kill(cluster.sandbox.daemons.pid(dead), signal.SIGKILL)
        assert sandbox("down", cluster.root).returncode == 0
        assert [pid for pid in job if Path(f"/proc/{pid}/exe").exists()] == []
        assert sandbox("up", cluster.root, "--no-vm").returncode == 0
