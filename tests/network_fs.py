"""A file system with the habits of NFS, over a backing directory. Only root can mount it.

A change made in the backing directory is another client's.

- What lies under snap/ has the inode number of its namesake under live/, but another file handle.
- A file that another client removes gives ESTALE, and the next new file gets its number.
- To open or read a file whose name starts with `slow` waits until `go.open` or `go.read` exists
  beside it, and makes `waiting.open.NAME` or `waiting.read.NAME` there first. A name that starts
  with `slow-at-KIND` waits only at that kind of request: lookup, getattr, open, read, write,
  flush, fsync or unlink.
- A file whose name starts with `full` loses what is written, and gives EDQUOT at close or fsync.
- A file that is removed or replaced while any process has a descriptor of it, even with O_PATH,
  first moves to `.nfsXXXX`, and stays there until the last is closed.
- `renameat2` takes no flags.
- With a latency, each request that NFS would send takes that long, and the kernel caches names
  and attributes for three seconds. Without one it caches neither.

Unlike NFS it has O_TMPFILE, and its locks do not reach other clients.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = "build/network-fs"
CAN_MOUNT = os.geteuid() == 0 and Path("/dev/fuse").exists()


@dataclass
class Mount:
    path: Path
    backing: Path
    log: Path

    def set_aside(self) -> list[str]:
        """The paths, from the top, whose files have so far been moved to a `.nfs` name."""
        paths = os.fsdecode(self.log.read_bytes()).split("\0")[:-1]
        return [str(Path(path).relative_to(self.backing)) for path in paths]


@contextmanager
def mounted(backing: Path, at: Path, latency_ms: int = 0, handles: bool = True) -> Iterator[Mount]:
    """Without `handles`, `name_to_handle_at` needs AT_HANDLE_FID. That takes Linux 6.8."""
    subprocess.run(["make", "--silent", "-C", ROOT, PROGRAM], check=True)
    backing, at = backing.resolve(), at.resolve()
    options = [str(latency_ms), "handles" if handles else "no-handles"]
    with (
        tempfile.NamedTemporaryFile("ab") as log,
        subprocess.Popen([ROOT / PROGRAM, backing, at, *options], stdout=log) as server,
    ):
        try:
            while not at.is_mount():
                if server.poll() is not None:
                    raise OSError(f"cannot mount {backing} on {at}")
                time.sleep(0.01)
            yield Mount(at, backing, Path(log.name))
        finally:
            server.terminate()
            if server.wait() < 0:
                subprocess.run(["umount", "--lazy", at], check=True)
