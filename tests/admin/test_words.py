"""No command drops the words after `--`."""

import pytest

from teesched import cli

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
def test_a_word_too_many_is_an_error(command, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([*command.split(), "--", "stray"])
    assert stop.value.code == 2
    assert "stray" in capsys.readouterr().err


@pytest.mark.parametrize("before", [[], ["--config", "profile"]])
@pytest.mark.parametrize("command", ["train --promote", "stats", "report -o page.html"])
def test_a_word_after_the_dashes_is_an_operand(before, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEESCHED_CONFIG", "profile")
    (tmp_path / "profile").write_text('state_dir = "state"\n[platform.sev]\ntee = "sev"\n')
    assert cli.main([*before, *command.split(), "--", "-absent.csv"]) == 1
    assert "-absent.csv" in capsys.readouterr().err
