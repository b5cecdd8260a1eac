"""Running a command in an enclave and natively, as an unprivileged user, to compare the two.

With `pytest --gramine`, gramine-direct runs it. Otherwise a stand-in runs the same shim on Linux.
"""

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from cluster import ROOT, USER

DATA = ROOT / "tests/enclave/data"
SITE = """
[platform.direct]
tee = "sgx2"
emulated = true
edmm = true
gramine.bin_dir = "{}"
"""
STAND_IN = """#!/usr/bin/python3
HOST_PAL_PATH="/nowhere/direct"
import os, signal, tomllib
with open("job.manifest", "rb") as file:
    loader = tomllib.load(file)["loader"]
for number in signal.SIGPIPE, signal.SIGXFSZ, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, signal.SIG_DFL)
os.execve("{}", loader["argv"], loader["env"])
"""
# Times that a job has not set differ between two runs.
RECENT_S = 1_700_000_000


def gramine_folder():
    direct = shutil.which("gramine-direct")
    assert direct, "gramine-direct is not on PATH; install Gramine 1.9"
    return Path(direct).parent


def contents(folder):
    """Everything about the files in a folder that two runs should leave the same."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            time = status.st_mtime_ns if status.st_mtime < RECENT_S else None
            can_read = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
            held = path.read_bytes() if can_read else path.is_symlink() and path.readlink()
            found[str(path.relative_to(folder))] = (status.st_mode, status.st_nlink, time, held)
    return found


class Enclave:
    def __init__(self, base, with_gramine):
        self.base, self.work = base, base / "work"
        self.program = shutil.copy(ROOT / "build/teesched-launch", base)
        self.data = Path(shutil.copytree(DATA, base / "data"))
        self.config = base / "site.toml"
        self.runner = (gramine_folder() if with_gramine else self.stand_in()) / "gramine-direct"
        self.site = SITE.format(self.runner.parent)

    def stand_in(self):
        loader, runner = self.base / "loader", self.base / "gramine-direct"
        source = ROOT / "tests/enclave/without_gramine.c"
        subprocess.run(
            ["cc", "-O2", "-Wall", "-Werror", "-static-pie", source, "-o", loader], check=True
        )
        runner.write_text(STAND_IN.format(loader))
        runner.chmod(0o755)
        return self.base

    def reset(self):
        """An empty working directory, and the usual site file."""
        if self.work.exists():
            subprocess.run(["chmod", "-R", "u+rwx", self.work], check=True)
            shutil.rmtree(self.work)
        self.work.mkdir()
        os.chown(self.work, USER.pw_uid, USER.pw_gid)
        self.config.write_text(self.site)

    @property
    def launch(self):
        return [self.program, "run", "--config", self.config, "--platform=direct", "--"]

    def start(self, *argv, **options):
        """Starts any command as the user, in a process group of its own."""
        ids = [f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--groups=7,4242"]
        usual = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        usual |= {"cwd": self.work, "env": {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}}
        as_user = ["/usr/bin/setpriv", *ids] if os.geteuid() == 0 else []
        return subprocess.Popen([*as_user, *argv], start_new_session=True, **(usual | options))

    def native(self, *argv, stdin=b"", **options):
        with self.start(*argv, **options) as process:
            try:
                out, err = process.communicate(stdin, timeout=280)
            finally:
                process.kill()
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def run(self, *argv, **options):
        return self.native(*self.launch, *argv, **options)

    def both(self, script, prepare=":"):
        """What bash gives and leaves natively, and then in an enclave, in the same directory."""
        results = []
        for run in self.native, self.run:
            self.reset()
            self.native("sh", "-ec", prepare).check_returncode()
            done = run("bash", "-c", script)
            streams = {"stdout": done.stdout, "stderr": done.stderr, "exit": done.returncode}
            results.append(streams | contents(self.work))
        return results


@contextmanager
def installed(with_gramine):
    with tempfile.TemporaryDirectory(prefix="teesched-test-", dir="/tmp") as base:
        Path(base).chmod(0o755)
        yield Enclave(Path(base), with_gramine)
