"""`teesched` passes each word on, and no command drops those after `--`."""

import re
import subprocess
import sys
import tomllib

import pytest

from cluster import ROOT, TEESCHED
from teesched import cli


def teesched(*words, **options):
    return subprocess.run([TEESCHED, *words], capture_output=True, text=True, **options)


COMMANDS = re.findall(r"(?m)^  (\w+)  ", teesched("--help").stdout.partition("Options:")[0])
# Each command that runs no other, with all the operands that it takes.
COMPLETE = [
    "explain 1",
    "audit",
    "unseal bundle -o result",
    "broker init keys",
    "evaluate",
    "calibrate --platform sev",
    "model list",
    "load",
    "init",
    "doctor",
    "image build",
]


@pytest.mark.parametrize("command", COMPLETE)
def test_a_word_too_many_is_an_error(command, tmp_path):
    done = teesched(*command.split(), "--", "stray", cwd=tmp_path)
    assert done.returncode == 2
    assert "stray" in done.stderr


@pytest.mark.parametrize("before", [[], ["--config", "profile"]])
@pytest.mark.parametrize("command", ["train --promote", "stats", "report -o page.html"])
def test_a_word_after_the_dashes_is_an_operand(before, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEESCHED_CONFIG", "profile")
    (tmp_path / "profile").write_text('state_dir = "state"\n[platform.sev]\ntee = "sev"\n')
    done = teesched(*before, *command.split(), "--", "-absent.csv")
    assert done.returncode == 1
    assert "-absent.csv" in done.stderr


def test_the_help_lists_every_command():
    assert {*cli.COMMANDS, "profile", "launch", "verify", "seal"} <= set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command):
    assert f"teesched {command}" in teesched(command, "--help").stdout.partition("examples:")[2]


def test_an_unknown_command_gets_a_suggestion():
    done = teesched("sael")
    assert done.returncode == 2 and "'seal'" in done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "--config absent.toml launch --platform p -- true",
        "--conf=absent.toml launch --plat p --mem 1G --mem 2G -- true",
        "--config other.toml launch --config absent.toml --platform p -- true",
        "--config absent.toml model list",
        "--config other.toml verify absent.toml",
        "verify --config other.toml absent.toml",
    ],
)
def test_config_goes_before_or_after_the_command(words, tmp_path):
    done = teesched(*words.split(), cwd=tmp_path)
    assert done.returncode in (1, 78) and "absent.toml" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("launch --platform p --mem lots -- true", "'lots' is not an amount of memory"),
        ("launch --platform p --mem 0 -- true", "from 1M"),
        ("seal job.sh --root r -o b --scratch 1M", "from 64M"),
        ("seal job.sh --root r -o b --expires 2h", "'2h' is not a time"),
        ("seal job.sh --root r -o b --expires unlimited", "no limit"),
        ("verify 1 --at yesterday", "not a time"),
        ("verify 1 --at 1969-12-31", "not a time"),
    ],
)
def test_a_malformed_value_is_named(words, message, tmp_path):
    done = teesched(*words.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in " ".join(done.stderr.split())


@pytest.mark.parametrize("ignored", ["--default-signal", "--ignore-signal=PIPE,XFSZ"])
@pytest.mark.parametrize("command", [["env"], ["grep", "^SigIgn", "/proc/self/status"]])
def test_a_profiled_command_has_the_callers_locale_and_signals(ignored, command, tmp_path):
    caller = ["env", "-i", ignored, "LC_CTYPE=C"]
    profile = [TEESCHED, "profile", "-o", tmp_path / "p.json", "--"]
    plain = subprocess.check_output([*caller, *command])
    assert subprocess.check_output([*caller, *profile, *command]) == plain


def test_every_version_is_the_workspaces():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    others = [[ROOT / f"build/teesched-{name}"] for name in ("launch", "profile", "seal", "verify")]
    for program in [[TEESCHED], [sys.executable, "-m", "teesched"], *others]:
        assert subprocess.check_output([*program, "--version"], text=True).split()[1] == version
