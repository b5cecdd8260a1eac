"""What a shell cannot reach: mappings, record locks, threads, signals, polling and sockets."""

import ctypes
import errno
import fcntl
import mmap
import os
import select
import signal
import socket
import sqlite3
import termios
import threading
from pathlib import Path


def in_child(function):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os._exit(function())


def shared_mapping():
    Path("mapped").write_bytes(b"....")
    with Path("mapped").open("r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0:1] = b"a"
        in_child(lambda: memory.__setitem__(1, ord("b")) or 0)
        os.pwrite(file.fileno(), b"c", 2)
        memory.flush()
        return memory[:], file.read()


def record_lock_outlives_another_open():
    def is_locked():
        try:
            fcntl.lockf(os.open("locked", os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return 1
        return 0

    first = os.open("locked", os.O_RDWR | os.O_CREAT)
    fcntl.lockf(first, fcntl.LOCK_EX)
    pipe = os.pipe()
    second = os.open("locked", os.O_RDONLY)
    held = in_child(is_locked)
    for fd in (second, *pipe):
        os.close(fd)
    return held, in_child(is_locked)


def database():
    def insert():
        with sqlite3.connect("db", timeout=60) as db:
            db.execute("insert into t values (1)")
        return 0

    with sqlite3.connect("db") as db:
        db.execute("pragma journal_mode = wal")
        db.execute("create table t (x)")
    db.close()
    in_child(insert)
    insert()
    db = sqlite3.connect("db")
    count = db.execute("select count(*) from t").fetchone()
    db.close()
    for path in Path().glob("db*"):
        path.unlink()
    return count


def threads_on_both_ends_of_a_fifo():
    os.mkfifo("fifo")
    writer = threading.Thread(target=Path("fifo").write_bytes, args=[bytes(range(256)) * 4096])
    writer.start()
    same = Path("fifo").read_bytes() == bytes(range(256)) * 4096
    writer.join()
    return same


def signal_interrupts_a_wait():
    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        os.read(os.open("fifo", os.O_RDWR), 1)
    except TimeoutError:
        return "interrupted"


def polling():
    fifo, (reader, writer) = os.open("fifo", os.O_RDWR), os.pipe()
    Path("fifo").unlink()
    idle = select.select([fifo, reader], [], [], 0.05)
    threading.Timer(0.1, os.write, [writer, b"x"]).start()
    pipe_only = select.select([fifo, reader], [], [])[0] == [reader]
    poller = select.poll()
    poller.register(fifo, select.POLLIN)
    os.write(fifo, b"x")
    return idle, pipe_only, poller.poll() == [(fifo, select.POLLIN)]


def vectors():
    fd = os.open("vectors", os.O_RDWR | os.O_CREAT)
    os.writev(fd, [b"ab", b"", b"c" * 400_000, b"d"])
    parts = [bytearray(1), bytearray(399_999), bytearray(9)]
    return os.preadv(fd, parts, 1), bytes(parts[0] + parts[2]), os.lseek(fd, 0, os.SEEK_CUR)


def positions_after_steady_use():
    """Each way to share or ask for the position follows enough calls to earn a lease."""

    def append_mode(fd):
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        os.lseek(fd, 0, os.SEEK_SET)

    def run_another(fd):
        def write_and_run():
            own = os.open("run", os.O_WRONLY | os.O_CREAT)
            os.set_inheritable(own, True)
            for _ in range(9):
                os.write(own, b"a")
            os.execlp("bash", "bash", "-c", f"echo b >&{own}")

        return in_child(write_and_run)

    results = []
    for index, between in enumerate(
        [
            lambda fd: os.write(os.dup(fd), b"dup"),
            lambda fd: in_child(lambda: os.write(fd, b"fork")),
            lambda fd: os.lseek(fd, -3, os.SEEK_CUR),
            lambda fd: os.truncate(fd, 4) or os.lseek(fd, -1, os.SEEK_END),
            lambda fd: os.lseek(fd, 2, os.SEEK_SET) and fcntl.ioctl(fd, termios.FIONREAD, bytes(4)),
            lambda fd: os.lseek(fd, 2, os.SEEK_SET) and os.preadv(fd, [bytearray(3)], 0),
            append_mode,
            run_another,
        ]
    ):
        fd = os.open(f"steady{index}", os.O_RDWR | os.O_CREAT)
        for digit in b"012345678":
            os.write(fd, bytes([digit]))
        results.append((between(fd), os.write(fd, b"end"), os.lseek(fd, 0, os.SEEK_CUR)))
    return results


def statx_as_rust_calls_it():
    """The type of a pipe, and of Gramine's own files, with no library to fall back for it."""
    statx, empty_path, found = 332, 0x1000, ctypes.create_string_buffer(256)
    pipe = os.pipe()[0]
    places = [(pipe, b""), (-100, b"/dev/fd/%d" % pipe), (-100, b"/proc/cpuinfo")]
    return [
        (ctypes.CDLL(None).syscall(statx, fd, path, empty_path, 0x7FF, found), found.raw[29] >> 4)
        for fd, path in [*places, (os.open("/dev/null", os.O_RDONLY), b"")]
    ]


def spawning_a_missing_program():
    try:
        os.posix_spawn("missing", ["missing"], {})
    except OSError as error:
        return errno.errorcode[error.errno]


def sender_of_a_signal():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    return signal.sigwaitinfo([signal.SIGUSR1]).si_pid == os.getpid() == threading.get_native_id()


def own_socket():
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        client.connect("socket")
        client.send(b"x")
        found = Path("socket").is_socket(), server.accept()[0].recv(1)
    Path("socket").unlink()
    return found


for case in (
    shared_mapping,
    record_lock_outlives_another_open,
    database,
    threads_on_both_ends_of_a_fifo,
    signal_interrupts_a_wait,
    polling,
    vectors,
    statx_as_rust_calls_it,
    positions_after_steady_use,
    spawning_a_missing_program,
    sender_of_a_signal,
    own_socket,
):
    print(case.__name__, case(), flush=True)
