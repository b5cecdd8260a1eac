"""Running the launcher outside Slurm, as an unprivileged user."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from cluster import ROOT, USER

SITE = """
[platform.guest]
tee = "sev"
emulated = true

[platform.bounced]
tee = "sev"
emulated = true
qemu.bounce_buffers = true

[platform.open]
tee = "sev-snp"
emulated = true
network = "user"
shared_paths = ["{base}/scratch, shared", "/nonexistent"]
qemu.private_tmp = true

[platform.plain]
tee = "sgx2"
launcher = "command"
command = ["env", "SIZE={{enclave_mib}}M"]
emulated = true
"""
EXTRA_GROUPS = "7,4242"


class Launcher:
    def __init__(self, base):
        self.base = base
        self.program = shutil.copy(ROOT / "build/teesched-launch", base)
        shutil.copytree(ROOT / "build/guest", base / "guest")
        self.config = base / "site.toml"
        self.config.write_text(SITE.format(base=base))
        self.home, self.scratch = self.folder("home"), self.folder("scratch, shared")
        self.work = self.folder('it\'s a "work",\ndir=1')

    def folder(self, name):
        path = self.base / name
        path.mkdir()
        os.chown(path, USER.pw_uid, USER.pw_gid)
        return path

    def start(self, *argv, env=None, **streams):
        """Starts any command as the user, in a process group of its own."""
        ids = [f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", f"--groups={EXTRA_GROUPS}"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [*(["setpriv", *ids] if os.geteuid() == 0 else []), *argv],
            cwd=self.work,
            env={"PATH": "/usr/bin:/bin", "HOME": str(self.home)} | (env or {}),
            start_new_session=True,
            umask=0o027,
            **(pipes | streams),
        )

    def on(self, platform, *options):
        return [
            self.program,
            "run",
            "--config",
            self.config,
            "--platform",
            platform,
            *options,
            "--",
        ]

    def run(self, *argv, stdin=b"", env=None):
        with self.start(*argv, env=env) as process:
            try:
                out, err = process.communicate(stdin, timeout=280)
            finally:
                process.kill()
        return subprocess.CompletedProcess(argv, process.returncode, out, err)


@contextmanager
def installed():
    """A copy of the launcher and the image that any user can reach."""
    with tempfile.TemporaryDirectory(prefix="teesched-test-", dir="/tmp") as base:
        Path(base).chmod(0o755)
        yield Launcher(Path(base))


def qemus(mark):
    """The /proc directories of the live QEMUs whose command line holds `mark`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = (process / "cmdline").read_bytes()
            if b"qemu-system" in words.partition(b"\0")[0] and os.fsencode(mark) in words:
                found.append(process)
    return found
