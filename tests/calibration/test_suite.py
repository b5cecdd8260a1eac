import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from teesched.calibration.plan import KERNELS, STARTUP
from teesched.system import native

WORKING = [kernel for kernel in KERNELS if kernel != STARTUP]


@pytest.fixture
def suite(tmp_path):
    def run(*words, **options):
        argv = [native.find("teesched-suite"), *map(str, words)]
        environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
        return subprocess.run(
            argv, cwd=tmp_path, env=environment, capture_output=True, text=True, **options
        )

    return run


def test_the_plan_knows_every_kernel(suite):
    listed = re.findall(r"^  (\S+)", suite("--help").stdout.partition("kernels:\n")[2], re.M)
    assert sorted(listed) == sorted(KERNELS)


@pytest.mark.parametrize("kernel", WORKING)
def test_a_kernel_checks_its_own_result(suite, tmp_path, kernel):
    for threads in (1, 3):
        done = suite(kernel, "--size", 3, "--threads", threads, "--rounds", 2)
        assert re.fullmatch(r"teesched-suite rounds 2 seconds [\d.]+\n", done.stdout), done.stderr
    damaged = suite(kernel, "--size", 1, "--corrupt")
    assert (damaged.returncode, damaged.stdout) == (1, "")
    assert "wrong result" in damaged.stderr
    assert list(tmp_path.iterdir()) == []


def test_seconds_end_a_run_before_its_rounds(suite):
    words = suite("compute", "--rounds", 10**9, "--seconds", 0.05).stdout.split()
    assert 1 <= int(words[2]) < 10**9
    assert float(words[4]) >= 0.05
    assert suite("compute", "--seconds", 0.001, "--at-least", 20).stdout.split()[2] == "20"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["scna"], "unknown kernel 'scna'"),
        (["scan", "--size", "0"], "--size: '0' is not a number from 1"),
        (["scan", "--threads", "nan"], "--threads: 'nan'"),
        (["scan", "--rounds"], "--rounds: ''"),
        (["scan", "--fast", "1"], "unknown option '--fast'"),
    ],
)
def test_bad_arguments_are_named(suite, words, message):
    done = suite(*words)
    assert done.returncode == 2
    assert message in done.stderr


def test_time_passes_on_the_exit_code(suite, tmp_path):
    assert suite("time", 60, "took", "sh", "-c", "sleep 0.05; exit 3").returncode == 3
    assert float((tmp_path / "took").read_text()) >= 0.05


def test_time_ends_the_whole_command_at_the_limit(suite, tmp_path):
    began = time.monotonic()
    # The pipes stay open for as long as either sleep lives.
    assert suite("time", 0.2, "took", "sh", "-c", "sleep 100 & sleep 100").returncode == 124
    assert time.monotonic() - began < 100
    assert not (tmp_path / "took").exists()


def test_machine_counts_the_cpus_that_it_may_use(suite):
    one = {min(os.sched_getaffinity(0))}
    machine = suite("machine", preexec_fn=lambda: os.sched_setaffinity(0, one))
    assert json.loads(machine.stdout)["cpus"] == 1


def test_ssbd_takes_effect_or_refuses_to_run(suite):
    done = suite("ssbd", "grep", "Store_Bypass", "/proc/self/status")
    if "Store_Bypass:\tthread" in Path("/proc/self/status").read_text():
        assert "mitigated" in done.stdout
    else:
        assert (done.returncode, done.stdout) == (2, "")
        assert "cannot disable speculative store bypass" in done.stderr
