"""Meets each habit of tests/network_fs.py, and prints the results as files.py does.

The arguments are a mount with file handles and one without. Each has its backing directory beside
it, and there a line that starts with `node:` acts as another client.
"""

import errno
import mmap
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from subprocess import DEVNULL

WITH_HANDLES, WITHOUT_HANDLES = map(Path, sys.argv[1:])
# How long the node lets a request wait for work that it should not be holding up.
PATIENCE_S = 30


def elsewhere(command):
    mount = Path.cwd().relative_to(WITH_HANDLES.parent).parts
    backing = Path(WITH_HANDLES.parent, f"{mount[0]}.backing", *mount[1:])
    print("node:", f"cd '{backing}'; {command}", flush=True)
    return sys.stdin.readline().strip()


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def report(name, folder, results):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    print(name, attempt(list, results), flush=True)


def case(function):
    report(function.__name__, WITH_HANDLES / function.__name__, function())


def with_and_without_handles(function):
    report(function.__name__, WITH_HANDLES, function())
    report(f"{function.__name__}_without_handles", WITHOUT_HANDLES, function())


def names():
    return sorted(path.name[:4] for path in Path().iterdir())


@with_and_without_handles
def snapshot():
    elsewhere("for top in live snap; do mkdir -p $top/d; echo $top >$top/d/f; done")
    live, snap = Path("live/d/f"), Path("snap/d/f")
    with live.open():
        yield live.stat().st_ino == snap.stat().st_ino, snap.read_text(), live.read_text()
        # Given two names, diff would take equal inode numbers for one file.
        yield subprocess.run(
            ["diff", "-q", live, "-"], input=snap.read_bytes(), stdout=DEVNULL
        ).returncode
        snap.write_text("written")
    yield elsewhere("cat live/d/f snap/d/f")


@with_and_without_handles
def reused_number():
    elsewhere("echo old >old")
    with Path("old").open("rb", 0) as old:
        number = os.fstat(old.fileno()).st_ino
        elsewhere("rm old; echo new >new")
        yield attempt(Path("new").read_text), attempt(lambda: Path("new").stat().st_ino == number)
        yield attempt(old.read), Path("old").exists()


@case
def one_number_on_two_mounts():
    elsewhere(f"touch f; ln f '{WITHOUT_HANDLES}.backing/twin'")
    yield Path("f").samefile(WITHOUT_HANDLES / "twin")
    yield [entry.inode() for entry in os.scandir()] == [Path("f").stat().st_ino]


@case
def quota():
    for finish in (os.close, os.fsync):
        fd = os.open(f"full-{finish.__name__}", os.O_WRONLY | os.O_CREAT)
        yield os.write(fd, b"lost"), attempt(finish, fd)
    yield subprocess.call(["dd", "if=/dev/zero", "of=full-dd", "count=1"], stderr=DEVNULL)


@case
def replaced_while_closed():
    for version in "123":
        Path("draft").write_text(version)
        Path("draft").replace("status")
        yield Path("status").read_text()
    yield names()


@case
def replaced_while_open():
    Path("status").write_text("old")
    with Path("status").open() as old:
        Path("draft").write_text("new")
        Path("draft").replace("status")
        yield old.read(), Path("status").read_text(), names()
    yield elsewhere(f"timeout {PATIENCE_S} sh -c 'while [ -e .nfs* ]; do sleep .05; done'; ls -A")


@case
def removed_while_closed():
    Path("tree/below").mkdir(parents=True)
    for name in ("tree/a", "tree/below/b"):
        Path(name).write_text(name)
    shutil.rmtree("tree")
    yield names()


@case
def read_into_a_mapping():
    """The mapped file is opened again while the read waits, which makes a guest drop its pages."""
    elsewhere("yes | head -c 300000 >slow-at-read; truncate -s 300009 out")
    mapped = mmap.mmap(os.open("out", os.O_RDWR), 0)
    with Path("slow-at-read").open("rb", 0) as source:
        source.seek(1)
        reader = threading.Thread(target=source.readinto, args=(memoryview(mapped)[10:],))
        reader.start()
        elsewhere(f"timeout {PATIENCE_S} sh -c 'until [ -e waiting.* ]; do sleep .05; done'")
        Path("out").open().close()
        elsewhere("touch go.read")
        reader.join()
    mapped.flush()
    yield Path("out").read_bytes() == bytes(10) + Path("slow-at-read").read_bytes()[1:]


def beside(kind, files, call):
    """Whether other work ends while `call` waits in this kind of request on each of `files`."""
    elsewhere(f"mkdir held free; for name in {' '.join(files)} quick; do echo x >held/$name; done")
    reached = f"until set -- held/waiting.*; [ -e $1 -a $# = {len(files)} ]; do sleep .05; done"
    finished = f"{reached}; until [ -e free/done ]; do sleep .05; done"
    elsewhere(f"(timeout {PATIENCE_S} sh -c '{finished}'; touch held/go.{kind}) >&- &")
    results = []
    threads = [
        threading.Thread(target=lambda name=name: results.append(attempt(call, Path("held", name))))
        for name in files
    ]
    for thread in threads:
        thread.start()
    elsewhere(f"timeout {PATIENCE_S} sh -c '{reached}'")
    Path("free/other").write_text(Path("held/quick").read_text())
    yield elsewhere(f"[ -e held/go.{kind} ] && echo held up || echo free"), len(results)
    elsewhere("touch free/done")
    for thread in threads:
        thread.join()
    yield results == [call(Path("held/quick"))] * len(files)


def rewrite(path):
    with path.open("r+b", 0) as file:
        return file.write(b"x\n"), os.fsync(file.fileno())


for kind in ("lookup", "open", "read", "write", "flush", "fsync"):
    call = Path.read_text if kind in ("lookup", "open", "read") else rewrite
    report(f"slow_{kind}", WITH_HANDLES / kind, beside(kind, [f"slow-at-{kind}"], call))


@case
def many_slow_opens():
    return beside("open", [f"slow-at-open-{number}" for number in range(24)], Path.read_text)
