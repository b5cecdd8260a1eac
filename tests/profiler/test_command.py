"""The command runs as if the profiler were not there, and the profile is never lost."""

import json
import os
import signal
import stat
from pathlib import Path

import pytest

from cluster import TEESCHED, wait_for

OLD = '{"format": 1, "program": "old"}'
SLEEPER = ["sh", "-c", "echo $$; exec sleep 60"]


def test_streams_and_exit_code_pass_through_the_cli(profiler):
    argv = [TEESCHED, "profile", "--", "sh", "-c", "cat; echo err >&2; exit 7"]
    result = profiler.execute(argv, input="in\n")
    assert (result.returncode, result.stdout) == (7, "in\n")
    assert result.stderr.startswith("err\n")
    profile = json.loads((profiler.work / "profile.json").read_text())
    assert (profile["format"], profile["exit_code"], profile["partial"]) == (1, 7, False)


@pytest.mark.parametrize("ignored", ["--default-signal", "--ignore-signal=PIPE,CHLD,HUP"])
@pytest.mark.parametrize(
    "command",
    [["env"], ["ls", "/proc/self/fd"], ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]],
)
def test_environment_descriptors_and_signals_are_the_callers(profiler, ignored, command):
    caller = ["env", ignored, "--block-signal=USR2", "LC_ALL=de_DE.UTF-8"]
    plain = profiler.execute([*caller, *command])
    profiled = profiler.execute([*caller, *profiler.argv(*command)])
    assert (profiled.returncode, profiled.stdout) == (0, plain.stdout)


def test_a_profile_is_private_and_holds_no_secret(profiler):
    profiler.measure("/bin/echo", "secret-argument", env={"TOKEN": "secret-value"})
    assert "secret" not in profiler.output.read_text()
    assert stat.S_IMODE(profiler.output.stat().st_mode) == 0o600
    assert [path.name for path in profiler.work.iterdir()] == ["out.json"]


def test_a_named_profile_goes_to_the_data_directory(profiler):
    profiler.run("true", options=["-o", "align"])
    folder = profiler.work / ".local/share/teesched/profiles"
    assert json.loads((folder / "align.json").read_text())["program"] == "true"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_link_or_a_pipe_is_written_through(profiler):
    profiler.output.write_text(OLD)
    (profiler.work / "link.json").symlink_to("out.json")
    profiler.run("true", options=["-o", "link.json"])
    assert profiler.saved()["program"] == "true"
    assert json.loads(profiler.run("true", options=["-o", "/dev/stdout"]).stdout)["format"] == 1


@pytest.mark.parametrize("output", ["missing/out.json", "./", ".", "-", "", "x" * 300 + ".json"])
def test_an_unwritable_output_is_refused_before_the_run(profiler, output):
    result = profiler.run("echo", "ran", options=[f"--output={output}"])
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert output in result.stderr


def test_a_profile_whose_directory_vanishes_is_kept_elsewhere(profiler):
    (profiler.work / "gone").mkdir()
    options, env = ["-o", "gone/p.json"], {"TMPDIR": str(profiler.work)}
    result = profiler.run("rm", "-r", "gone", options=options, env=env)
    (kept,) = profiler.work.glob("*.json")
    assert result.returncode == 1 and str(kept) in result.stderr


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_start_leaves_the_old_profile(profiler, program, code):
    profiler.output.write_text(OLD)
    result = profiler.run(program)
    assert result.returncode == code and f"cannot run {program}" in result.stderr
    assert profiler.output.read_text() == OLD


@pytest.mark.parametrize("words", [["ls", "-l"], []])
def test_the_cli_says_where_the_command_goes(profiler, words):
    result = profiler.execute([TEESCHED, "profile", *words])
    assert result.returncode != 0 and "`--`" in result.stderr


@pytest.mark.parametrize(
    ("number", "target"),
    [(signal.SIGTERM, "profiler"), (signal.SIGINT, "group"), (signal.SIGKILL, "command")],
)
def test_a_killed_run_leaves_a_partial_profile(profiler, number, target):
    argv = ["env", "--default-signal", *profiler.argv(*SLEEPER)]
    with profiler.start(argv, process_group=0) as process:
        command = int(process.stdout.readline())
        os.kill(
            {"profiler": process.pid, "group": -process.pid, "command": command}[target], number
        )
        assert process.wait() == -number
    profile = profiler.saved()
    assert (profile["partial"], profile["exit_code"]) == (True, 128 + number)
    assert profile["peak_resident_mib"] > 0


def test_killing_the_profiler_outright_ends_the_command_and_keeps_a_checkpoint(profiler):
    with profiler.start(profiler.argv(*SLEEPER)) as process:
        command = Path(f"/proc/{int(process.stdout.readline())}")
        wait_for(profiler.output.exists)
        process.kill()
        assert process.stdout.read() == ""
    wait_for(lambda: not (command / "exe").exists(), seconds=20)
    assert profiler.saved()["partial"] and profiler.saved()["elapsed_s"] >= 1


@pytest.mark.parametrize(
    ("send", "wrapper"), [(os.kill, []), (os.killpg, []), (os.killpg, ["setsid"])]
)
def test_a_signal_arrives_exactly_once(profiler, send, wrapper):
    with profiler.start(profiler.argv(*wrapper, "known", "signals"), process_group=0) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, signal.SIGRTMIN)
        assert process.stdout.read() == "1\n"
    assert not profiler.saved()["partial"]


def test_a_name_that_a_program_has_too_is_still_a_name(profiler):
    program = profiler.work / "align"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    assert profiler.run("./align", options=["-o", "align"]).returncode == 0
    assert program.read_text() == "#!/bin/sh\n"
    assert profiler.execute([TEESCHED, "predict", "align"]).returncode == 0


@pytest.mark.parametrize("name", ["./data", "data", "link.json"])
@pytest.mark.parametrize("content", ['{"format": 1, "tees": {}}', '{"patients": [1]}', "{ a; }"])
def test_only_a_profile_is_replaced(profiler, name, content):
    (profiler.work / "data").write_text(content)
    (profiler.work / "link.json").symlink_to("data")
    result = profiler.run("echo", "ran", options=["-o", name])
    assert (result.returncode, result.stdout) == (1, "")
    assert "not a profile" in result.stderr and (profiler.work / "data").read_text() == content


def test_an_empty_file_is_replaced_unless_it_takes_the_commands_output(profiler):
    with profiler.output.open("w") as taken:
        assert "command's output" in profiler.run("echo", "result", stdout=taken).stderr
    assert profiler.measure("true")["program"] == "true"


def test_a_file_that_the_command_makes_is_not_replaced(profiler):
    script = "exec > out.json; sleep 1.5; echo result"
    result = profiler.run("sh", "-c", script, env={"TMPDIR": str(profiler.work)})
    assert (result.returncode, profiler.output.read_text()) == (1, "result\n")
    assert "the profile is in" in result.stderr
