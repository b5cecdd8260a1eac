from pathlib import Path

import pytest
from pytest import approx

from cluster import TEESCHED
from skips import SAMPLES, needs_samples

OWN = Path(__file__).parent / "data/imports"
# Instructions, elapsed seconds and peak resident KiB.
TRUE_VALUES = {
    "perf-text-plain.txt": (5927885177, 0.449450377, None),
    "perf-text-hybrid-de.txt": (approx(10.95e9, rel=0.001), 1.101976138, None),
    "perf-x-slash-fr.txt": (538077, None, None),
    "perf-json-interval.jsonl": (150684, None, None),
    "perf-text-not-supported.txt": (None, 6.491105847, None),
    "time-v-nonzero-exit.txt": (None, 0.02, 8724),
}
REPORT = """\
 Performance counter stats for '/home/me/bin/solve --key hidden':

          2,500.00 msec task-clock                #    0.999 CPUs utilized
     9,000,000,000      instructions              #    1.50  insn per cycle   (75.00%)
     3,000,000,000      L1-dcache-loads           #    1.200 G/sec            (50.00%)
     1,000,000,000      L1-dcache-stores:u        #  400.000 M/sec            (60.00%)
   <not supported>      LLC-load-misses

       2.502000000 seconds time elapsed
"""


def run_import(profiler, *files):
    return profiler.run(options=["--import", *files, "-o", "out.json"])


def imported(profiler, *files):
    result = run_import(profiler, *files)
    assert result.returncode == 0, result.stderr
    return profiler.saved()


def written(profiler, content, name="report.txt"):
    (profiler.work / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@needs_samples
@pytest.mark.parametrize("name", TRUE_VALUES)
def test_samples_import_to_their_true_values(profiler, name):
    profile = imported(profiler, SAMPLES / "perf" / name)
    kib = profile["peak_resident_mib"] and profile["peak_resident_mib"] * 1024
    assert (profile["instructions"], profile["elapsed_s"], kib) == TRUE_VALUES[name]
    assert profile["syscalls"] is profile["peak_threads"] is profile["footprint"] is None


@pytest.mark.parametrize(
    "content",
    [
        REPORT,
        REPORT.translate(str.maketrans(",.", ".,")),
        REPORT.translate(str.maketrans(",.", "\u202f,")),
        REPORT.translate(str.maketrans(",.", "\xa0,")).encode("latin-1"),
        REPORT.translate(str.maketrans(",.", " ,")),
        REPORT.replace("\n", "\r\n").encode("utf-8-sig"),
        REPORT.encode("utf-16"),
        "12 instructions\nsolved in 3 seconds user time\n" + REPORT,
    ],
    ids=["plain", "german", "french", "latin-1", "spaces", "windows", "utf-16", "after-output"],
)
def test_a_report_reads_alike_however_it_was_saved(profiler, content):
    profile = imported(profiler, written(profiler, content))
    keys = ["program", "cpu_s", "elapsed_s", "instructions", "mem_accesses", "llc_misses"]
    assert [profile[key] for key in keys] == ["solve", 2.5, 2.502, 9e9, 4e9, None]
    accesses = {"from": "loads + stores", "lower_bound": True, "coverage": 0.5}
    assert profile["sources"]["mem_accesses"] == accesses
    assert "hidden" not in profiler.output.read_text()


@pytest.mark.parametrize(
    "form", ["", "-x,", "-x; -I 20", "-j", "-j -I 20", "-I 20 --summary", "-r 2", "-r 2 -x,"]
)
def test_the_installed_perf_and_time_merge(profiler, form):
    command = ["known", "hold", "40", "0.05"]
    perf = ["perf", "stat", "-o", "perf.txt", "-e", "task-clock,faults", *form.split(), *command]
    counted = profiler.execute(perf)
    if counted.returncode != 0:
        assert "perf_event_paranoid" in counted.stderr
        pytest.skip("this kernel lets no user run perf")
    profiler.execute(["time", "-v", "-o", "time.txt", *command])
    argv = [TEESCHED, "profile", "--import", "perf.txt", "time.txt", "-o", "out.json"]
    assert profiler.execute(argv).returncode == 0
    profile = profiler.saved()
    assert profile["sources"]["cpu_s"]["from"] == "perf task-clock"
    assert 0 < profile["cpu_s"] < 5
    assert profile["minor_faults"] == approx(40 * 256, rel=0.05)
    assert profile["peak_resident_mib"] == approx(41, rel=0.05)


def test_the_better_count_wins_and_a_disagreement_is_told(profiler):
    other = written(profiler, "100,,instructions,1,100.00,,\n", "other.csv")
    result = run_import(profiler, written(profiler, REPORT), other)
    assert "other.csv disagrees" in result.stderr and "instructions" in result.stderr
    assert (profiler.saved()["instructions"], profiler.saved()["cpu_s"]) == (100, 2.5)


def test_counters_can_be_added_to_a_profile(profiler):
    before = profiler.measure("true")
    after = imported(profiler, "out.json", written(profiler, "7,,mem_access,1,100.00,,\n"))
    assert after["mem_accesses"] in (7, before["mem_accesses"] or 7)
    assert (after["machine"], after["syscalls"]) == (before["machine"], before["syscalls"])


def test_a_whole_machines_clock_is_not_the_commands(profiler):
    rows = (
        "CPU0,900.00,msec,task-clock,1,100.00\nCPU0,5,,cycles,1,100.00\nCPU1,6,,cycles,1,100.00\n"
    )
    assert "whole machine" in run_import(profiler, written(profiler, rows)).stderr
    assert (profiler.saved()["cycles"], profiler.saved()["cpu_s"]) == (11, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no measurement"),
        ("a shopping list\n", "no measurement"),
        (b"PERFILE2\xff\xfe\x00\x80", "not text"),
        ("\n1,234 msec task-clock\n", 'line 2: "1,234" is ambiguous'),
        ("5.93E+09,,instructions,1,100\n", "5.93e+09"),
        ("2,615,,instructions,1,100.00\n", '"2,615" is ambiguous'),
        ("-5,,instructions,1,100.00\n", '"-5"'),
        ("9" * 30 + ",,instructions,1,100.00\n", "`instructions`"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(profiler, content, cause):
    result = run_import(profiler, written(profiler, REPORT), written(profiler, content, "bad.txt"))
    assert result.returncode == 1 and "bad.txt" in result.stderr and cause in result.stderr
    assert not profiler.output.exists()


def test_an_input_is_not_overwritten(profiler):
    result = run_import(profiler, written(profiler, REPORT, "out.json"))
    assert "overwrite" in result.stderr and profiler.output.read_text() == REPORT


def test_an_oversized_file_is_refused(profiler):
    with (profiler.work / "huge.txt").open("w") as file:
        file.truncate(1 << 30)
    assert "larger than the limit" in run_import(profiler, "huge.txt").stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sacct", {"elapsed_s": 8715, "peak_resident_mib": 5266672 / 1024, "cpu_s": None}),
        ("seff", {"elapsed_s": 1200, "cpu_s": 4200, "peak_resident_mib": 5.02 * 1024}),
        (
            "gnu-time-default",
            {"elapsed_s": 1.17, "cpu_s": 0.3, "peak_resident_mib": 218192 / 1024}
            | {"minor_faults": 60623, "read_bytes": None, "voluntary_switches": None},
        ),
        ("hybrid-system-wide", {"cycles": 338449431, "cpu_s": None}),
        ("apple-pmu", {"instructions": 8920000000}),
    ],
)
@pytest.mark.parametrize("label", ["", " 0: "])
def test_what_slurms_users_have_at_hand_imports(profiler, name, expected, label):
    lines = (OWN / f"{name}.txt").read_text().splitlines(keepends=True)
    profile = imported(profiler, written(profiler, "".join(label + line for line in lines)))
    assert {key: profile[key] for key in expected} == approx(expected)
    assert profile["sources"].get("peak_resident_mib", {"lower_bound": True})["lower_bound"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "JobID|State|Elapsed|TotalCPU|CPUTime|MaxRSS|\n7|TIMEOUT|1-00:00:10|12:30.500|9-00:00:00||\n"
            "7.batch|CANCELLED|1-00:00:10|12:30.500|9-00:00:00|1.50G|\n",
            {"elapsed_s": 86410, "cpu_s": 750.5, "peak_resident_mib": 1536, "partial": True},
        ),
        (
            "JobID|Elapsed|TotalCPU|MaxRSS\n7|00:01:00|00:00:00|\n7.batch|00:01:00|00:00:00|0\n",
            {"elapsed_s": 60, "cpu_s": None, "peak_resident_mib": None},
        ),
        (
            "Job ID: 7\nState: FAILED (exit code 3)\nCPU Utilized: 00:00:00\n"
            "Job Wall-clock time: 00:00:09\nMemory Utilized: 8.00 GB (estimated maximum)\n",
            {"elapsed_s": 9, "cpu_s": None, "peak_resident_mib": None, "exit_code": 3},
        ),
    ],
)
def test_what_accounting_did_not_measure_stays_null(profiler, text, expected):
    profile = imported(profiler, written(profiler, text))
    assert {key: profile[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("more", "tasks", "partial", "exit_code"),
    [
        ("", 2, False, 0),
        ("7_3|FAILED|2:0|00:00:01|00:01.000|\n", 3, True, 2),
        ("7_3|RUNNING|0:0|00:00:01|00:00:00|\n", 3, True, 0),
        ("7_[2-9%2]|PENDING|0:0|00:00:00|00:00:00|\n", 9, True, 0),
    ],
)
def test_an_array_has_its_longest_time_and_largest_memory(
    profiler, more, tasks, partial, exit_code
):
    text = """JobID|State|ExitCode|Elapsed|TotalCPU|MaxRSS
7_2|COMPLETED|0:0|00:01:00|00:50.000|
7_2.batch|COMPLETED|0:0|00:01:00|00:50.000|402M
7_1|COMPLETED|0:0|00:09:00|08:00.000|
7_1.batch|COMPLETED|0:0|00:09:00|08:00.000|13M
"""
    profile = imported(profiler, written(profiler, text + more))
    assert [profile[key] for key in ("elapsed_s", "cpu_s", "peak_resident_mib")] == [540, 480, 402]
    assert (profile["partial"], profile["exit_code"]) == (partial, exit_code)
    assert profile["array"] == {"tasks": tasks, "succeeded": "1-2"}


@pytest.mark.parametrize(
    ("job", "more"), [("7", ""), ("7_1", "7_2|COMPLETED|0:0|00:01:00\n")], ids=["job", "array"]
)
@pytest.mark.parametrize(
    ("first", "last", "partial"), [("REQUEUED", "COMPLETED", False), ("COMPLETED", "RUNNING", True)]
)
def test_a_requeued_job_ends_as_its_last_run_does(profiler, job, more, first, last, partial):
    text = f"""JobID|State|ExitCode|Elapsed
{job}|{first}|0:0|00:09:00
{job}.batch|CANCELLED|0:15|00:09:00
{job}|{last}|0:0|00:02:00
{job}.0|FAILED|1:0|00:01:00
"""
    profile = imported(profiler, written(profiler, text + more))
    assert (profile["partial"], profile["elapsed_s"]) == (partial, 540)


@pytest.mark.parametrize("labels", [("0", "1"), ("P0 0", "P1 0")])
def test_the_tasks_of_a_step_add_up(profiler, labels):
    first, second = (OWN / "gnu-time-default.txt").read_text().splitlines()
    slower = first.replace("0:01.17", "0:02.00")
    a, b = labels
    text = f"{b}: working\n{a}: {first}\n{b}: {slower}\n{b}: {second}\n{a}: {second}\n"
    profile = imported(profiler, written(profiler, text))
    assert [profile[key] for key in ("elapsed_s", "cpu_s", "minor_faults")] == [2, 0.6, 121246]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((OWN / "busybox-time.txt").read_text(), "busybox"),
        ((OWN / "macos-time.txt").read_text() + "  5000  instructions retired\n", "macOS"),
        ("\nreal\t0m1.002s\nuser\t0m0.001s\nsys\t0m0.000s\n", "no measurement"),
        ("JobID|Elapsed\n7_1|00:01:00\n8_1|00:09:00\n", "2 jobs"),
        ("JobID|Elapsed\n7_1|00:01:00\n7_2|00:09:00\n", "add State"),
        ("JobID|Elapsed\n7|02:30\n", "is ambiguous"),
        ("JobID|State|Elapsed\n123456789_1+|COMPLETED|00:01:00\n", "add JobID%200"),
        ((OWN / "sacct.txt").read_text().replace("5266672K", "5266672+"), "line 5, maxrss"),
    ],
)
def test_other_output_is_refused_with_what_is_read(profiler, content, cause):
    result = run_import(profiler, written(profiler, content))
    assert result.returncode == 1 and cause in result.stderr and "`sacct`" in result.stderr


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            " Performance counter stats for 'a':\n\n"
            "  1.000.000.000  cpu_atom/instructions/  #  1,00  insn per cycle  (25,00%)\n"
            "  5.000.000.000  cpu_core/instructions/  #  2,00  insn per cycle  (75,00%)\n\n"
            "  1,500000000 seconds time elapsed\n",
            {"instructions": 4e9, "elapsed_s": 1.5},
        ),
        (
            "2,50/msec/task-clock/2500000/100,00/1/CPUs utilized\n"
            "700000//instructions/2500000/100,00/1/insn per cycle\n",
            {"instructions": 700_000, "elapsed_s": None},
        ),
        (
            "".join(
                f'{{"interval" : {at}.0, "counter-value" : "{at}00.000000", "unit" : "", "event" : '
                '"instructions:u", "event-runtime" : 1000, "pcnt-running" : 100.00}\n'
                for at in (1, 2)
            ),
            {"instructions": 300, "elapsed_s": None},
        ),
    ],
    ids=["hybrid-german", "slashes-french", "json-intervals"],
)
def test_perfs_other_forms_import(profiler, content, expected):
    profile = imported(profiler, written(profiler, content))
    assert {key: profile[key] for key in expected} == expected


def test_what_may_be_several_runs_is_not_merged_in_silence(profiler):
    def said(text):
        return run_import(profiler, written(profiler, text)).stderr

    sacct, seff, time = (
        (OWN / f"{n}.txt").read_text() for n in ("sacct", "seff", "gnu-time-default")
    )
    assert "disagrees" in said(sacct + seff) and "disagrees" in said(seff + sacct)
    assert "add JobID" in said("Elapsed|MaxRSS\n00:01:00|\n00:09:00|4G\n")
    steps = time + time.replace("0:01.17", "15:01.17")
    assert "task 0 has runs that disagree" in said("".join(f"0: {x}\n" for x in steps.splitlines()))
