"""A job in an enclave among the node's other processes, and what it may not do."""

import fcntl
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import enclaves
from cluster import wait_for


def stopped(run, *words):
    """The job ended with 78 and one line, which has these words."""
    (line,) = run.stderr.decode().splitlines()
    return (
        run.returncode == 78
        and all(word in line for word in words)
        and b"went on" not in run.stdout
    )


def twins(enclave):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == enclave.work and "twin" in (
                process / "comm"
            ).read_text():
                found.append(process)
        except OSError:
            continue
    return found


def pretend_sgx(enclave):
    """The emulated runner stands in for gramine-sgx."""
    tools = enclave.work / "tools"
    tools.mkdir()
    (tools / "gramine-sgx").symlink_to(enclave.runner)
    for name, body in ("gen-private-key", 'touch "$1"'), ("sign", "printf %01808d 0 > job.sig"):
        (tools / f"gramine-sgx-{name}").write_text(f"#!/bin/sh\n{body}\n")
        (tools / f"gramine-sgx-{name}").chmod(0o755)
    enclave.config.write_text(enclaves.SITE.format(tools).replace("emulated = true", ""))


def test_streams_umask_and_exit_code_are_the_jobs_own(enclave):
    run = enclave.run("sh", "-c", "cat; seq 30000 >&2; umask; exit 3", stdin=b"in\n", umask=0o027)
    assert (run.returncode, run.stdout) == (3, b"in\n0027\n")
    assert run.stderr == subprocess.check_output(["seq", "30000"])


@pytest.mark.parametrize("extra", [b"utf-8 \xc3\xa9", b"latin-1 \xe9", b"'''", b"\x1b\x7f"])
def test_arguments_variables_and_paths_arrive_unchanged(enclave, extra):
    words = [b'it\'s "quoted"', b"a\nb\r\n", b"{{ 7*7 }} {% raw %}", b'"""\\', b"", b"--", extra]
    work = enclave.work / os.fsdecode(b"".join(words))
    work.mkdir()
    assert enclave.run("printf", r"%s\0", *words).stdout.split(b"\0")[:-1] == words
    assert enclave.run("pwd", cwd=work).stdout == bytes(work) + b"\n"
    env = {b'v."%d"' % index: word for index, word in enumerate(words)}
    seen = enclave.run("/usr/bin/env", "-0", env=env).stdout.split(b"\0")[:-1]
    assert set(seen) == {b"TEESCHED_PLATFORM=direct"} | {b"=".join(pair) for pair in env.items()}


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_a_lock_waits_for_a_process_outside(enclave, lock):
    code = f"""if True:
        import fcntl
        file = open("f", "a")
        try:
            fcntl.{lock}(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            print("held", flush=True)
        fcntl.{lock}(file, fcntl.LOCK_EX)
        file.write("inside")
    """
    enclave.native("touch", "f")
    with (enclave.work / "f").open("a") as file:
        getattr(fcntl, lock)(file, fcntl.LOCK_EX)
        job = enclave.start(*enclave.launch, "python3", "-c", code)
        said = job.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.5)
        file.write("outside ")
    job.communicate()
    assert (said, (enclave.work / "f").read_text()) == (b"held\n", "outside inside")


def test_jobs_that_share_a_log_lose_no_line_and_share_no_process_id(enclave):
    script = """
        for i in {1..500}; do echo $$ $i >> log; done
        printf %3000000s | tr ' ' $1 | dd bs=3M iflag=fullblock status=none >> large
    """
    jobs = [enclave.start(*enclave.launch, "bash", "-c", script, "-", mark) for mark in "ab"]
    assert [job.communicate() for job in jobs] == [(b"", b"")] * 2
    assert len(set((enclave.work / "log").read_text().splitlines())) == 1000
    assert len(re.findall("a+|b+", (enclave.work / "large").read_text())) == 2


def test_a_reader_that_outlives_the_script_still_finishes(enclave):
    run = enclave.run("bash", "-c", "exec > >(sleep 0.3; tac > log); seq 3")
    assert (run.returncode, run.stderr, (enclave.work / "log").read_text()) == (0, b"", "3\n2\n1\n")


def test_what_a_job_leaves_running_is_ended_and_said(enclave):
    run = enclave.run("sh", "-c", "sleep 1000 &")
    assert (run.returncode, b"left processes running" in run.stderr) == (0, True)
    assert twins(enclave) == []


def test_a_write_that_fails_at_close_fails_its_program(enclave):
    full = enclave.work / "full"
    quota = ["strace", "-fo/dev/null", f"-P{full}", "-einject=close:error=EDQUOT"]
    copy = ["cp", "/etc/passwd", "full"]
    native = enclave.native(*quota, *copy)
    full.unlink()
    inside = enclave.native(*quota, *enclave.launch, *copy)
    assert (inside.returncode, inside.stderr) == (native.returncode, native.stderr)
    assert b"Disk quota exceeded" in inside.stderr


def test_a_job_has_only_its_users_rights(enclave):
    script = "cat /etc/shadow; touch /usr/x; ln -s a /x; chown 0 ."
    native, inside = enclave.both(script)
    assert inside == native
    assert len(native["stderr"].splitlines()) == 4


def test_no_other_process_can_use_a_twin(enclave):
    """A runner that is slow to start leaves the first twin listening."""
    slow = enclave.base / "slow"
    slow.mkdir(exist_ok=True)
    runner = enclave.runner
    pal = re.search("HOST_PAL_PATH=.*", runner.read_text())[0]
    wait = f"until [ -e {enclave.work}/go ]; do sleep 0.05; done"
    (slow / runner.name).write_text(f'#!/bin/sh\n{pal}\n{wait}\nexec {runner} "$@"\n')
    (slow / runner.name).chmod(0o755)
    enclave.config.write_text(enclave.site.replace(str(runner.parent), str(slow)))

    def listening():
        table = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        mine = [line for line in table for twin in twins(enclave) if f"pid={twin.name}," in line]
        return [line.split()[3] for line in mine]

    with enclave.start(*enclave.launch, "sh", "-c", "/bin/echo ready; cat") as job:
        (address,) = wait_for(listening)
        host, port = address.split(":")
        assert host == "127.0.0.1"
        with (
            socket.create_connection((host, port)),
            socket.create_connection((host, port)) as wrong,
        ):
            wrong.send(bytes(32))
            assert wrong.recv(1) == b""
            (enclave.work / "go").touch()
            assert job.stdout.readline() == b"ready\n"
        wait_for(lambda: not listening())
        assert job.communicate(b"in") == (b"in", b"")


def test_a_parent_directory_need_not_be_readable(enclave):
    enclave.native("sh", "-c", "mkdir -p home/me; cp /bin/echo home/me; chmod 111 home")
    run = enclave.run("sh", "-c", "./echo hello > f; cat $PWD/f", cwd=enclave.work / "home/me")
    assert (run.returncode, run.stdout) == (0, b"hello\n")


def test_a_name_service_answers(enclave):
    """In a /run of its own, a stand-in for nscd knows one more user."""
    server = r"""if True:
        import os, socket, struct, subprocess, sys, threading
        def serve():
            while True:
                with listener.accept()[0] as client:
                    if client.recv(999)[12:] == b"ann\0":
                        texts = [b"ann\0", b"x\0", b"\0", b"/\0", b"/bin/sh\0"]
                        sizes = [len(text) for text in texts]
                        head = struct.pack("9i", 2, 1, *sizes[:2], 4321, 4321, *sizes[2:])
                        client.send(head + b"".join(texts))
        os.mkdir("/run/nscd")
        listener = socket.create_server("/run/nscd/socket", family=socket.AF_UNIX)
        threading.Thread(target=serve, daemon=True).start()
        subprocess.run(sys.argv[1:])
    """
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-"]
    run = enclave.native(*private, "python3", "-c", server, *enclave.launch, "id", "-u", "ann")
    assert (run.stdout, run.stderr) == (b"4321\n", b"")


def test_a_socket_of_the_node_stops_the_job(enclave):
    with socket.create_server(str(enclave.work / "daemon"), family=socket.AF_UNIX):
        (enclave.work / "daemon").chmod(0o777)
        client = "import socket; socket.socket(socket.AF_UNIX).connect('daemon')"
        run = enclave.run("sh", "-c", f'python3 -c "{client}"; echo went on')
    assert stopped(run, "/usr/bin/python3", "socket daemon", "use a VM")
    assert twins(enclave) == []


def test_memory_that_a_fork_should_share_stops_the_job(enclave):
    code = "import mmap, os; memory = mmap.mmap(-1, 1); {} os.fork(); print('went on')"
    assert stopped(
        enclave.run("python3", "-c", code.format("")), "python3", "shares memory", "threads"
    )
    assert enclave.run("python3", "-c", code.format("memory.close();")).returncode == 0


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("pgrep sh", ["/pgrep failed", "list of processes", "`jobs`"]),
        ("unshare -r true", ["/unshare failed", "system call unshare", "use a VM"]),
        ("cat /dev/fuse", ["/cat failed", "device /dev/fuse", "use a VM"]),
        ("bash -c 'ulimit -t 9'", ["/bash limits CPU time", "`timeout`"]),
        ("bash -c 'kill -STOP $$'", ["/bash suspends", "use a VM"]),
        ("cp /bin/true t; chmod 111 t; ./t", ["./t may be run but not read", "readable copy"]),
        ("ipcmk -Q", ["/ipcmk failed", "system call msgget", "use a VM"]),
        ("python3 -c 'import multiprocessing as m; m.Lock()'", ["/python3", "/dev/shm", "threads"]),
    ],
)
def test_what_an_enclave_lacks_stops_the_job(enclave, command, words):
    assert stopped(enclave.run("sh", "-c", f"{command} 2> /dev/null; echo went on"), *words)


@pytest.mark.parametrize(
    ("script", "program"),
    [
        ("seq 3 | tac | cat; x=$(seq 2); { echo head; seq 2; } | sort", None),
        ("{ /bin/echo a; /bin/echo b; } | cat", "/echo"),
        ("{ seq 2; echo last; } | cat", "/bash"),
        ("seq 3 | { head -c1; cat; }", "/cat"),
    ],
)
def test_under_sgx_an_end_of_a_pipe_serves_one_process_at_a_time(enclave, script, program):
    """The pipes of gramine-sgx would fail or lose data here."""
    pretend_sgx(enclave)
    run = enclave.run("bash", "-c", script)
    if program:
        assert stopped(run, f"{program} uses a pipe's end", "temporary file")
    else:
        assert (run.stdout, run.stderr) == (enclave.native("bash", "-c", script).stdout, b"")


def test_under_sgx_a_job_gets_its_cpu_time_but_not_the_memory_outside_the_enclave(enclave):
    pretend_sgx(enclave)
    run = enclave.run("/usr/bin/time", "-f", "%U %M", "perl", "-e", "1 while (times)[0] < 0.2")
    user_s, peak_kib = map(float, run.stderr.split())
    assert (0.2 <= user_s < 1, peak_kib) == (True, 0)


def test_the_cpu_clock_of_another_process_is_an_error(enclave):
    code = "import os, time; time.clock_gettime(~os.getppid() << 3 | 2)"
    native, inside = enclave.both(f"python3 -c '{code}'; exit")
    assert (native["exit"], inside["exit"], b"Invalid argument" in inside["stderr"]) == (0, 1, True)


def test_a_program_that_does_without_it_goes_on(enclave):
    code = "import os\ntry: os.memfd_create('m')\nexcept OSError: print('did without')"
    run = enclave.run("python3", "-c", code)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"did without\n", b"")


def test_epoll_on_a_stream_stops_the_job(enclave):
    command = "python3 -c 'import select; select.epoll().register(0, select.EPOLLIN)'"
    assert stopped(enclave.run("sh", "-c", command), "/python3", "epoll", "through `cat`")
    assert enclave.run("sh", "-c", f"cat | {command}").returncode == 0


def test_a_program_that_needs_another_user_or_processor_stops_the_job(enclave):
    assert stopped(enclave.run("sh", "-c", "su --help; echo went on"), "/su is setuid", "VM")
    (enclave.work / "old").write_bytes(b"\x7fELF\x01\x01" + bytes(99))
    (enclave.work / "old").chmod(0o755)
    assert stopped(enclave.run("sh", "-c", "./old; echo went on"), "/old is a 32-bit", "64-bit")


def test_sigterm_reaches_a_job_that_waits_for_a_file(enclave):
    script = "trap 'exit 7' TERM; echo ready; read line"
    with enclave.start(*enclave.launch, "sh", "-c", script) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait() == 7


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_that_cannot_get_in_stops_the_job(enclave, send):
    with enclave.start(*enclave.launch, "bash", "-c", "trap : USR1; echo ready; read; read") as job:
        job.stdout.readline()
        send(job.pid, signal.SIGUSR1)
        run = subprocess.CompletedProcess([], job.wait(), *job.communicate())
    assert stopped(run, "SIGUSR1", "/bash", "--signal=TERM")


def test_a_second_sigterm_is_not_dropped(enclave):
    script = "trap 'echo caught' TERM; echo ready; while :; do read; done"
    with enclave.start(*enclave.launch, "bash", "-c", script) as job:
        job.stdout.readline()
        wait_for(lambda: job.terminate() or job.poll())
        run = subprocess.CompletedProcess([], job.wait(), *job.communicate())
    assert stopped(run, "SIGTERM", "one SIGTERM")
    assert b"caught" in run.stdout
