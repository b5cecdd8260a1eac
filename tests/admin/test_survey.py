"""`teesched survey` on saved output of sacct, with no Slurm. data/sacct.txt is made up."""

import csv
import io
import json
import re
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest
from pytest import approx

from auditing import Page
from cluster import TEESCHED

TEXT = (Path(__file__).parent / "data/sacct.txt").read_text()
ROWS = [line.split("|") for line in TEXT.splitlines()]
SITE = """
[platform.snp]
tee = "sev-snp"
max_time_min = 600
max_mem_mib = 100000
allow_accounts = ["nobody"]
"""
Rows = list[list[str]]


class Surveyor:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(
        self, content: str | bytes, *options: str, **variables: str
    ) -> subprocess.CompletedProcess[str]:
        (self.folder / "jobs").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        env = {"HOME": str(self.folder), "SLURM_CONF": f"{self.folder}/absent", "TZ": "UTC-2"}
        env |= variables
        argv = [TEESCHED, "survey", "jobs", *options]
        return subprocess.run(argv, cwd=self.folder, env=env, capture_output=True, text=True)

    def __call__(self, content: str | bytes, *options: str) -> Any:
        done = self.run(content, "--json", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def survey(tmp_path_factory: pytest.TempPathFactory) -> Surveyor:
    return Surveyor(tmp_path_factory.mktemp("survey"))


@pytest.fixture(scope="module")
def clean(survey: Surveyor) -> Any:
    return survey(TEXT)


def platform(found: Any, name: str = "sev-snp") -> Any:
    return next(total for total in found["platforms"] if total["name"] == name)


def refused(total: Any) -> dict[str, tuple[int, float]]:
    return {why["reason"]: (why["jobs"], why["cpu_hours"]) for why in total["not_taken"]}


def joined(rows: Iterable[Iterable[str]], delimiter: str = "|", end: str = "\n") -> str:
    return "".join(delimiter.join(row) + end for row in rows)


def without(*headings: str, rows: Rows = ROWS) -> Rows:
    return [[c for h, c in zip(rows[0], row, strict=True) if h not in headings] for row in rows]


def changed(change: Callable[[str], str], *headings: str, rows: Rows = ROWS) -> Rows:
    def cells(row: list[str]) -> list[str]:
        return [change(c) if c and h in headings else c for h, c in zip(rows[0], row, strict=True)]

    return [rows[0], *map(cells, rows[1:])]


def fixed(rows: Rows = ROWS, **widths: int) -> str:
    """As sacct cuts and pads, which is by bytes."""
    sizes = [widths.get(heading, 80) for heading in rows[0]]

    def cell(text: str, size: int) -> bytes:
        return (text.encode()[: size - 1] + b"+" if len(text) > size else text.encode()).rjust(size)

    lines = (map(cell, row, sizes) for row in [rows[0], ["-" * n for n in sizes], *rows[1:]])
    return b"".join(b" ".join(line) + b" \n" for line in lines).decode(errors="replace")


def saved(rows: Rows, delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def as_german(cell: str) -> str:
    """A spreadsheet also takes step 103.0 for the number 103."""
    return re.sub(r"(?<=\d)\.(?=\d)", ",", cell.removesuffix(".0"))


def test_every_job_is_taken_refused_or_left_out(clean: Any) -> None:
    assert (clean["jobs"], clean["cpu_hours"], clean["requeued"]) == (7, 216, 1)
    assert clean["left_out"] == {"in_tee": 1, "running": 1, "never_started": 9}
    assert (clean["period"], clean["missing"]) == (["2026-03-01", "2026-04-05"], {})
    kinds = ["sev", "sev-es", "sev-snp", "sgx1", "sgx2", "tdx"]
    assert [total["name"] for total in clean["platforms"]] == kinds
    shapes = {"gpu": (1, 10), "heterogeneous": (1, 6)}
    guest, enclave = platform(clean), platform(clean, "sgx2")
    assert (guest["jobs"], guest["cpu_hours"], refused(guest)) == (5, 200, shapes)
    too_large = {"multi-node": (1, 64), "enclave-size": (1, 8)}
    assert (enclave["jobs"], refused(enclave)) == (3, shapes | too_large)
    assert enclave["unproven"] and not guest["unproven"]
    assert "64 GiB of EPC" in enclave["typical_hardware"]
    for total in clean["platforms"]:
        for key in ("extra_cpu_hours", "extra_gib_hours"):
            assert 0 < total[f"{key}_range"][0] < total[key] < total[f"{key}_range"][1]


def test_the_heaviest_programs_are_among_jobs_that_a_tee_could_take(clean: Any) -> None:
    assert [tuple(program.values()) for program in clean["programs"]] == [
        ("bwa_s1", True, 2, 116),
        ("climate", False, 1, 64),
        ("lammps", False, 1, 12),
        ("assemble", False, 1, 8),
    ]


def test_each_node_of_a_job_has_a_guest_up_to_the_limit(survey: Surveyor) -> None:
    def guest(nodes: int) -> Any:
        row = f"1|10:00:00|{8 * nodes}|{nodes}|mem={nodes}G"
        return platform(survey(f"JobID|Elapsed|AllocCPUS|NNodes|AllocTRES\n{row}\n"))

    one, four = guest(1), guest(4)
    assert four["gib_hours"] == approx(4 * one["gib_hours"])
    for key in ("extra_cpu_hours", "extra_gib_hours"):
        assert four[key] > 3.99 * one[key] > 0
    assert refused(guest(65)) == {"multi-node": (1, 5200)}


USAGE = ("TotalCPU", "SystemCPU", "MaxRSS", "MaxDiskRead", "MaxDiskWrite")
NO_RERUN = [row for row in ROWS if not row[0].startswith("107")]
FORMS = {
    "-p": joined(ROWS, end="|\n"),
    "commas": joined(ROWS, ","),
    "long delimiter": joined(ROWS, "::@"),
    "fixed": fixed(),
    "narrow": fixed(State=10, JobID=12, JobName=10, AdminComment=15),
    "cut letters": fixed(changed(lambda name: name + "é" * 20, "User"), User=10),
    "columns reversed": joined(row[::-1] for row in ROWS),
    "steps apart": joined([ROWS[0], ROWS[2], *ROWS[4:], ROWS[1], ROWS[3]]),
    "bytes": re.sub(r"(\d+)K", lambda size: str(int(size[1]) << 10), TEXT),
    "gibibytes": TEXT.replace("5767168K", "5.50G").replace("mem=16G", "mem=16384M"),
    "windows": "\ufeff" + joined(ROWS, end="\r\n"),
    "utf-16": saved(ROWS, "\t").encode("utf-16"),
    "csv": saved(ROWS, ","),
    "german": saved(changed(as_german, "JobID", *USAGE), ";"),
    "titles": "Jobs of 2026\n\n" + joined(ROWS, end="\n\n") + "||||\nend of report\n",
    "overlapping files": TEXT + "\ufeff" + joined(ROWS[:6]),
    "other columns too": TEXT + joined(without("Start", "User", "MaxRSS")),
    "other widths too": TEXT + fixed(State=10, JobName=5),
    "backslash-t": joined(ROWS, "\\t"),
    "sorted": joined([ROWS[0], *sorted(ROWS[1:14], key="|".join), *ROWS[14:]]),
    "no Elapsed": joined(without("Elapsed")),
    "footers": TEXT + joined([["Total", *ROWS[1][1:]], ["Total", "7"], ["20 rows"]]),
    "fixed footers": fixed([*ROWS, ["Total", *ROWS[1][1:]]]) + "  1,234 rows\n(20 rows)\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_saving_reads_alike(survey: Surveyor, clean: Any, form: str) -> None:
    found = survey(FORMS[form])
    for key in ("jobs", "platforms", "programs", "left_out", "missing"):
        assert found[key] == clean[key]


@pytest.mark.parametrize("name", ["a|b||c", 'say "hi', "two|or\nthree\nlines", "x|COMPLETED|7"])
def test_a_name_may_hold_anything(survey: Surveyor, clean: Any, name: str) -> None:
    found = survey(TEXT.replace("assemble", name))
    assert (found["platforms"], found["programs"][3]["name"]) == (clean["platforms"], name)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", (), "no line of headings"),
        (joined(ROWS[1:]), (), "no line of headings"),
        (joined([ROWS[1], *ROWS]), (), "rows above the headings"),
        (b"\x1f\x8b\x08\0\0", (), "not text"),
        (joined(ROWS[:1]), (), "no job to survey"),
        (joined([ROWS[0], ROWS[6]]), (), "only 8 jobs that never started"),
        (joined(ROWS[:1] + ROWS[2:4]), (), "only 1 job with rows only for steps"),
        (joined(without("Elapsed", "End")), (), "time (Elapsed)"),
        (joined(without("AllocCPUS", "AllocTRES")), (), "CPUs (AllocCPUS)"),
        (joined(without("JobID")), (), "no column JobID"),
        (fixed(changed("1234567{}".format, "JobID"), JobID=5), (), '"1234+" is cut short'),
        (joined(changed(lambda _: "0.08", "Elapsed")), (), 'line 2, elapsed: cannot read "0.08"'),
        (joined(changed(lambda time: time[:-3], "Elapsed")), (), '"02:00" is ambiguous'),
        (TEXT[:-130], (), "line 22 does not fit"),
        (joined([*ROWS[:4], ROWS[4][:2], *ROWS[5:]]), (), "line 5 does not fit"),
        (joined(without("Account")), ("--account=a",), "needs the column Account"),
        (fixed(ROWS[:4], Account=7), ("--account=genomics",), '"genomi+" is cut short'),
        (joined(without("Start", "End")), ("--since=2026-01-01",), "needs the column End"),
        (
            re.sub("2026-(..)-(..)T", r"\2/\1/2026 ", TEXT),
            ("--since=2026-01-01",),
            '"01/03/2026 12',
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_an_error_names_the_fault_and_the_command(
    survey: Surveyor, content: str | bytes, options: tuple[str, ...], cause: str
) -> None:
    done = survey.run(content, "--json", *options)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr and "`sacct --allusers" in done.stderr


@pytest.mark.parametrize(
    ("headings", "missing"),
    [
        (("MaxDiskRead", "MaxDiskWrite"), {"io"}),
        (("MaxRSS",), {"memory_use"}),
        (("TotalCPU", "SystemCPU"), {"cpu_use"}),
        (USAGE, {"cpu_use", "memory_use", "io"}),
    ],
)
def test_what_was_not_recorded_widens_the_range(
    survey: Surveyor, headings: tuple[str, ...], missing: set[str]
) -> None:
    known, found = survey(joined(NO_RERUN)), survey(joined(without(*headings, rows=NO_RERUN)))
    assert found["missing"] == dict.fromkeys(missing, 4)
    zeros = changed(lambda cell: "00:00:00" if ":" in cell else "0", *headings, rows=NO_RERUN)
    assert survey(joined(zeros))["platforms"] == found["platforms"]

    def width(answer: Any) -> float:
        ranges = (total["extra_cpu_hours_range"] for total in answer["platforms"])
        return float(sum(high - low for low, high in ranges))

    assert width(found) > width(known)


def test_jobs_whose_shape_is_unknown_are_named(survey: Surveyor) -> None:
    done = survey.run("JobID|Elapsed|NCPUS\n1|01:00:00|4\n2|00:00:00|1\n", "--html=page.html")
    assert re.search("sev-snp +at most 100% +at most 100%", done.stdout)
    assert "at most 100%" in Page(survey.folder / "page.html").texts
    assert "at most" not in survey.run(TEXT).stdout
    assert done.stdout.startswith("2 jobs and 4.0 CPU-hours")
    assert "shares may be lower: the number of nodes of 2 jobs, the use of GPUs" in done.stdout
    assert "`sacct --allusers" in done.stdout


def test_a_range_does_not_shrink_with_more_jobs(survey: Surveyor) -> None:
    def ends(count: int) -> list[float]:
        rows = [
            [row[0].replace("101", str(n)), *row[1:]] for n in range(count) for row in ROWS[1:4]
        ]
        return [end / count for end in platform(survey(joined(ROWS[:1] + rows)))[key]]

    key = "extra_cpu_hours_range"
    assert ends(2000) == approx(ends(1))


def test_a_job_gets_the_memory_that_routing_would_give(survey: Surveyor) -> None:
    (survey.folder / "site.toml").write_text('[platform.snp]\ntee = "sev-snp"\n')
    total = platform(survey(joined(ROWS[:4]), "--config=site.toml"), "snp")
    argv = [TEESCHED, "predict", "--config=site.toml", "--mem=16G", "--cpus=8", "--json"]
    routed = json.loads(subprocess.check_output(argv, cwd=survey.folder))["decision"]
    hours = (total["cpu_hours"] + total["extra_cpu_hours"]) / 8
    gib = (total["gib_hours"] + total["extra_gib_hours"]) / hours
    assert gib * 1024 == approx(routed["mem_mib"])


def test_a_sites_own_platforms_have_their_limits(survey: Surveyor) -> None:
    (survey.folder / "site.toml").write_text(SITE)
    found = survey(TEXT, "--config=site.toml")
    [own] = found["platforms"]
    assert (own["name"], own["jobs"], own["typical_hardware"]) == ("snp", 3, None)
    assert (refused(own)["time"], refused(own)["memory"]) == ((1, 100), (1, 8))
    assert [t["name"] for t in found["other_tees"]] == ["sev", "sev-es", "sgx1", "sgx2", "tdx"]
    unsure = survey(joined(without("AdminComment")), "--config=site.toml")
    assert (unsure["jobs"], unsure["left_out"]["maybe_in_tee"]) == (7, 1)


def test_a_period_and_an_account_select_jobs(survey: Surveyor) -> None:
    later = survey(TEXT, "--since=2026-03-03T11:00")
    assert (later["jobs"], later["left_out"]["earlier"]) == (6, 1)
    assert survey(TEXT, "--since=2026-03-03T09:00:01Z")["jobs"] == 5
    assert survey(TEXT, "--account=Genomics")["cpu_hours"] == 124
    misspelt = survey.run(TEXT, "--account=genomics,fysics", "--json")
    assert (misspelt.returncode, json.loads(misspelt.stdout)["complete"]) == (1, False)
    assert "no job of account 'fysics'" in misspelt.stderr


def test_a_name_stays_text_on_the_terminal_and_the_page(survey: Surveyor) -> None:
    done = survey.run(TEXT.replace("assemble", "<script>\x1b[2J"), "--html=page.html")
    shown = "“<script>\\u001b[2J”"
    assert shown in done.stdout and "\x1b" not in done.stdout
    page = Page(survey.folder / "page.html")
    assert shown in page.texts and "script" not in page.tags
    assert (survey.folder / "page.html").read_text().count("<img") == 1
    assert "would overwrite jobs" in survey.run(TEXT, "--html=jobs").stderr


def test_a_terminal_without_curly_quotes_gets_plain_ones(survey: Surveyor) -> None:
    done = survey.run(TEXT.replace("assemble", "é") + "end\n", PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and '"\\xe9"' in done.stdout and '"end"' in done.stderr


JAN, LATER, NEXT_YEAR = "2026-01-01T00:00:00", "2026-01-09T00:00:00", "2027-01-01T00:00:00"


@pytest.mark.parametrize(
    ("headings", "one", "other", "jobs_requeued_repeated", "cpu_hours"),
    [
        ("JobName|User", "2|a|x", "64|b|y", (2, 0, 0), 66),
        ("JobName", "2|a", "64|a", (2, 0, 0), 66),
        ("JobName", "2|a", "2|b", (2, 0, 0), 4),
        ("User", "2|x", "2|y", (2, 0, 0), 4),
        ("Cluster", "2|x", "2|y", (2, 0, 0), 4),
        ("State|Start", f"2|COMPLETED|{JAN}", f"2|COMPLETED|{NEXT_YEAR}", (2, 0, 0), 4),
        ("State|Start", f"2|FAILED|{JAN}", f"2|COMPLETED|{LATER}", (1, 1, 0), 4),
        ("State|Start", f"2|REQUEUED|{JAN}", f"4|COMPLETED|{NEXT_YEAR}", (1, 1, 0), 6),
        ("State|Start", f"2|RUNNING|{JAN}", f"2|COMPLETED|{JAN}", (1, 0, 0), 2),
        ("State", "2|CANCELLED by 5", "2|CANCELLED+", (1, 0, 1), 2),
    ],
)
def test_rows_of_one_number_may_be_jobs_runs_or_repeats(
    survey: Surveyor,
    headings: str,
    one: str,
    other: str,
    jobs_requeued_repeated: tuple[int, ...],
    cpu_hours: int,
) -> None:
    found = survey(f"JobID|Elapsed|AllocCPUS|{headings}\n1|01:00:00|{one}\n1|01:00:00|{other}\n")
    assert (found["jobs"], found["requeued"], found["repeated"]) == jobs_requeued_repeated
    assert (found["cpu_hours"], found["left_out"]) == (cpu_hours, {})


def test_the_text_counts_repeats(survey: Surveyor) -> None:
    assert "and so count once: 2\n" in survey.run(FORMS["overlapping files"]).stdout


FAILURE = "sacct: error: slurmdbd: Connection timed out\n"


@pytest.mark.parametrize(
    ("content", "jobs", "cause"),
    [
        (TEXT + FAILURE, 7, "Connection timed out"),
        (FAILURE + fixed(), 7, "Connection timed out"),
        (joined([ROWS[0], *ROWS[2:]]), 6, "rows only for steps: 1"),
        (TEXT.replace("|02:00:00|", "|INVALID|"), 6, 'line 2, elapsed: cannot read "INVALID"'),
        (FORMS["commas"].replace(",02:00:00,", ",INVALID,"), 6, '"INVALID"'),
        (TEXT.replace("|02:00:00|8|", "|00:00:05|0|"), 6, "line 2 gives a job 0 CPUs for 5 s"),
    ],
    ids=range(6),
)
def test_a_lost_job_is_a_gap(survey: Surveyor, content: str, jobs: int, cause: str) -> None:
    done = survey.run(content, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["complete"], found["jobs"]) == (1, False, jobs)
    [gap] = found["gaps"]
    assert cause in gap["text"] and "`sacct --allusers" in gap["text"]


@pytest.mark.parametrize("cell", ["123456789+", "16?"])
def test_one_unreadable_size_leaves_its_jobs_memory_unknown(survey: Surveyor, cell: str) -> None:
    content = TEXT.replace("524288K", cell)
    found = survey(content)
    assert (found["jobs"], found["missing"]) == (7, {"memory_use": 1})
    assert f'1, from line 10, maxrss: cannot read "{cell}"' in survey.run(content).stdout


@pytest.mark.parametrize("number", ["1234567_100", "12345678_100", "1234567890", "123456789"])
@pytest.mark.parametrize("lacking", [(), ("User", "Partition")])
def test_steps_are_found_at_the_default_width(
    survey: Surveyor, number: str, lacking: tuple[str, ...]
) -> None:
    rows = without(*lacking, rows=[ROWS[0], *ROWS[7:10], ["103.extern", *ROWS[3][1:]]])
    rows = changed(lambda cell: cell.replace("103", number), "JobID", rows=rows)
    assert survey(fixed(rows, JobID=12)) == survey(joined(rows))


def test_a_job_whose_own_number_is_cut_is_no_step(survey: Surveyor) -> None:
    rows = changed(lambda cell: cell.replace("102_1", "12345678_1000"), "JobID")
    found = json.loads(survey.run(fixed(rows, JobID=12), "--json").stdout)
    assert (found["jobs"], found["left_out"]["unreadable"], found["complete"]) == (6, 1, False)


def enclave_hours(survey: Surveyor, headings: str, *steps: str) -> list[float]:
    """Return the extra CPU-hours of a job of 32 CPUs, and the ends of their range."""
    rows = [
        f"JobID|Elapsed|AllocTRES|TotalCPU|MaxDiskRead|MaxDiskWrite|MaxRSS|{headings}",
        "1|01:00:00|cpu=32,mem=128G,node=1|1-08:00:00||||" + "|" * headings.count("|"),
        *(f"1.{n}|01:00:00|cpu={32 // len(steps)}||1M|1M|3500M|{s}" for n, s in enumerate(steps)),
    ]
    total = platform(survey("\n".join(rows)), "sgx2")
    return [total["extra_cpu_hours"], *total["extra_cpu_hours_range"]]


def test_the_range_covers_tasks_and_steps_that_may_have_run_together(survey: Surveyor) -> None:
    known, _, high = enclave_hours(survey, "NTasks", "32")
    assert enclave_hours(survey, "Account", "a")[2] == approx(high)
    assert enclave_hours(survey, "NTasks", *["1"] * 32)[2] == approx(high)
    timed = "NTasks|Start|End"
    assert enclave_hours(survey, timed, *[f"1|{JAN}|{LATER}"] * 32)[2] == approx(high)
    in_turn = (f"1|2026-01-01T00:{n:02}:00|2026-01-01T00:{n + 1:02}:00" for n in range(32))
    assert enclave_hours(survey, timed, *in_turn)[2] < known


@pytest.mark.parametrize(
    ("end", "cpu", "is_missing"),
    [
        ("TIMEOUT|0:0", "00:00.020", True),
        ("CANCELLED by 5|0:0", "00:00.020", True),
        ("FAILED|0:9", "00:00.020", True),
        ("COMPLETED|0:0", "00:00.020", False),
        ("TIMEOUT|0:0", "09:00:00", False),
        ("COMPLETED|0:0", "09:00", True),
    ],
)
def test_a_doubtful_cpu_time_is_missing(
    survey: Surveyor, end: str, cpu: str, is_missing: bool
) -> None:
    found = survey(f"JobID|Elapsed|NCPUS|State|ExitCode|TotalCPU\n1|10:00:00|32|{end}|{cpu}\n")
    assert ("cpu_use" in found["missing"]) == is_missing
