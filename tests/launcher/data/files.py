"""Uses files in the ways that network file systems get wrong, and prints each result.

A line that starts with `node:` is a command for whoever runs this, who answers on stdin.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)
LOCK = "hhqqi4x"


def on_node(command):
    print("node:", command, flush=True)
    return sys.stdin.readline().strip()


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def make(name, content=b"", flags=0):
    fd = os.open(name, os.O_RDWR | os.O_CREAT | flags, 0o666)
    os.write(fd, content)
    return fd


def case(function):
    Path(function.__name__).mkdir()
    os.chdir(function.__name__)
    top = Path.cwd().parent
    print(function.__name__, attempt(lambda: list(function())), flush=True)
    os.chdir(top)


def there(command):
    return on_node(f"cd '{Path.cwd().name}'; {command}")


@case
def deleted_while_open():
    fd = make("f", b"abcdef")
    Path("f").unlink()
    os.ftruncate(fd, 3)
    os.fchmod(fd, 0o604)
    yield os.fstat(fd).st_nlink, oct(os.fstat(fd).st_mode), Path(f"/dev/fd/{fd}").read_bytes()
    yield os.listdir()  # noqa: PTH208


@case
def replaced_by_the_node():
    fd = make("f", b"A" * 9000)
    there("echo new >g && mv g f")
    yield len(mmap.mmap(fd, 0)), Path("f").read_text()
    there("mv f moved")
    Path("f").write_text("again")
    yield Path("moved").read_text()


@case
def changed_by_the_node():
    fd = make("f", b"first")
    yield os.pread(fd, 99, 0), attempt(Path("g").stat)
    there("printf LONGER-NOW 1<>f; touch g")
    yield os.pread(fd, 99, 0), os.lseek(fd, 0, os.SEEK_END), Path("g").exists()
    there("printf again 1<>f")
    yield mmap.mmap(make("f"), 0)[:]


@case
def program_rebuilt_by_the_node():
    for program in ("true", "false"):
        there(f"cp /bin/{program} program")
        yield subprocess.call(["./program"])


@case
def directory_moved_by_the_node():
    Path("d").mkdir()
    os.chdir("d")
    on_node("cd directory_moved_by_the_node && mv d old && mkdir d")
    make("f")
    yield Path("../old/f").exists(), Path("../d/f").exists()


@case
def appends():
    fd = make("f", b"1", os.O_APPEND)
    there("printf 2 >>f")
    os.write(fd, b"3")
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    os.pwrite(fd, b"0", 0)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    there("printf 4 >>f")
    os.write(fd, b"5")
    with mmap.mmap(fd, 0) as mapped:
        mapped[1:2] = b"m"
        mapped.flush()
    yield there("cat f")


@case
def an_offset_under_a_lock():
    fd = make("f", b"1", os.O_APPEND)
    there("printf 2 >>f")
    fcntl.flock(make("lock"), fcntl.LOCK_EX)
    yield os.write(fd, b"3"), os.lseek(fd, 0, os.SEEK_CUR)


@case
def sparse():
    fd = make("f")
    os.pwrite(fd, b"x" * 8192, 1 << 30)
    yield os.fstat(fd).st_blocks < 999, os.lseek(fd, 0, os.SEEK_DATA)
    punch_hole = 3
    yield LIBC.fallocate(fd, punch_hole, ctypes.c_long(1 << 30), ctypes.c_long(4096))
    yield os.pread(fd, 2, (1 << 30) + 4095)


@case
def times():
    make("f")
    os.utime("f", ns=(1_000_000_123, 2_000_000_456))
    yield Path("f").stat().st_mtime_ns, there("stat -c %.9X f")


@case
def attributes():
    make("f")
    os.setxattr("f", "user.empty", b"")
    os.setxattr("f", "user.full", b"x" * 2000)
    yield sorted(os.listxattr("f")), os.getxattr("f", "user.empty")
    yield attempt(os.setxattr, "f", "user.full", b"", os.XATTR_CREATE)
    os.removexattr("f", "user.full")
    yield attempt(os.getxattr, "f", "user.full")


@case
def what_others_have_shared():
    yield Path("../searchable/data").read_text(), attempt(os.listdir, "../searchable")
    yield Path("../granted/data").read_text(), attempt(Path("../closed/data").read_text)
    Path("../project/run").mkdir()
    Path("../project/run/out").touch()
    for made in (Path("../project/run").stat(), Path("../project/run/out").stat()):
        yield oct(made.st_mode), made.st_gid
    make("f")
    yield attempt(os.chown, "f", -1, os.getgroups()[-1]), attempt(os.chown, "f", 1, 1)


@case
def names():
    make("a", b"a"), make("b", b"b")
    for no_replace_or_exchange in (1, 2):
        yield LIBC.renameat2(-100, b"a", -100, b"b", no_replace_or_exchange), Path("a").read_text()
    unnamed = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600)
    os.write(unnamed, b"linked")
    yield LIBC.linkat(-100, b"/proc/self/fd/%d" % unnamed, -100, b"c", 0x400), there("cat c")
    os.link("a", b"\xff\n")
    yield Path("a").stat().st_nlink, attempt(make, "x" * 256), attempt(make, "a", b"", os.O_EXCL)
    socket.socket(socket.AF_UNIX).bind("socket")
    yield socket.socket(socket.AF_UNIX).connect_ex("socket") == errno.ECONNREFUSED


@case
def many_names():
    for number in range(300):
        os.close(make(f"a-rather-long-name-{number}"))
    yield len(list(Path().iterdir()))


@case
def flocks():
    fd, folder = make("f"), os.open(".", os.O_RDONLY)
    for held, name in ((fd, "f"), (folder, ".")):
        for how in (fcntl.LOCK_EX, fcntl.LOCK_SH, fcntl.LOCK_UN):
            fcntl.flock(held, how)
            yield there(f"for how in -s -x; do flock -n $how {name} printf $how; done")
    hold = "flock f sh -c 'touch held; sleep 1; rm held'"
    there(f"({hold} &) >&-; until [ -e held ]; do sleep .05; done")
    fcntl.flock(fd, fcntl.LOCK_EX)
    yield Path("held").exists()


@case
def record_locks():
    fd = make("f")
    fcntl.lockf(fd, fcntl.LOCK_EX, 10, 10)
    ask = "python3 -Sc 'import fcntl; fcntl.lockf(0, 6, 1, {})' <>f 2>/dev/null; echo $?"
    yield there(ask.format(9)), there(ask.format(10))
    if (child := os.fork()) == 0:
        found = fcntl.fcntl(fd, fcntl.F_GETLK, struct.pack(LOCK, fcntl.F_WRLCK, 0, 0, 0, 0))
        os._exit(struct.unpack(LOCK, found) != (fcntl.F_WRLCK, 0, 10, 10, os.getppid()))
    yield os.waitpid(child, 0)[1]
    os.close(make("f"))
    yield there(ask.format(10))


@case
def a_wait_for_a_lock_can_be_interrupted():
    hold = (
        "import fcntl as f, time; f.flock(0, 2); f.lockf(0, 2); open('held', 'w'); time.sleep(99)"
    )
    pid = there(f'python3 -Sc "{hold}" <>f >&- & until [ -e held ]; do sleep .05; done; echo $!')

    def ring(*_):
        raise OSError(errno.ETIME, "")

    signal.signal(signal.SIGALRM, ring)
    for lock in (fcntl.flock, fcntl.lockf):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        yield attempt(lock, make("f"), fcntl.LOCK_EX)
        if (child := os.fork()) == 0:
            os._exit(lock(make("f"), fcntl.LOCK_EX))
        time.sleep(0.3)
        os.kill(child, signal.SIGKILL)
        yield os.waitpid(child, 0)[1]
    there(f"kill {pid}")
    yield fcntl.lockf(make("f"), fcntl.LOCK_EX)


@case
def a_write_ahead_log_within_the_job():
    first = sqlite3.connect("db", isolation_level=None)
    first.executescript("pragma journal_mode=wal; create table t(x); insert into t values(1)")
    subprocess.run(["sqlite3", "db", "insert into t values(2)"], check=True)
    yield first.execute("select sum(x) from t").fetchone()
    first.close()
    yield there("sqlite3 db 'select sum(x) from t'")


def put(offset, text, name="f"):
    there(f"printf {text} | dd of={name} bs=1 seek={offset} conv=notrunc status=none")


@case
def a_mapping_keeps_what_others_write():
    # The file server has copies of a file's first pages only.
    for name, size in (("small", 8), ("large", 5 << 20)):
        with mmap.mmap(make(name, b"." * size), 0) as mapped:
            yield mapped.find(b"N") < 0
            put(size - 3, "NN", name)
            mapped[-8:-6] = b"JJ"
            mapped.flush()
        yield there(f"tail -c 8 {name}")


@case
def a_mapping_shows_what_others_write():
    mapped = mmap.mmap(make("f", b"0"), 0)
    for number in "12":
        yield mapped[:]
        put(0, number)
        deadline = time.monotonic() + 60
        while mapped[:] != number.encode() and time.monotonic() < deadline:
            time.sleep(0.05)
    yield mapped[:]


@case
def a_lock_hands_over_a_mapping():
    mapped, lock = mmap.mmap(make("f", b"0"), 0), make("lock")
    add_one = "echo $(($(cat f) + 1)) | dd of=f bs=1 count=1 conv=notrunc status=none"
    for take in (fcntl.flock, fcntl.lockf):
        for by_closing in (False, True):
            take(lock, fcntl.LOCK_EX)
            mapped[0] += 1
            if by_closing:
                os.close(lock)
                lock = make("lock")
            else:
                take(lock, fcntl.LOCK_UN)
            there(add_one)
    yield there("cat f")


@case
def a_lock_shows_stores_that_move_no_time():
    """The node's second store finds its page dirty."""
    Path("store.py").write_text(
        "import mmap\nmapped = mmap.mmap(3, 0)\nfor number in 1, 2:\n"
        "    open('go').read(); mapped[0] = number; open('done', 'w').close()\n"
    )
    for name, size in (("small", 8), ("large", 2 << 20), ("linked", 8)):
        fd = make("f", bytes(size))
        mapped = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
        there(f"{'ln' if name == 'linked' else 'mv'} f {name}; rm -f f go done; mkfifo go done")
        there(f"python3 -S store.py 3<>{name} >&- &")
        for _ in range(2):
            mapped.find(b"x")
            there(": >go; cat done")
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield mapped[0]


@case
def what_follows_a_store_comes_after_it():
    def stored(name):
        fd = make(name)
        os.ftruncate(fd, 1 << 20)
        mapped = mmap.mmap(fd, 0)
        mapped[8192] = 1
        return fd, mapped

    fd, mapped = stored("time")
    os.utime(fd, (5, 5))
    mapped.close(), os.close(fd)
    yield there("stat -c %Y time")
    fd, mapped = stored("data")
    yield attempt(lambda: os.lseek(fd, 0, os.SEEK_DATA) <= 8192)
    fd, mapped = stored("blocks")
    yield os.fstat(fd).st_blocks > 0
    fd, mapped = stored("emptied")
    make("emptied", b"new", os.O_TRUNC)
    mapped.close(), os.close(fd)
    yield there("cat emptied")


@case
def a_mapped_file_can_be_cut():
    size, punch_hole = 5 << 20, 3
    fd = make("f", b"." * size)
    with mmap.mmap(fd, 0) as mapped:
        yield mapped.find(b"a")
        LIBC.fallocate(fd, punch_hole, ctypes.c_long(size - 8000), ctypes.c_long(2))
        mapped[-7999:-7997] = b"ab"
        mapped[-20:-18] = b"cd"
        os.ftruncate(fd, size - 17)
    yield os.pread(fd, 5, size - 8001), os.pread(fd, 99, size - 21)


@case
def long_appends():
    fd = make("f", flags=os.O_APPEND)
    pid = there("while echo other >>f; do sleep .001; done >&- & echo $!")
    # The second is a whole number of requests in a small guest, and the third has many parts.
    for parts in ([3 << 20], [4 * 60 * 4096], [100] * 1000):
        aligned = [mmap.mmap(-1, length) for length in parts]
        for part in aligned:
            part.write(b"J" * len(part))
        aligned[-1][-1:] = b"\n"
        for _ in range(3):
            os.write(fd, aligned[0]) if len(parts) == 1 else os.writev(fd, aligned)
    there(f"kill {pid}")
    yield [len(line) for line in Path("f").read_bytes().splitlines() if line != b"other"]


@case
def birth():
    make("f")
    here = subprocess.check_output(["stat", "-c", "%.9W", "f"], text=True).strip()
    yield here == there("stat -c %.9W f")


@case
def what_looks_writable_is():
    def can_write(path):
        if Path(path).is_dir():
            return isinstance(attempt(os.open, path, os.O_TMPFILE | os.O_RDWR), int)
        return isinstance(attempt(os.open, path, os.O_WRONLY), int)

    Path("link").symlink_to("/run/lock")
    os.fchmod(make("protected"), 0o444)
    run = os.open("/run", os.O_PATH)
    paths = [".", "link", "protected", "missing", "/run/lock", "/usr", "/dev/null", "/dev/shm"]
    yield [os.access(path, os.W_OK) == can_write(path) for path in paths]
    yield [os.access(path, os.W_OK, effective_ids=True) == can_write(path) for path in paths]
    yield os.access("lock", os.W_OK, dir_fd=run) == can_write("/run/lock")
    yield os.access("/run/lock", os.R_OK | os.X_OK), os.access(".", os.W_OK)


@case
def stores_among_other_operations():
    """The guest must never take its own changes for another writer's."""
    chance, fd, start = random.Random(1), make("f", b"." * (5 << 20)), (5 << 20) - 30000
    mapped, punch_hole = mmap.mmap(fd, 0), 3
    yield mapped.find(b"s")
    for _ in range(250):
        at, data = start + chance.randrange(20000), chance.randbytes(chance.choice((1, 300, 9000)))
        match chance.choice("ssswhtrl"):
            case "s":
                mapped[at : at + len(data)] = data
            case "w":
                os.pwrite(fd, data, at)
            case "h":
                LIBC.fallocate(fd, punch_hole, ctypes.c_long(at), ctypes.c_long(len(data)))
            case "t":
                os.ftruncate(fd, at), os.ftruncate(fd, len(mapped))
            case "r":
                yield zlib.crc32(mapped[start:]) % 100
            case "l":
                fcntl.flock(fd, chance.choice((fcntl.LOCK_EX, fcntl.LOCK_UN)))
    mapped.close()
    yield there("cksum <f")
