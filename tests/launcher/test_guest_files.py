"""A guest's files against the node's, with forced bounce buffers."""

import os
import signal
import sqlite3
import subprocess
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from cluster import USER, wait_for
from guests import qemus

DATA = Path(__file__).with_name("data")
SHARED_BY_ROOT = """
mkdir -m 711 searchable; mkdir -m 700 granted closed; mkdir project
for folder in searchable granted closed; do echo $folder >$folder/data; chmod 644 $folder/data; done
setfacl -m u:$0:rx granted
chgrp 4242 project; chmod 2770 project; setfacl -d -m u::rwx,g::rwx,o::- project
"""


def observe(launcher, folder, way, cases="files.py", *arguments):
    subprocess.run(["sh", "-ec", SHARED_BY_ROOT, USER.pw_name], cwd=folder, check=True)
    script = ["python3", "-Sc", (DATA / cases).read_text(), *arguments]
    results = {}
    with launcher.start("env", "-C", folder, *way, *script, stderr=None) as job:
        for line in job.stdout:
            name, _, rest = line.decode().strip().partition(" ")
            if name == "node:":
                with launcher.start("env", "-C", folder, "sh", "-c", rest, stderr=None) as node:
                    job.stdin.write(node.stdout.read().replace(b"\n", b" ") + b"\n")
                job.stdin.flush()
            else:
                results[name] = rest
    assert job.returncode == 0
    return results


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user's files")
def test_files_and_locks_behave_as_on_the_node(launcher):
    native = observe(launcher, launcher.folder("native"), [])
    assert native["appends"] == "['0m345']"
    assert native["record_locks"] == "[('0', '1'), 0, '0']"
    assert native["a_wait_for_a_lock_can_be_interrupted"] == "['ETIME', 9, 'ETIME', 9, None]"
    assert "('0o42770', 4242), ('0o100660', 4242)" in native["what_others_have_shared"]
    assert native["a_mapping_keeps_what_others_write"] == "[True, 'JJ...NN.', True, 'JJ...NN.']"
    assert native["a_lock_hands_over_a_mapping"] == "['8']"
    assert native["a_lock_shows_stores_that_move_no_time"] == "[1, 2, 1, 2, 1, 2]"
    assert native["what_follows_a_store_comes_after_it"] == "['5', True, True, 'new']"
    assert "False" not in native["what_looks_writable_is"]
    assert all(result.startswith("[") for result in native.values())
    assert observe(launcher, launcher.folder("guest's"), launcher.on("bounced")) == native


def test_two_guests_and_the_node_lose_no_row_and_no_line(launcher):
    rounds, ways = 40, {"a": launcher.on("bounced"), "b": launcher.on("bounced"), "c": []}
    launcher.run("sqlite3", "shared.db", "create table rows(writer, seen)")
    script = ["python3", "-Sc", (DATA / "writer.py").read_text()]
    with ExitStack() as stack:
        writers = [
            stack.enter_context(launcher.start(*way, *script, name, str(rounds), stderr=None))
            for name, way in ways.items()
        ]
        assert [writer.stdout.readline() for writer in writers] == [b"ready\n"] * 3
        for writer in writers:
            writer.stdin.close()
        assert [writer.wait(250) for writer in writers] == [0] * 3
    with closing(sqlite3.connect(launcher.work / "shared.db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        seen = [count for (count,) in database.execute("select seen from rows")]
    assert seen == list(range(3 * rounds))
    lines = (launcher.work / "shared.log").read_text().splitlines()
    assert Counter("".join(set(line)) for line in lines) == dict.fromkeys(ways, rounds)


def test_a_write_ahead_log_is_never_shared_with_the_node(launcher):
    launcher.run("sqlite3", "wal.db", "pragma journal_mode=wal; create table t(x)")
    with launcher.start("sqlite3", "wal.db") as node:
        node.stdin.write(b"insert into t values(1); select 'open';\n")
        node.stdin.flush()
        assert node.stdout.readline() == b"open\n"
        guest = launcher.run(*launcher.on("guest"), "sqlite3", "wal.db", "insert into t values(2)")
    assert guest.returncode != 0
    assert b"lock" in guest.stderr


def test_a_job_fails_with_its_file_server_and_leaves_no_temporary_files(launcher):
    script = "cd $TMPDIR; mkdir -p a/b; chmod 0 a; echo $TMPDIR; sleep 200"
    with launcher.start(*launcher.on("guest"), "sh", "-c", script) as job:
        tmpdir = Path(job.stdout.readline().decode().strip())
        assert (tmpdir / "a").exists()
        (qemu,) = qemus(launcher.base)
        keeper = (qemu / "stat").read_text().split()[3]
        children = Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()
        (server,) = set(children) - {qemu.name}
        assert Path("/proc", server).stat().st_uid == USER.pw_uid
        os.kill(int(server), signal.SIGKILL)
        assert job.wait(120) == 78
        assert b"file server was killed" in job.stderr.read()
    assert not tmpdir.exists() and not qemus(launcher.base)


def test_temporary_files_go_with_a_launcher_that_is_killed(launcher):
    script = "mktemp; sleep 200"
    with launcher.start(*launcher.on("guest"), "sh", "-c", script) as job:
        made = Path(job.stdout.readline().decode().strip())
        assert made.exists()
        os.killpg(job.pid, signal.SIGKILL)
    wait_for(lambda: not made.parent.exists() and not qemus(launcher.base))


@pytest.mark.slow
def test_a_user_can_make_what_a_container_needs(launcher):
    script = """
        mkdir lower upper merged; echo old >lower/file; exec 3<>/dev/fuse
        mount -t tmpfs none upper; mkdir upper/data upper/work
        mount -t overlay -o lowerdir=lower,upperdir=upper/data,workdir=upper/work none merged
        echo new >>merged/file; cat lower/file merged/file
    """
    job = launcher.run(*launcher.on("guest"), "unshare", "-rm", "sh", "-ec", script)
    assert (job.stdout, job.stderr) == (b"old\nold\nnew\n", b"")


NEW_CODE = r"""
import ctypes, mmap, os
for number in range(20):
    with open("code", "w+b", buffering=0) as file:
        file.write(b"\xb8%c\0\0\0\xc3" % number)  # mov eax, number; ret
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), 0, prot=7) as code:
            address = ctypes.addressof(ctypes.c_char.from_buffer(code))
            print(ctypes.CFUNCTYPE(ctypes.c_int)(address)())
"""


@pytest.mark.slow
def test_code_that_is_read_into_a_page_replaces_the_code_that_was_there(launcher):
    job = launcher.run(*launcher.on("guest"), "python3", "-c", NEW_CODE)
    assert list(map(int, job.stdout.split())) == list(range(20)), job.stderr
