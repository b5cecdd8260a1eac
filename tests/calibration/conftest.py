import itertools
import json
import signal
import subprocess

import pytest

from teesched import cli
from teesched.site import load_site

SITE = """
state_dir = "state"

[platform.traced]
tee = "custom"
command = ["strace", "-D", "-f", "-o", "/dev/null"]
provides = ["encrypted-memory"]
emulated = true

[platform.pretend]
tee = "sev"
launcher = "command"
command = ["env"]
emulated = true

[platform.real]
tee = "sev"
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site file with no Slurm behind it."""
    path = tmp_path / "teesched.toml"
    path.write_text(SITE)
    monkeypatch.setenv("TEESCHED_CONFIG", str(path))
    monkeypatch.setattr("teesched.slurm.scontrol.kernels", lambda partition: {})
    monkeypatch.chdir(tmp_path)
    return load_site()


@pytest.fixture
def teesched(capsys):
    """Runs the CLI in this process. Returns stdout, parsed if JSON, or stderr if it `fails`."""

    def run(*words, fails=False):
        code = cli.main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert code == fails, err
        return err if fails else json.loads(out) if "--json" in words else out

    return run


@pytest.fixture
def made_up():
    """Makes rows for a platform on which each system call costs `cost_s`."""

    def rows(platform="traced", cost_s=10e-6, families=6):
        for family, rate in itertools.product(range(families), (100, 5_000, 60_000, 400_000)):
            calls = rate * (family + 1)
            yield {
                "platform": platform,
                "workload": f"program{family}-{rate}",
                "family": f"program{family}",
                "threads": 1,
                "resident_mib": 12.5 * (family + 1),
                "native_s": 2.5,
                "native_syscalls": calls,
                "tee_s": round(2.5 + calls * cost_s, 4),
            }

    return rows


@pytest.fixture
def timings(tmp_path, made_up):
    """Writes made-up rows to a clean CSV file."""

    def write(name="timings.csv", **options):
        rows = list(made_up(**options))
        lines = [rows[0].keys(), *(map(str, row.values()) for row in rows)]
        path = tmp_path / name
        path.write_text("".join(",".join(line) + "\n" for line in lines))
        return path

    return write


@pytest.fixture
def kill_at_every_step():
    """Yields after killing the command at its first fsync, then its second, and so on.

    Every file is synced just before it is put in place, and its directory just after.
    """

    def kill(*argv, before=lambda: None):
        for step in itertools.count(1):
            before()
            inject = f"inject=fsync:signal=KILL:when={step}"
            strace = ["strace", "-o", "/dev/null", "-e", "trace=fsync", "-e", inject]
            done = subprocess.run([*strace, *map(str, argv)], capture_output=True, text=True)
            if done.returncode != -signal.SIGKILL:
                assert done.returncode == 0, done.stderr
                assert step > 2
                return
            yield

    return kill
