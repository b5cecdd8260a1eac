"""--probe. Where a test needs a known ratio, ssbd.c stands in for the kernel's control."""

import signal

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
    note = "sed -n 's/^Speculation_Store_Bypass:\\s*//p' /proc/self/status >>states"
    probe = profiler.probe("sh", "-c", note)["probe"]
    first, *repeats = (profiler.work / "states").read_text().splitlines()
    if first == "thread vulnerable":
        assert set(repeats) == {first, "thread mitigated"}
        assert probe["ssbd_ratio"] > 0
    else:
        assert set(repeats) <= {first}
        assert probe["ssbd_ratio"] is None


def test_a_kernel_without_the_control_leaves_the_ratio_null(profiler, without_ssbd):
    profile = profiler.probe("known", "calls", "0", "40", env=without_ssbd, user=True)
    assert profile["probe"] == {"ssbd_ratio": None, "noise": None}
    assert "cannot disable speculative store bypass" in profiler.result.stderr
    assert profile["futex_calls"] == 40


def test_input_from_a_file_is_replayed_and_from_a_pipe_is_noticed(profiler, without_ssbd):
    reader = ["dd", "bs=100", "of=/dev/null", "status=none"]
    data = profiler.work / "data"
    data.write_text("x" * 100_000)
    with data.open() as file:
        profile = profiler.probe(*reader, stdin=file, env=without_ssbd, user=True)
    assert profile["sources"]["syscalls"] == {"from": "ptrace"} and profile["syscalls"] > 2000

    profile = profiler.probe(*reader, input=data.read_text(), env=without_ssbd, user=True)
    assert profile["sources"]["syscalls"]["lower_bound"]
    assert "input in a file" in profiler.result.stderr


def test_a_command_that_cannot_be_repeated_keeps_its_first_result(profiler, with_ssbd):
    profile = profiler.probe("mkdir", "once", env=with_ssbd, user=True)
    assert profile["probe"]["ssbd_ratio"] is None
    assert profile["sources"]["syscalls"]["lower_bound"]
    assert "a repeat exited with 1" in profiler.result.stderr


def test_a_traced_command_keeps_its_threads_and_signals(profiler, without_ssbd):
    script = "trap 'known threads 3 0; exit 0' USR1; kill -USR1 $$; exit 1"
    profile = profiler.probe("sh", "-c", script, env=without_ssbd, user=True)
    assert (profile["sources"]["forks"], profile["forks"]) == ({"from": "ptrace"}, 1)


def test_interrupting_a_repeat_keeps_the_first_run(profiler, without_ssbd):
    script = "mkdir first || { mkdir second; exec known calls 1e12 0; }"
    argv = profiler.argv("sh", "-c", script, options=PROBE, user=True)
    with profiler.start(argv, env=without_ssbd) as process:
        wait_for((profiler.work / "second").exists)
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert (profiler.saved()["exit_code"], profiler.saved()["partial"]) == (0, False)
