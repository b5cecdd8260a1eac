"""A repeat does the first run's work again, or the probe takes nothing from it."""

import os
import subprocess

import pytest

from cluster import wait_for

TRACE = ("-o", "out.json", "--probe", "--no-ssbd", "--count-budget=0")
# Only a repeat that does this step finds the lack.
STEP = "ls /proc >/dev/null"
mounts = pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a file system")


def lacks(profile):
    return [lack["what"] for lack in profile["enclave_lacks"]]


@pytest.mark.parametrize(
    "script",
    [
        f"[ -d index ] || {{ {STEP}; mkdir index; }}",
        f"[ -s index ] || {{ {STEP}; echo >index; }}; cat index",
        f"[ -e index ] || {STEP}; date >index",
        f'[ "$(echo *.idx)" != "*.idx" ] || {{ {STEP}; : >a.idx; }}',
        f"(set -C; true >result && {STEP}) | cat",
        f"mkdir a; mkdir b; ln -s a c; mkfifo d; {STEP}",
        f"printf 'a:\\n\\t{STEP}; touch a\\n' | make -f -",
        f"i=0; while [ -e run$i ]; do i=$((i + 1)); done; : >run$i; [ $i != 0 ] || {STEP}",
        f"sed -i s/^/x/ input; [ -e log ] || {{ {STEP}; date >log; }}",
    ],
)
def test_the_first_runs_results_spare_a_repeat_no_step(profiler, script):
    profiler.measure("sh", "-c", "echo >input", user=True)
    profile = profiler.measure("sh", "-ec", script, options=TRACE, user=True)
    assert lacks(profile) == ["process-list"]
    assert (profiler.work / "input").read_text() in ("\n", "x\n")


def test_the_counts_include_a_step_that_fails_on_its_own_result(profiler):
    script = "(set -C; true >result && known hold 64 0) | cat"
    profile = profiler.measure("sh", "-c", script, options=TRACE[:4])
    assert profile["first_touches"] > 0.9 * 64 * 256


@mounts
def test_a_new_directory_is_known_without_a_time_of_birth(profiler):
    argv = profiler.argv("sh", "-c", f"[ -d index ] || {{ {STEP}; mkdir index; }}", options=TRACE)
    argv[2] = profiler.output
    start = 'mkdir ram; mount -t ramfs none ram; cd ram; exec "$@"'
    assert profiler.execute(["unshare", "-m", "sh", "-ec", start, "-", *argv]).returncode == 0
    assert lacks(profiler.saved()) == ["process-list"]


def test_a_file_that_another_program_made_meanwhile_stays_in_view(profiler):
    script = f": >>started; until [ -s go ]; do sleep 0.01; done; if cat late; then {STEP}; fi"
    (go := profiler.work / "old").write_text("go")
    argv = profiler.argv("sh", "-c", script, options=TRACE)
    with profiler.start(argv, stdout=subprocess.DEVNULL) as process:
        wait_for((profiler.work / "started").exists)
        (profiler.work / "late").write_text("input")
        go.rename(profiler.work / "go")
        assert process.wait() == 0
    assert lacks(profiler.saved()) == ["process-list"]


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("rm input && known hold 100 0; true", "a repeat's largest process held"),
        ("rm input && printf %2000000s x >out; true", "a repeat wrote"),
        ("[ -e did ] || { [ -s input ] && : >input >did; }", "did, and did not make it again"),
        (
            'd=$(mktemp -d -p .); ln -s /bin/sh "$d"; echo "#!$PWD/$d/sh" >s; chmod +x s; ./s',
            "runs a script whose #! names a sh that the command made",
        ),
    ],
)
def test_a_repeat_that_cannot_be_whole_is_refused(profiler, script, why):
    (profiler.work / "input").write_text("text")
    assert why in profiler.refusal("bash", "-c", script)


@mounts
def test_copies_that_do_not_fit_stop_the_probe(profiler):
    argv = profiler.argv("sh", "-c", "echo >/dev/full; seq 30000 >big; true", options=TRACE)
    start = 'mkdir -p tmp; mount -t tmpfs -o size=$0 none tmp; TMPDIR=$PWD/tmp exec "$@"'
    for size, code in [("1m", 0), ("64k", 1)]:
        done = profiler.execute(["unshare", "-m", "sh", "-ec", start, size, *argv])
        assert done.returncode == code, done.stderr
    assert "seq runs out of room" in done.stderr and "TMPDIR" in done.stderr
    assert "enclave_lacks" not in profiler.saved()


@pytest.mark.parametrize(
    "script",
    [
        "echo x >>a; cmp a b; echo y >b; cmp a b; rm a; ln b a",
        "chmod -R u+w o; rm -r o; mkdir -p o/s; echo x >o/s/f; chmod -R a-w o",
    ],
)
def test_a_repeat_sees_its_changes_to_hard_links_and_closed_directories(profiler, script):
    profiler.measure("sh", "-ec", "echo >a; ln a b; mkdir o", user=True)
    assert lacks(profiler.measure("sh", "-ec", script, options=TRACE, user=True)) == []
