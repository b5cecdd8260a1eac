"""The probe's repeats change nothing, and use up nothing, outside themselves."""

import os
import pty
import socket
import subprocess
from pathlib import Path

import pytest

from cluster import wait_for

TRACE = ("-o", "out.json", "--probe", "--no-ssbd", "--count-budget=0")
LINES = "".join(f"{number}\n" for number in range(20_000, 0, -1))
# Each line fails unless the repeat sees its own writes, as a real run does.
CHANGES = r"""
echo run >>log; echo run >>../outside; echo run >>through-link; echo run >>second-name
n=$(cat counter); echo $((n + 1)) >counter; test "$(cat counter)" = $((n + 1))
mkdir "run$n"; cd "run$n"; test "$(/bin/pwd)" = "$OLDPWD/run$n"; cp ../counter .; cd ..
ls | grep -qx "run$n"; test "$(echo run*/counter | wc -w)" = $((n + 1))
rm "spare$n"; test -z "$(find . -name "spare$n")"; mv "old$n" "new$n"; test -e "new$n/deep/file"
rm -r tree; mkdir -p tree/a/b/c/d/e/f; seq 300 | (cd tree/a; xargs touch)
chmod a-w tree/a/b/c/d/e/f
sed -i s/^/x/ edited; truncate -s +1 grown; ln -s counter "link$n"; ln edited "hard$n"
chmod "60$n" private; touch -d "@$n" dated; printf '#!/bin/sh\n' >tool; chmod +x tool; ./tool
python3 -S - <<'END'
import mmap, os
with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[0] += 1
file = os.open("described", os.O_RDONLY)
os.fchmod(file, os.fstat(file).st_mode + 1); os.utime(file, (0, os.fstat(file).st_mtime + 1))
END
echo run >&3; echo run >>/dev/fd/3; read -r line <&4; echo "$line" >&4
"""
SET_UP = """
mkdir work; cd work; echo 0 >counter; mkdir -p tree old0/deep old1/deep
touch spare0 spare1 old0/deep/file old1/deep/file grown private dated linked target described
echo a | tee edited >mapped; seq 9 >shared; ln -s target through-link; ln linked second-name
chmod 600 described; touch -d @9 described
"""
COUNT_SIGNALS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
print("ready", flush=True)
sys.stdin.read()
print(len(list(iter(lambda: signal.sigtimedwait([signal.SIGRTMIN], 0), None))))
"""


def contents(folder):
    def describe(path):
        file = path.lstat()
        time = file.st_mtime if path.name in ("dated", "described") else None
        return file.st_mode, time, path.is_file() and path.read_bytes()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def test_the_files_are_those_of_one_run(profiler):
    """As an ordinary user, through the traced repeat and the timed ones."""
    for name in ("once", "probed"):
        start = f"mkdir {name}; cd {name}; {SET_UP}"
        profiler.measure("sh", "-ec", start, user=True)
    redirect = 'cd "$0"/work; exec "$@" 3>>../inherited 4<>shared'
    for name, options in [("once", []), ("probed", ["--probe"])]:
        argv = profiler.argv(
            "sh", "-ec", CHANGES, options=["-o", profiler.output, *options], user=True
        )
        (profiler.work / name / "inherited").touch()
        (profiler.work / name / "inherited").chmod(0o666)
        environment = {"LD_PRELOAD": str(profiler.tools / "ssbd.so")}
        done = profiler.execute(["sh", "-c", redirect, name, *argv], env=environment)
        assert done.returncode == 0, done.stderr
    assert contents(profiler.work / "probed") == contents(profiler.work / "once")
    profile = profiler.saved()
    assert profile["enclave_lacks"] == [] and profile["probe"]["ssbd_ratio"] > 0
    assert profile["sources"]["syscalls"] == {"from": "ptrace"}


def test_a_look_at_every_file_is_not_taken_for_skipped_work(profiler):
    script = 'for file in *; do test -f "$file"; done; ls -l; true'
    profile = profiler.measure("sh", "-c", f"sleep 0.02; : >out.$$; {script}", options=TRACE)
    assert profile["enclave_lacks"] == []


def test_the_counting_run_leaves_no_file_and_no_core(profiler):
    script = 'ulimit -c "$(ulimit -Hc)"; echo "$LD_PRELOAD" >>runs; known fragile; true'
    profiler.probe("sh", "-c", script)
    assert "SIGSEGV" in profiler.saved()["uncounted"]
    assert {path.name for path in profiler.work.iterdir()} == {"out.json", "runs"}
    assert (profiler.work / "runs").read_text() == "\n"


def test_input_from_a_file_is_read_again_and_left_where_one_run_leaves_it(profiler):
    (profiler.work / "in").write_text(LINES)
    with (profiler.work / "in").open("rb", buffering=0) as file:
        file.seek(6)
        script = 'read -r line; test "$line" = 19999; sort -n >sorted'
        profile = profiler.probe("sh", "-ec", script, stdin=file)
        assert file.tell() == len(LINES)
    assert profile["instructions"] > 1e7 and profile["enclave_lacks"] == []
    assert len((profiler.work / "sorted").read_text().split()) == 19_998


@pytest.mark.parametrize(
    ("start", "script", "why"),
    [
        ('cat in | "$@"', "sort -n", "sort reads standard input, a pipe"),
        ('cat in | "$@"', "exec 7<&0 </dev/null; sort -n <&7", "standard input, a pipe"),
        ('"$@" 5< <(cat in)', "sort -n <&5", "descriptor 5, a pipe"),
        ('"$@" <(cat in)', 'sort -n "$0"', "descriptor 63, a pipe"),
        ('mkfifo fifo; cat in >fifo & "$@"', "sort -n fifo", "opens the FIFO fifo"),
        ('"$@"', "sort -n in; rm -f in", "a repeat read"),
        ('"$@"', "sort -n in; mv in done", "a repeat exited with 1"),
        ('"$@" <in', "sort -n; echo >in", "changed its standard input"),
    ],
)
def test_an_input_that_is_used_up_stops_the_probe(profiler, start, script, why):
    (profiler.work / "in").write_text(LINES)
    argv = profiler.argv("sh", "-c", f"exec >sorted; {script}", options=TRACE[:3])
    done = profiler.execute(["bash", "-c", start, "-", *argv])
    assert (profiler.work / "sorted").read_text().split() == LINES.split()[::-1]
    profile = profiler.saved()
    assert done.returncode == 1 and why in profile["uncounted"]
    assert profile["page_misses"] is None and "enclave_lacks" not in profile


def test_a_socket_or_terminal_stops_the_probe_only_if_it_is_read(profiler):
    near, far = socket.socketpair()
    master, terminal = pty.openpty()
    with near, far, os.fdopen(master, "wb", 0) as keyboard, os.fdopen(terminal, "rb", 0):
        far.sendall(b"one\nkept\n")
        keyboard.write(b"one\ntwo\nkept\n")
        assert "a socket" in profiler.refusal("sh", "-c", "read -r x", stdin=near)
        for script in ("read -r x", f"read -r x <{os.ttyname(terminal)}"):
            assert "the terminal" in profiler.refusal("sh", "-c", script, stdin=terminal)
        for stream in (near, terminal, subprocess.PIPE):
            profile = profiler.measure("sh", "-c", "echo >out", options=TRACE, stdin=stream)
            assert profile["enclave_lacks"] == []
        assert (near.recv(9), os.read(terminal, 9)) == (b"kept\n", b"kept\n")


@pytest.mark.parametrize(
    ("protocol", "kind"), [("tcp", socket.SOCK_STREAM), ("udp", socket.SOCK_DGRAM)]
)
def test_a_server_hears_from_the_command_once(profiler, protocol, kind):
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        if protocol == "tcp":
            server.listen()
        port = server.getsockname()[1]
        why = profiler.refusal("bash", "-c", f"echo >/dev/{protocol}/127.0.0.1/{port}", user=True)
        assert f"bash talks to another program on port {port}" in why
        server.setblocking(False)
        hear = (lambda: server.accept()[0].close()) if protocol == "tcp" else lambda: server.recv(9)
        hear()
        with pytest.raises(BlockingIOError):
            hear()


def test_another_process_gets_no_second_signal(profiler):
    with profiler.start(["python3", "-Sc", COUNT_SIGNALS], stdin=subprocess.PIPE) as other:
        assert other.stdout.readline() == "ready\n"
        why = profiler.refusal("bash", "-c", f"kill -RTMIN {other.pid}")
        assert "signals a process that it did not start" in why
        assert other.communicate()[0] == "1\n"


def test_a_killed_probe_leaves_the_first_runs_files_and_no_process(profiler):
    script = "echo whole >>out; mkdir first || { echo $$ >pid; rm out; exec sleep 99; }"
    (temporary := profiler.work / "tmp").mkdir()
    argv = profiler.argv("sh", "-c", script, options=TRACE)
    with profiler.start(argv, env={"TMPDIR": str(temporary)}) as process:
        wait_for(lambda: any(temporary.rglob("pid")) and not any(temporary.rglob("out")))
        process.kill()
    stat = Path(f"/proc/{int(next(temporary.rglob('pid')).read_text())}/stat")
    wait_for(lambda: not stat.exists() or ") Z " in stat.read_text())
    assert (profiler.work / "out").read_text() == "whole\n"


def test_without_ptrace_the_command_runs_once(profiler):
    argv = profiler.argv("sh", "-c", "echo run >>log", options=TRACE)
    done = profiler.execute(["strace", "-fo", "/dev/null", *argv])
    assert done.returncode == 1 and "ptrace is not allowed" in done.stderr
    assert (profiler.work / "log").read_text() == "run\n"
