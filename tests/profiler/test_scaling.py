"""What a profile shows of a job's pace: whether it is a server, and how it does on more threads."""

import json

import pytest

LISTEN = "s = socket.socket(socket.{}); s.bind({}); s.listen()"


@pytest.mark.parametrize(
    ("code", "listens"),
    [
        (LISTEN.format("AF_INET", "('127.0.0.1', 0)"), True),
        (LISTEN.format("AF_UNIX", "''"), True),
        ("s = socket.socketpair()", False),
        ("pass", False),
    ],
)
def test_a_run_that_waits_for_clients_is_a_server(profiler, code, listens):
    script = f"import socket, time; {code}; time.sleep(1.5)"
    profile = profiler.measure("python3", "-c", script, user=True)
    assert profile["listens"] is listens


def test_a_sample_with_other_threads_may_have_the_same_input(profiler):
    def imported(name, threads, cpu_s, *options):
        run = {"cpu_s": cpu_s, "elapsed_s": cpu_s / threads, "peak_threads": threads}
        (profiler.work / name).write_text(json.dumps({"format": 1, **run}))
        return profiler.measure(options=("-o", "out.json", *options, "--import", name))

    imported("one.json", 1, 10)
    smaller = imported("four.json", 4, 11, "--smaller", "one.json")["smaller"]
    assert (smaller["threads"], smaller["elapsed_s"]) == (1, 10)
    assert "--probe" not in profiler.result.stderr
    imported("four.json", 4, 30, "--smaller", "one.json")
    assert "take both with --probe" in profiler.result.stderr
