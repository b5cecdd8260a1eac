"""No command replaces a user's file by accident, and a full disk loses nothing."""

import subprocess

import pytest
from matplotlib.figure import Figure

from cluster import TEESCHED

COMMANDS = {
    "mine.png": ["predict", "--plot", "mine.png"],
    "mine.pdf": ["predict", "--plot", "mine.pdf"],
    "mine.html": ["report", "-o", "mine.html"],
    "study.html": ["audit", "--html", "study.html"],
    "vmlinuz": ["image", "build", "-o", "."],
    "image.json": ["image", "build", "-o", "."],
}


def teesched(folder, *words, before=(), **options):
    env = {"XDG_DATA_HOME": str(folder), "SLURM_CONF": "/nonexistent", "PATH": "/usr/bin:/bin"}
    argv = [*before, TEESCHED, *words]
    return subprocess.run(argv, cwd=folder, env=env, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_of_another_kind_stays(tmp_path, name):
    (tmp_path / name).write_text("mine")
    done = teesched(tmp_path, *COMMANDS[name])
    assert (done.returncode, (tmp_path / name).read_text()) == (1, "mine")
    assert "would overwrite" in done.stderr


@pytest.mark.parametrize("name", ["mine.png", "mine.pdf"])
def test_a_plot_replaces_a_plot_whole_or_not_at_all(tmp_path, name):
    assert teesched(tmp_path, *COMMANDS[name]).returncode == 0
    first = (tmp_path / name).read_bytes()
    again = [*COMMANDS[name], "--sweep=cpus"]
    full = teesched(tmp_path, *again, before=["prlimit", "--fsize=2000"], stdout=subprocess.PIPE)
    assert (full.returncode, (tmp_path / name).read_bytes()) == (1, first)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert teesched(tmp_path, *again).returncode == 0
    assert (tmp_path / name).read_bytes() != first


def test_output_to_a_full_disk_is_one_error(tmp_path):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = teesched(tmp_path, "predict", stdout=full)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space left" in done.stderr


def test_a_users_own_figure_stays(tmp_path):
    Figure().savefig(tmp_path / "mine.png")
    assert "would overwrite" in teesched(tmp_path, *COMMANDS["mine.png"]).stderr
