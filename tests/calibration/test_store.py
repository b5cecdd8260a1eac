import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from teesched import TeeschedError
from teesched.registry.drift import drift
from teesched.registry.store import Store

SAMPLE = Path(__file__).parent / "data" / "store-1"
ROW = {"platform": "traced", "tee": "custom", "workload": "w", "native_s": 1.0, "slowdown": 2.0}
WRITER = f"""
import pathlib, sys
from teesched.registry.store import Store
for number in range(int(sys.argv[2]), int(sys.argv[3])):
    Store(pathlib.Path(sys.argv[1])).add(f"row-{{number}}", {ROW} | {{"threads": number + 1}})
"""


def test_rows_of_format_1_still_read(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "measurements")
    startup, kernel = sorted(Store(tmp_path).rows(), key=lambda row: row["family"])
    assert startup["startup_s"] > 0
    assert kernel["slowdown"] == pytest.approx(kernel["tee_s"] / kernel["native_s"])
    assert kernel["emulated"]


def test_a_newer_format_is_refused(tmp_path):
    Store(tmp_path).add("a", ROW | {"format": 2})
    with pytest.raises(TeeschedError, match="format 2, not 1; upgrade"):
        Store(tmp_path).rows()


def test_a_stored_row_never_changes(tmp_path):
    store = Store(tmp_path)
    store.add("a", ROW)
    store.add("a", ROW | {"slowdown": 9.0})
    assert [row["slowdown"] for row in store.rows()] == [2.0]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    Store(tmp_path).add("a", ROW | {"cpu": "=1+1"})
    assert ",=1+1" not in (tmp_path / "measurements" / "a.csv").read_text()


def test_writers_at_once_lose_and_repeat_nothing(tmp_path):
    argv = [sys.executable, "-c", WRITER, tmp_path]
    writers = [subprocess.Popen([*argv, str(first), str(first + 40)]) for first in (0, 0, 20)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert sorted(row["threads"] for row in Store(tmp_path).rows()) == list(range(1, 61))


def test_a_killed_writer_leaves_whole_rows(tmp_path, kill_at_every_step):
    counts = [
        len(Store(tmp_path).rows())
        for _ in kill_at_every_step(sys.executable, "-c", WRITER, tmp_path, 0, 2)
    ]
    assert counts == [0, 1, 1, 2]


def test_a_case_measured_under_a_new_kernel_replaces_its_older_rows(tmp_path):
    store = Store(tmp_path)
    history = [("w", "6.1"), ("other", "6.1"), ("w", "6.8"), ("w", "6.8")]
    for day, (workload, kernel) in enumerate(history, 1):
        stamp = {"workload": workload, "kernel": kernel, "measured_at": f"2030-01-0{day}"}
        store.add(f"row-{9 - day}", ROW | stamp)
    assert [(row["workload"], row["kernel"]) for row in store.current()] == history[1:]


def test_drift_is_seen_on_a_node_of_the_platform_only(site):
    here = os.uname()
    old = {"cpu": "Z80", "kernel": "2.6.32", "runtime_version": "ltrace"}
    Store(site.state_dir).add("a", ROW | old | {"node": "elsewhere"})
    assert drift(site) == []
    Store(site.state_dir).add("b", ROW | old | {"node": here.nodename})
    cpu, kernel, runtime = drift(site)
    assert "calibrated as 'Z80'" in cpu
    assert f"the kernel is {here.release!r}" in kernel
    assert "teesched calibrate --platform traced" in runtime


def test_the_newest_row_does_not_depend_on_a_nodes_clock(tmp_path):
    Store(tmp_path).add("a", ROW | {"kernel": "6.1", "measured_at": "2099-01-01"})
    Store(tmp_path).add("b", ROW | {"kernel": "6.8", "measured_at": "2030-01-01"})
    assert [row["kernel"] for row in Store(tmp_path).current()] == ["6.8"]


def test_text_comes_back_as_it_was_stored(tmp_path):
    Store(tmp_path).add("a", ROW | {"cpu": "=1+1", "workload": "#1; a"})
    (row,) = Store(tmp_path).rows()
    assert (row["cpu"], row["workload"]) == ("=1+1", "#1; a")


@pytest.mark.parametrize(("old", "new"), [(",", ";"), (",2,", ',"2,5",'), (",2,", ",")])
def test_a_stored_row_that_was_edited_is_not_guessed_at(tmp_path, old, new):
    Store(tmp_path).add("a", ROW)
    path = tmp_path / "measurements" / "a.csv"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TeeschedError, match=r"a\.csv is not a row as"):
        Store(tmp_path).rows()
