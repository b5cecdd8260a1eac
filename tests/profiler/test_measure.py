"""Programs of known behaviour."""

import os
import shutil
from bisect import bisect_left

import pytest
from pytest import approx

ROOT = os.geteuid() == 0
MIXED_CALLS = ["sh", "-c", "known calls 3000 500; for i in 1 2 3 4 5 6 7 8; do /bin/true; done"]


def turnover(profile, size):
    curve = profile["footprint"]["turnover"]
    above = bisect_left(curve, size, key=lambda point: point[0])
    if above == len(curve):
        return 0
    (s0, t0), (s1, t1) = curve[above - 1 : above + 1]
    return t0 + (t1 - t0) * (size - s0) / (s1 - s0)


def strace_total(profiler, command):
    profiler.execute(["strace", "-f", "-c", "-U", "calls", "-o", "strace.txt", *command])
    return int((profiler.work / "strace.txt").read_text().split()[-2])


def test_a_pipeline_adds_up_for_an_ordinary_user(profiler):
    pipeline = "known meet 60 3 | known meet 100 3 | known meet 140 3"
    profile = profiler.measure("sh", "-c", pipeline, user=True)
    assert profile["peak_resident_mib"] == approx(300, rel=0.05)
    assert profile["peak_virtual_mib"] > 300 > profile["peak_process_virtual_mib"] > 140
    assert (profile["peak_processes"], profile["forks"]) == (4, 3)


def test_processes_in_turn_do_not_add_up(profiler):
    profile = profiler.measure("sh", "-c", "known hold 100 0.1; known hold 120 0")
    assert profile["peak_resident_mib"] == approx(120, rel=0.05)


def test_memory_shared_with_forked_workers_counts_once(profiler):
    profile = profiler.measure("known", "share", "200", "3", "0.5")
    assert profile["peak_resident_mib"] == approx(200, rel=0.05)


def test_an_orphan_stays_in_the_tree(profiler):
    profile = profiler.measure("sh", "-c", "(known meet 100 2 &); known meet 100 2")
    assert profile["peak_resident_mib"] == approx(200, rel=0.05)


def test_threads_and_the_machine(profiler):
    cpu = min(os.sched_getaffinity(0))
    profiler.execute(["taskset", "-c", str(cpu), *profiler.argv("known", "threads", "6", "0.5")])
    profile = profiler.saved()
    assert (profile["peak_threads"], profile["peak_processes"], profile["forks"]) == (7, 1, 0)
    assert profile["voluntary_switches"] >= 6
    assert profile["cpu_s"] < 0.2 < profile["elapsed_s"]
    assert (profile["machine"]["affinity"], profile["machine"]["cpus"]) == (str(cpu), 1)


def test_short_lived_children_count_and_every_value_has_a_source(profiler):
    profile = profiler.measure("sh", "-c", "for i in 1 2 3 4; do known io 1; done", user=True)
    assert profile["written_bytes"] == 64 << 20
    assert profile["read_bytes"] == approx(64 << 20, rel=0.01)
    numbers = {key for key, value in profile.items() if type(value) in (int, float)}
    assert numbers - set(profile["sources"]) == {"format", "exit_code"}


def test_system_calls_match_strace(profiler):
    profile = profiler.probe(*MIXED_CALLS)
    assert profile["syscalls"] == approx(strace_total(profiler, MIXED_CALLS), rel=0.005)
    assert (profile["futex_calls"], profile["forks"]) == (500, 9)
    assert profile["sources"]["syscalls"] == {"from": "tracepoint" if ROOT else "ptrace"}


def test_an_ordinary_user_gets_a_bound_and_with_the_probe_the_count(profiler):
    bound = profiler.measure(*MIXED_CALLS, user=True)
    assert bound["sources"]["syscalls"]["lower_bound"]
    assert bound["futex_calls"] is bound["instructions"] is bound["mem_accesses"] is None
    (line,) = profiler.result.stderr.splitlines()
    assert "perf is not on PATH" in line or "perf_event" in line
    assert "lower bound" in line and "--probe" in line

    exact = profiler.probe(*MIXED_CALLS, user=True)
    expected = strace_total(profiler, ["env", *MIXED_CALLS])
    assert bound["syscalls"] < exact["syscalls"] == approx(expected, rel=0.005)
    assert (exact["futex_calls"], exact["forks"]) == (500, 9)
    assert exact["sources"]["syscalls"] == {"from": "ptrace"}


def test_without_tracefs_only_root_counts_exactly_and_nothing_gets_mounted(profiler):
    count = "$(grep -c tracefs /proc/self/mounts)"
    script = f'before={count}; "$@" && [ $before = {count} ]'
    shell = ["sh", "-c", script, "-"]
    # It takes root, and in a plain chroot even root cannot have mounts of its own.
    if profiler.execute(["unshare", "--mount", "true"]).returncode == 0:
        shell = ["unshare", "--mount", "sh", "-c", f"umount -a -t tracefs; {script}", "-"]
    result = profiler.execute([*shell, *profiler.argv("known", "calls", "0", "70")])
    assert result.returncode == 0, result.stdout
    assert profiler.saved()["futex_calls"] == (70 if ROOT else None)


def test_counters_come_from_perf_in_the_c_locale(profiler):
    """The real perf attaches, and counts page faults under the names of hardware events."""
    names = ["instructions", "L1-dcache-loads", "L1-dcache-stores"]
    events = ",".join(f"software/config=2,name='{name}'/" for name in names)
    wrapper = profiler.work / "perf"
    wrapper.write_text(
        '#!/bin/sh\ntest "$LC_ALL" = C || exit 1\nshift 5\n'
        f'exec {shutil.which("perf")} stat -x , -e "{events}" "$@"\n'
    )
    wrapper.chmod(0o755)
    env = {"PATH": f"{profiler.work}:{profiler.environment['PATH']}", "LC_ALL": "C.UTF-8"}
    profile = profiler.measure("sh", "-c", "known hold 20 0; known hold 20 0", env=env)
    if profile["instructions"] is None:
        assert "perf_event_paranoid" in profiler.result.stderr
    else:
        assert profile["instructions"] == approx(profile["minor_faults"], rel=0.02)
        assert profile["mem_accesses"] == 2 * profile["instructions"]
        assert profile["sources"]["instructions"]["coverage"] == 1
    assert profile["llc_misses"] is None


@pytest.mark.slow
def test_a_sweep_turns_over_at_its_own_rate(profiler):
    profile = profiler.measure("known", "crawl", "512", "512", "8", user=True)
    assert profile["peak_resident_mib"] == approx(512, rel=0.05)
    assert turnover(profile, 93) == approx(float(profiler.result.stdout), rel=0.25)
    assert turnover(profile, 600) == 0


def test_memory_that_is_only_held_hardly_turns_over(profiler):
    profile = profiler.measure("known", "sweep", "1024", "10", "2")
    assert turnover(profile, 93) < 0.02 * float(profiler.result.stdout)
    assert turnover(profile, 5) > 10 * turnover(profile, 93)


def test_a_late_phase_counts(profiler):
    profile = profiler.measure("known", "phases", "200", "2", "3")
    assert turnover(profile, 93) == approx(float(profiler.result.stdout), rel=0.5)
