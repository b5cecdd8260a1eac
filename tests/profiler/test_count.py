"""The probe's counting run, against Cachegrind and against programs of known behaviour."""

import json
import re
import subprocess

import numpy as np
import pytest
from pytest import approx

import teesched

COUNT = ["-o", "out.json", "--probe", "--no-ssbd"]
PAGES_PER_MIB = 256
UNDER_VALGRIND = "case $LD_PRELOAD in *vgpreload*)"
SLOW_UNDER_VALGRIND = f"{UNDER_VALGRIND} sleep 100; esac"
POOL = """
import multiprocessing
def touch(mib):
    memory = __import__("mmap").mmap(-1, mib << 20)
    memory[::4096] = bytes(mib << 8)
if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        pool.map(touch, [200])
"""


def count(profiler, *command, options=(), **others):
    return profiler.measure(*command, options=[*COUNT, *options], **others)


def misses(profile, key, mib):
    return np.interp(mib, *np.transpose(profile[key]), right=0)


def cachegrind(profiler, cache, *command):
    options = ["--tool=cachegrind", "--cache-sim=yes", f"--LL={cache}", "--cachegrind-out-file=out"]
    assert profiler.execute(["valgrind", *options, *command]).returncode == 0
    text = (profiler.work / "out").read_text()
    names, totals = (re.search(rf"^{key}: (.*)", text, re.M)[1] for key in ("events", "summary"))
    return dict(zip(names.split(), map(int, totals.split()), strict=True))


@pytest.mark.parametrize(
    "command",
    [["known", "ordered", "48", "4e6"], ["known", "random", "48", "2e6"], ["sort", "-R", "words"]],
)
def test_the_counts_are_within_a_tenth_of_cachegrinds(profiler, command):
    (profiler.work / "words").write_text("".join(f"{n}\n" for n in range(5000)))
    profile = count(profiler, *command)
    pages = cachegrind(profiler, f"{24 << 20},96,4096", *command)
    for key, event in [("instructions", "Ir"), ("loads", "Dr"), ("stores", "Dw")]:
        if profile["sources"][key]["from"] == "Valgrind":
            assert profile[key] == approx(pages[event], rel=0.1), key
    if command[0] == "known":
        counted = misses(profile, "page_misses", 24) + profile["first_touches"]
        assert counted == approx(pages["DLmr"] + pages["DLmw"], rel=0.1)
        lines = cachegrind(profiler, f"{8 << 20},16,64", *command)
        # Line misses leave out first touches, of which there is one for each line visited.
        visited = 48 * 16384 * (1 if command[1] == "ordered" else 1 - np.exp(-2e6 / 48 / 16384))
        counted = misses(profile, "line_misses", 8) + visited
        assert counted == approx(lines["DLmr"] + lines["DLmw"], rel=0.1)


@pytest.mark.slow
def test_random_access_over_400_mib_is_told_from_a_sweep_of_it(profiler):
    visits, pages, slowdowns = 3 * 400 * 16384, 400 * PAGES_PER_MIB, {}
    for mode, expected in [("ordered", 2 * pages), ("random", visits * (1 - 93 / 400))]:
        profile = count(profiler, "known", mode, "400", str(visits))
        assert misses(profile, "page_misses", 93) == approx(expected, rel=0.03)
        assert misses(profile, "page_misses", 420) == 0
        assert profile["first_touches"] == approx(pages, rel=0.03)
        slowdowns[mode] = teesched.predict(profiler.output, platform="sgx1").platforms[0].slowdown
    assert slowdowns["random"] > 5 * slowdowns["ordered"] > 10


@pytest.mark.slow
def test_the_whole_process_tree_is_counted(profiler):
    one = count(profiler, "known", "random", "32", "1e6")
    script = "known random 32 1e6 & (known random 32 1e6); wait; exec known random 32 1e6"
    three = count(profiler, "sh", "-c", script)
    assert three["first_touches"] == approx(3 * one["first_touches"], rel=0.1)
    assert misses(three, "page_misses", 1) == approx(3 * misses(one, "page_misses", 1), rel=0.1)


def test_loads_are_serial_only_where_a_store_waits_for_them(profiler):
    assert count(profiler, "known", "histogram", "2e6")["serial_loads"] == approx(2e6, rel=0.05)
    assert count(profiler, "known", "random", "1", "2e6")["serial_loads"] < 1e5


def test_arithmetic_hides_no_load_store_or_serial_load(profiler):
    few, many = (count(profiler, "known", "weigh", turns) for turns in ["1e6", "3e6"])
    assert many["serial_loads"] - few["serial_loads"] == approx(2e6, rel=0.01)
    for key, each in [("loads", 4), ("stores", 1)]:
        if many["sources"][key]["from"] == "Valgrind":
            assert many[key] - few[key] == approx(each * 2e6, rel=0.01), key


def test_neighbouring_accesses_count_for_every_page_that_they_touch(profiler):
    profile = count(profiler, "known", "straddle", "192")
    assert profile["first_touches"] == approx(192 * PAGES_PER_MIB, rel=0.03)


def test_arithmetic_goes_on_after_a_fault_that_the_program_handles(profiler):
    assert "uncounted" not in count(profiler, "known", "resume")


@pytest.mark.parametrize(
    ("command", "options", "user", "reason"),
    [
        (["true"], [], True, "Valgrind is not on PATH"),
        (["known", "avx512"], [], False, "an instruction that Valgrind lacks"),
        (["sh", "-c", "known avx512 || true"], [], False, "an instruction that Valgrind lacks"),
        (["sh", "-c", SLOW_UNDER_VALGRIND], ["--count-budget=1"], False, "raise --count-budget"),
        (["known", "reserve", "1024", "64"], [], False, "which then did less"),
        (["true"], ["--count-budget=0"], False, "--count-budget is 0"),
        (["known", "sweep", "4", "4", "1"], [], False, "stop after a set time"),
        (["known", "sweep", "1", "1", "0.2"], [], False, "stop after a set time"),
    ],
)
def test_a_run_that_cannot_be_counted_keeps_its_profile_and_says_why(
    profiler, command, options, user, reason
):
    profile = count(profiler, *command, options=options, user=user)
    assert (profile["page_misses"], profile["serial_loads"], profile["partial"]) == (
        None,
        None,
        False,
    )
    assert reason in profile["uncounted"] and reason in profiler.result.stderr
    assert profile["cpu_s"] > 0


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("known reserve 1024 | cat", "known exited with 1 under Valgrind, which has too little"),
        ("known fragile; true", "known was killed by SIGSEGV under Valgrind, though not natively"),
        ("(sleep 0.1; known fragile) &", "known was killed by SIGSEGV under Valgrind"),
        (f"(false); ({UNDER_VALGRIND} exit 1; esac); true", "sh exited with 1 under Valgrind"),
    ],
)
def test_a_process_that_dies_under_valgrind_voids_the_counts(profiler, script, reason):
    profile = count(profiler, "sh", "-c", script)
    assert reason in profile["uncounted"] and profile["first_touches"] is None


@pytest.mark.parametrize(
    ("script", "line"),
    [
        # Valgrind lets no program change its hard limit.
        ("echo early >&2; ulimit -n 256", "ulimit: error setting limit"),
        (f"{UNDER_VALGRIND} echo no luck >/dev/stderr; exit 3; esac", "last line was: no luck\n"),
        ("echo almost >&2; exec known fragile", "last line was: almost\n"),
        (f"{UNDER_VALGRIND} exit 3; esac", "wrote nothing to standard error"),
    ],
)
def test_a_failure_under_valgrind_shows_that_runs_last_line(profiler, script, line):
    profile, said = count(profiler, "sh", "-c", script), profiler.result.stderr
    assert "the run under Valgrind failed" in said and line in said
    assert "repeatable" not in said and "==" not in said
    assert "under Valgrind" in profile["uncounted"] and line not in profile["uncounted"]


def test_a_command_that_opens_its_standard_error_by_name_is_counted(profiler):
    assert "uncounted" not in count(profiler, "sh", "-c", "echo a | tee /dev/stderr >>/dev/fd/2")


def test_a_process_that_fails_natively_too_is_counted(profiler):
    assert "uncounted" not in count(profiler, "sh", "-c", "grep -q x /dev/null; yes | head -n1")


def test_a_process_that_the_command_ends_is_counted(profiler):
    """Only under Valgrind does the shell stay to see it end."""
    script = f"sleep 50 & seq 99999 | sort >o; kill $!; {UNDER_VALGRIND} wait; esac"
    assert "uncounted" not in count(profiler, "sh", "-c", script)


@pytest.mark.parametrize(
    ("script", "pages"),
    [
        ("ulimit -s unlimited; known stack 40 0", 40 * PAGES_PER_MIB),
        ("ulimit -s 65536; known stack 40 1", 40 * PAGES_PER_MIB),
        ("known crowd 600", 600),
    ],
)
def test_large_stacks_and_many_threads_are_counted(profiler, script, pages):
    profile = count(profiler, "sh", "-c", script)
    assert (profile["first_touches"] or 0) > 0.9 * pages, profiler.result.stderr


@pytest.mark.slow
def test_the_workers_of_pythons_forkserver_are_counted(profiler):
    (profiler.work / "pool.py").write_text(POOL)
    profile = count(profiler, "python3", "-S", "pool.py")
    assert (profile["first_touches"] or 0) > 200 * PAGES_PER_MIB, profiler.result.stderr


def test_waiting_for_a_busy_cpu_is_not_the_jobs_time(profiler):
    pinned = ["taskset", "-c", "0"]
    argv = profiler.argv(*pinned, "sh", "-c", "sleep 0.5; known compute 400")
    rivals = [subprocess.Popen([*pinned, profiler.tools / "known", "compute", "1e9"]) for _ in "ab"]
    try:
        assert profiler.execute(argv).returncode == 0
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    profile = profiler.saved()
    assert profile["elapsed_s"] > 0.5 + 2 * profile["cpu_s"]
    assert profile["unloaded_s"] == approx(0.5 + profile["cpu_s"], rel=0.25)


def test_a_smaller_sample_is_kept_only_if_it_is_smaller(profiler):
    small = profiler.measure("known", "compute", "50")
    (profiler.work / "small.json").write_text(json.dumps(small))
    options = ["-o", "out.json", "--smaller", "small.json"]
    kept = profiler.measure("known", "compute", "400", options=options)["smaller"]
    assert (kept["cpu_s"], kept["totals"]["minor_faults"]) == (
        small["cpu_s"],
        small["minor_faults"],
    )
    assert "smaller" not in profiler.measure("true", options=options)
    assert "at least 1.5 times as long" in profiler.result.stderr
    missing = profiler.run("touch", "ran", options=["--smaller", "absent.json"])
    assert missing.returncode == 1 and not (profiler.work / "ran").exists()
