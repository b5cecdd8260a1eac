"""Where a guest cannot do what the node does, it gives an error, and never another result."""

import mmap
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from network_fs import CAN_MOUNT, mounted

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount")

UNCHECKED_STORES = """
import ctypes, os, sys
libc, size = ctypes.CDLL(None), 2 << 20
libc.mmap.restype = ctypes.c_void_p
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.ftruncate(fd, size)
address = libc.mmap(None, ctypes.c_long(size), 3, 1, fd, ctypes.c_long(0))
os.close(fd)
ctypes.memset(address, 1, size)
"""


@contextmanager
def mount(folder, *options):
    subprocess.run(["mount", *options, "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def python(launcher, script, *arguments):
    return [*launcher.on("guest"), "python3", "-Suc", script, *arguments]


@as_root
def test_a_store_to_a_full_disk_fails_the_job(launcher):
    with mount(launcher.folder("small"), "-t", "tmpfs", "-o", "size=1m") as small:
        native = launcher.run("python3", "-Sc", UNCHECKED_STORES, small / "native")
        (small / "native").unlink()
        job = launcher.run(*python(launcher, UNCHECKED_STORES, small / "result"))
    assert (native.returncode, job.returncode) == (-7, 78)
    assert b"a write through mmap cannot be stored (the disk or the quota is full" in job.stderr
    assert b"small/result" in job.stderr


@pytest.mark.skipif(not CAN_MOUNT, reason="needs root and FUSE")
def test_a_store_that_a_file_server_refuses_later_fails_the_job(launcher):
    with mounted(launcher.folder("backing"), launcher.folder("network")) as network:
        job = launcher.run(*python(launcher, UNCHECKED_STORES, network.path / "full"))
    assert job.returncode == 78
    assert b"a write through mmap cannot be stored (Disk quota exceeded" in job.stderr


# Having read over a MiB, the guest does not soon notice a store that moves no time.
SAME_BYTE = """
import mmap, os
print(), input()
mapped = mmap.mmap(os.open("counter", os.O_RDWR), 0)
print(mapped.find(b"x")), input()
mapped[0] += 1
"""


def test_two_writers_of_one_byte_fail_the_job(launcher):
    launcher.run("truncate", "--size=2M", "counter")
    with (
        (launcher.work / "counter").open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as mapped,
        launcher.start(*python(launcher, SAME_BYTE), bufsize=0) as job,
    ):
        for _ in range(2):
            job.stdout.readline()
            mapped[0] += 1
            job.stdin.write(b"\n")
        assert (job.wait(250), mapped[0]) == (78, 2)
        assert b"another writer has changed the same bytes" in job.stderr.read()


def test_an_append_too_long_to_keep_whole_fails_the_job_only_if_it_is_split(launcher):
    script = """
import os
for name in ("alone", "shared"):
    print(os.write(os.open(name, os.O_WRONLY | os.O_APPEND), bytes(40 << 20)))
    input()
"""
    launcher.run("touch", "alone", "shared")
    with (
        launcher.start(*python(launcher, script), bufsize=0) as job,
        (launcher.work / "shared").open("ab", 0) as shared,
    ):
        assert int(job.stdout.readline()) == 40 << 20 == (launcher.work / "alone").stat().st_size
        job.stdin.write(b"\n\n")
        while job.poll() is None:
            shared.write(b"other\n")
            time.sleep(0.0005)
        assert job.returncode == 78
        assert b"another writer came inside a long append" in job.stderr.read()


MANY_FILES = """
import fcntl, glob, mmap, os, sys
os.mkdir(sys.argv[1]), os.chdir(sys.argv[1])
for worker in range(3):
    files = [os.open(f"{worker}-{number}", os.O_RDWR | os.O_CREAT) for number in range(90)]
    for number, fd in enumerate(files):
        os.write(fd, b"%d" % number)
    fcntl.lockf(files[0], fcntl.LOCK_EX), fcntl.flock(files[1], fcntl.LOCK_EX)
    with mmap.mmap(files[2], 0) as mapped:
        mapped[:] = b"7"
    ready, done = os.pipe()
    if os.fork() == 0:
        os.close(done), os.read(ready, 1), os._exit(0)
    for fd in [*files, ready]:
        os.close(fd)
names = glob.glob("*")
print(len(names), sum(int(open(name).read()) for name in names))
try:
    fcntl.flock(os.open("2-1", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("held")
"""


@pytest.mark.slow
def test_a_job_holds_more_files_than_one_process_may(launcher):
    limited, script = ["prlimit", "--nofile=128"], ["python3", "-Sc", MANY_FILES]
    native = launcher.run(*limited, *script, "native")
    job = launcher.run(*limited, *launcher.on("guest"), *script, "guest")
    assert job.stdout == native.stdout == b"270 12030\nheld\n", job.stderr


REFUSALS = """
import errno, fcntl, os
def attempt(call, *arguments):
    try:
        print(call(*arguments))
    except OSError as error:
        print(errno.errorcode[error.errno])
for flags in (0, os.O_APPEND):
    attempt(os.pwritev, os.open("log", os.O_WRONLY | os.O_CREAT | flags), [b"x"], 0, os.RWF_APPEND)
for name in ("held/lock.mdb", "free/lock.mdb"):
    attempt(fcntl.lockf, os.open(name, os.O_RDWR), fcntl.LOCK_SH, 1)
"""


def test_what_would_go_wrong_beside_another_writer_is_refused(launcher):
    launcher.run("sh", "-c", "mkdir held free; touch held/lock.mdb free/lock.mdb")
    hold = "import fcntl; fcntl.lockf(3, fcntl.LOCK_SH, 1); print(flush=True); input()"
    with launcher.start("sh", "-c", 'python3 -Sc "$0" 3<held/lock.mdb', hold) as reader:
        reader.stdout.readline()
        job = launcher.run(*python(launcher, REFUSALS))
    assert job.stdout.split() == [b"ENOTSUP", b"1", b"ENOLCK", b"None"]


@pytest.mark.slow
def test_a_read_only_file_that_is_replaced_without_pause_always_opens(launcher):
    script = "import sys; print({open(sys.argv[1]).read() for _ in range(500)})"
    with tempfile.TemporaryDirectory(dir="/run/lock") as folder:
        Path(folder).chmod(0o755)
        draft, status = Path(folder, "draft"), Path(folder, "status")
        status.write_text("whole")
        with launcher.start(*python(launcher, script, status)) as job:
            while job.poll() is None:
                draft.write_text("whole")
                draft.replace(status)
                time.sleep(0.0001)
            assert job.communicate() == (b"{'whole'}\n", b"")


@as_root
def test_tmpfs_has_a_device_of_its_own_and_keeps_its_default_acls(launcher):
    script = """
        cd memory; mkdir $0; touch $0/file; mkdir -m 700 $0/own; mkfifo $0/fifo; mktemp -p $0 >&2
        stat -c %a $0 $0/*; cd ..; find . -xdev -name file
    """
    launcher.run("mkdir", "memory")
    with mount(launcher.work / "memory", "-t", "tmpfs") as memory:
        subprocess.run(["setfacl", "-dm", "u::rwx,g::rwx,o::-", memory], check=True)
        native = launcher.run("sh", "-ec", script, "native")
        job = launcher.run(*launcher.on("guest"), "sh", "-ec", script, "guest")
    assert job.stdout.split() == native.stdout.split() == b"770 660 660 700 600".split()


@as_root
@pytest.mark.slow
def test_listing_a_directory_mounts_nothing_and_entering_it_does(launcher):
    """The kernel's debugfs has an automount point, which needs no daemon."""
    if "debugfs" not in Path("/proc/filesystems").read_text():
        pytest.skip("needs debugfs")
    script = """
        ls -l debug >/dev/null; echo listed; read -r _
        cd debug/tracing; ls README; sleep 1.1; pwd -P; ls README
    """
    with mount(launcher.folder("debug"), "-t", "debugfs") as debug:

        def mounts():
            return Path("/proc/self/mountinfo").read_text().count(f"{debug}/tracing")

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        command = [*launcher.on("guest"), "sh", "-ec", script]
        with subprocess.Popen(command, cwd=launcher.base, **pipes) as job:
            assert (job.stdout.readline(), mounts()) == (b"listed\n", 0)
            rest, _ = job.communicate(b"\n")
        assert rest.decode().split() == ["README", f"{debug}/tracing", "README"]
        assert mounts() == 1


MANY_WRITERS = """
import os, threading
block, start, wrote = os.urandom(1 << 20), threading.Barrier(96), []
def write(number):
    with open(f"writer{number}", "wb", buffering=0) as file:
        start.wait()
        wrote.append(file.write(block))
threads = [threading.Thread(target=write, args=[number]) for number in range(96)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(wrote.count(len(block)), sum(open(f"writer{n}", "rb").read() == block for n in range(96)))
"""


def test_more_writes_at_once_than_the_bounce_buffers_hold_all_arrive(launcher):
    job = launcher.run(*launcher.on("bounced", "--mem=200"), "python3", "-Suc", MANY_WRITERS)
    assert (job.stdout, job.stderr) == (b"96 96\n", b"")
