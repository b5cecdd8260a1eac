"""--probe. Where a test needs a known ratio, ssbd.c stands in for the kernel's control."""

import signal
from pathlib import Path

import pytest
from pytest import approx

from cluster import wait_for

PROBE = ["-o", "out.json", "--probe"]


@pytest.fixture
def with_ssbd(tools):
    return {"LD_PRELOAD": str(tools / "ssbd.so")}


@pytest.fixture
def without_ssbd(with_ssbd):
    return with_ssbd | {"NO_SSBD_CONTROL": "1"}


def test_the_ratio_is_measured_and_the_repeats_are_announced_and_silent(profiler, with_ssbd):
    script = "echo out; echo err >&2; exec known hold 1 0.15"
    probe = profiler.probe("sh", "-c", script, env=with_ssbd)["probe"]
    assert 1.5 < probe["ssbd_ratio"] < 3.3
    assert probe["ssbd_ratio"] == approx(3, rel=0.4 + 3 * probe["noise"])
    lines = profiler.result.stderr.splitlines()
    assert "more than once" in lines[0]
    assert (profiler.result.stdout, lines.count("err")) == ("out\n", 1)


def test_the_real_kernel_disables_the_bypass_wherever_it_can(profiler):
    """Only a repeat that finds the bypass disabled fails."""
    script = "! grep -q '^Speculation_Store_Bypass:.*thread mitigated' /proc/self/status"
    if "Speculation_Store_Bypass:\tthread vulnerable" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel has no such control")
    assert profiler.probe("sh", "-c", script)["page_misses"] is not None
    assert "the SSBD ratio (a repeat exited with 1" in profiler.result.stderr


def test_a_kernel_without_the_control_leaves_the_ratio_null(profiler, without_ssbd):
    profile = profiler.probe("known", "calls", "0", "40", env=without_ssbd, user=True)
    assert profile["probe"] == {"ssbd_ratio": None, "noise": None}
    assert "cannot disable speculative store bypass" in profiler.result.stderr
    assert profile["futex_calls"] == 40


def test_a_traced_command_keeps_its_threads_and_signals(profiler, without_ssbd):
    script = "trap 'known threads 3 0; exit 0' USR1; kill -USR1 $$; exit 1"
    profile = profiler.probe("sh", "-c", script, env=without_ssbd, user=True)
    assert (profile["sources"]["forks"], profile["forks"]) == ({"from": "ptrace"}, 1)


def test_interrupting_a_repeat_keeps_the_first_run(profiler, without_ssbd):
    script = "mkdir first || { mkdir second; exec known calls 1e12 0; }"
    (temporary := profiler.work / "tmp").mkdir()
    temporary.chmod(0o777)
    argv = profiler.argv("sh", "-c", script, options=PROBE, user=True)
    with profiler.start(argv, env=without_ssbd | {"TMPDIR": str(temporary)}) as process:
        wait_for(lambda: any(temporary.rglob("second")))
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert (profiler.saved()["exit_code"], profiler.saved()["partial"]) == (0, False)
    assert not (profiler.work / "second").exists() and not any(temporary.iterdir())
