"""Real guests, outside Slurm. A boot is slow, so each checks many things."""

import json
import os
import pty
import signal
import socket
import termios
from itertools import takewhile
from pathlib import Path

import pytest

from cluster import ROOT, USER, wait_for
from guests import qemus

DATA = Path(__file__).with_name("data")
AWKWARD = ["two words", 'it\'s "quoted"', "a,b=c", "line\nbreak", "", "$(x) `y` \\", b"\xff\xfe"]
COUNT_SIGNALS = """
for name in ALRM USR1 TERM; do trap "echo leader $name" $name; done
trap 'sleep 1; kill -ABRT $$' USR2
(trap 'echo child USR1' USR1; trap 'echo child TERM' TERM; echo ready; while :; do sleep .1; done) &
while :; do sleep .1; done
"""


def test_a_job_sees_what_it_would_natively(launcher):
    script = launcher.work / "a script, 'quoted'=\n.sh"
    script.write_bytes((DATA / "observe.sh").read_bytes())
    script.chmod(0o755)
    env = {f"V{i}": value for i, value in enumerate(AWKWARD)}
    env |= {"BASH_FUNC_module%%": "() { :\n}", "TMPDIR": str(launcher.folder("tmp dir"))}
    limited = ["prlimit", "--nofile=333:444", "--stack=9000000:"]
    stdin = bytes(range(256)) * 2000

    native, guest, wrapped = (
        launcher.run(*limited, *way, script, *AWKWARD, stdin=stdin, env=env)
        for way in ([], launcher.on("guest", "--mem=50"), launcher.on("plain"))
    )
    assert (native.returncode, native.stderr) == (42, b"to stderr\n")
    assert native.stdout.endswith(b"locked\nb'XYZdef'\n")
    assert (guest.returncode, guest.stderr, guest.stdout) == (42, native.stderr, native.stdout)
    assert (wrapped.returncode, wrapped.stderr) == (42, native.stderr)
    assert wrapped.stdout.partition(b"uid=")[2] == native.stdout.partition(b"uid=")[2]
    assert (launcher.work / "made").stat().st_uid == USER.pw_uid
    assert not qemus(launcher.base)


def test_appends_lose_nothing_to_other_writers(launcher):
    outputs = []
    for name, way in (
        ("native", []),
        ("over virtiofs", launcher.on("guest", "--cpus=2")),
    ):
        folder = launcher.folder(name)
        script = ["bash", "-c", (DATA / "appends.sh").read_text()]
        # As under Slurm, the output is a pipe of the user's own.
        piped = ["bash", "-c", '"$@" | cat', "-"]
        with launcher.start("env", "-C", folder, *way, *piped, *script) as job:
            outputs.append(list(takewhile(lambda line: line != b"waiting\n", job.stdout)))
            with (folder / "held").open("a") as held:
                held.write("second\n")
            job.communicate(b"\n", timeout=120)
        assert (folder / "held").read_text() == "first\nsecond\nthird\n"
    assert outputs[0][0] == b"100\n"
    assert outputs[1] == outputs[0]


def test_a_broadcast_that_waits_behind_another_signal_arrives_once(launcher):
    with launcher.start(*launcher.on("plain"), "bash", "-c", COUNT_SIGNALS) as job:
        try:
            job.stdout.readline()
            job.send_signal(signal.SIGSTOP)
            os.waitpid(job.pid, os.WUNTRACED)
            os.killpg(job.pid, signal.SIGTERM)
            heard = [job.stdout.readline() for _ in range(2)]
            # It has the lower number, so the launcher takes it first.
            job.send_signal(signal.SIGALRM)
            job.send_signal(signal.SIGCONT)
            heard.append(job.stdout.readline())
            job.send_signal(signal.SIGUSR2)
            job.wait(120)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
        heard += job.stdout.readlines()
    assert sorted(heard) == [b"child TERM\n", b"leader ALRM\n", b"leader TERM\n"]


@pytest.mark.parametrize("platform", ["plain", "guest"])
def test_each_signal_arrives_once_and_death_is_passed_on(launcher, platform):
    with launcher.start(*launcher.on(platform), "bash", "-c", COUNT_SIGNALS) as job:
        try:
            assert job.stdout.readline() == b"ready\n"
            job.send_signal(signal.SIGALRM)
            assert job.stdout.readline() == b"leader ALRM\n"
            for number in (signal.SIGUSR1, signal.SIGTERM):
                os.killpg(job.pid, number)
                heard = {job.stdout.readline().decode() for _ in range(2)}
                assert heard == {f"{who} {number.name[3:]}\n" for who in ("leader", "child")}
            job.send_signal(signal.SIGUSR2)
            assert job.wait(120) == -signal.SIGABRT
        finally:
            if platform == "plain" or job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
        assert job.stdout.read() == b""
    assert not qemus(launcher.base)


def test_a_guest_is_closed_off_and_reports_out_of_memory(launcher):
    script = """
        echo $TEESCHED_PLATFORM; nproc; ls /sys/class/net; touch ~/note /run/lock/note
        /usr/bin/python3 -Sc 'b"x" * (1 << 30)'; echo $?
    """
    job = launcher.run(*launcher.on("guest", "--mem=1", "--cpus=2"), "sh", "-c", script)
    assert job.stdout == b"guest\n2\ndummy0\nlo\n137\n"
    assert (launcher.home / "note").exists()
    assert b"Read-only file system" in job.stderr
    assert b"teesched: out of memory" in job.stderr
    assert b"emulated" in job.stderr
    assert job.returncode == 1


def test_a_site_can_open_the_network_and_share_paths_and_a_terminal_works(launcher):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (31, 99))
    before = termios.tcgetattr(theirs)
    private = Path("/tmp") / f"{launcher.base.name}-private"
    with socket.create_server(("127.0.0.1", 0)) as server:
        # The guest's gateway is QEMU's name for the loopback that this server listens on.
        script = f"""
            echo kept > '{launcher.scratch}/note'; echo gone > {private} || exit
            stty size > /dev/tcp/10.0.2.2/{server.getsockname()[1]}; read -r code; exit $code
        """
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with launcher.start(*launcher.on("open"), "bash", "-c", script, **streams) as job:
            try:
                server.settimeout(200)
                with server.accept()[0] as connection:
                    assert connection.recv(100) == b"31 99\n"
                os.write(ours, b"7\r")
                assert job.wait(120) == 7
            finally:
                job.kill()
    assert termios.tcgetattr(theirs) == before
    assert (launcher.scratch / "note").read_text() == "kept\n"
    assert not private.exists()
    os.close(ours)
    os.close(theirs)


def booting(launcher):
    return [p for p in qemus(launcher.base) if "/memfd:guest-memory" in (p / "maps").read_text()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_qemu_is_the_users_and_interleaved_and_ends_with_the_launcher(launcher, number):
    with launcher.start(*launcher.on("guest"), "sleep", "200") as job:
        try:
            (qemu,) = wait_for(lambda: booting(launcher))
            assert qemu.stat().st_uid == USER.pw_uid
            mappings = (qemu / "numa_maps").read_text().splitlines()
            assert {line.split()[1].partition(":")[0] for line in mappings} == {"interleave"}
        finally:
            job.send_signal(number)
        assert job.wait(120) == -number
    wait_for(lambda: not qemus(launcher.base))


def test_a_guests_memory_starts_on_a_huge_pages_boundary(launcher):
    with launcher.start(*launcher.on("guest"), "sleep", "200") as job:
        try:
            (qemu,) = wait_for(lambda: booting(launcher))
            (line,) = [m for m in (qemu / "maps").read_text().splitlines() if "guest-memory" in m]
            assert int(line.partition("-")[0], 16) % (2 << 20) == 0
        finally:
            job.terminate()


def test_a_qemu_that_crashes_in_silence_has_its_signal_named(launcher):
    with launcher.start(*launcher.on("guest"), "sh", "-c", "echo; sleep 200") as job:
        job.stdout.readline()
        (qemu,) = qemus(launcher.base)
        os.kill(int(qemu.name), signal.SIGBUS)
        assert job.wait(120) == 78
        assert b"SIGBUS" in job.stderr.read()


def test_a_guest_that_dies_is_the_launchers_failure(launcher):
    with launcher.start(*launcher.on("guest"), "sleep", "200") as job:
        (qemu,) = wait_for(lambda: booting(launcher))
        os.kill(int(qemu.name), signal.SIGKILL)
        assert job.wait(120) == 78
        assert b"guest (emulated: no protection): the guest stopped" in job.stderr.read()


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, b"teesched image build"),
        ({"format": 99}, b"another version"),
        (json.loads((DATA / "image-1.json").read_text()), b"another version"),
        (json.loads((ROOT / "build/guest/image.json").read_text()), b"vmlinu"),
    ],
)
def test_a_broken_image_is_named(launcher, manifest, message):
    image = launcher.folder(f"image{len(str(manifest))}")
    if manifest:
        (image / "image.json").write_text(json.dumps(manifest))
    config = image / "site.toml"
    config.write_text(f'[platform.g]\ntee = "sev"\nemulated = true\nqemu.image = "{image}"\n')
    job = launcher.run(launcher.program, "run", "--config", config, "--platform=g", "--", "true")
    assert (job.returncode, job.stdout, job.stderr.count(b"\n")) == (78, b"", 1)
    assert message in job.stderr


def test_a_job_that_lost_output_did_not_succeed(launcher):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        for way in ([], launcher.on("guest")):
            with launcher.start(*way, "seq", "100", stdout=full) as job:
                assert b"No space left on device" in job.stderr.read()
            assert job.returncode == 1


@pytest.mark.parametrize("start", ["/tmp", "/var"])
def test_private_tmp_holds_wherever_the_job_starts(launcher, start):
    tmpdir = launcher.folder(f"tmp for {start[1:]}")
    names = [Path(top, f"{launcher.base.name}-private") for top in ("/tmp", "/var/tmp", tmpdir)]
    argv = ["env", "-C", start, *launcher.on("open"), "touch", *names, launcher.home / "kept"]
    job = launcher.run(*argv, env={"TMPDIR": str(tmpdir)})
    assert job.returncode == 0 and (launcher.home / "kept").exists()
    assert [name for name in names if name.exists()] == []
    assert (b"is private to this job" in job.stderr) == (start == "/tmp")
