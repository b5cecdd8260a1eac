import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from teesched.system import native

HERE = Path(__file__).parent
AS_NOBODY = [shutil.which("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]


@pytest.fixture(scope="session")
def tools():
    """The profiler and the test programs, where any user can run them."""
    with tempfile.TemporaryDirectory(prefix="teesched-test-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(native.find("teesched-profile"), folder)
        shutil.copy(native.find("teesched-count-amd64-linux"), folder)
        cc = ["cc", "-O2", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([*cc, "-pthread", "-o", folder / "known", HERE / "known.c"], check=True)
        subprocess.run([*cc, "-o", folder / "instructions", HERE / "instructions.c"], check=True)
        shim = ["-shared", "-fPIC", "-o", folder / "ssbd.so", HERE / "ssbd.c"]
        subprocess.run([*cc, *shim], check=True)
        for file in folder.iterdir():
            file.chmod(0o755)
        yield folder


class Profiler:
    """Runs the profiler in `work`. With `user=True` it has no privileges, and no perf on PATH."""

    def __init__(self, tools, work):
        self.tools, self.work = tools, work
        self.output = work / "out.json"
        self.environment = {"PATH": f"{tools}:/usr/bin:/bin", "HOME": str(work)}

    def argv(self, *command, options=("-o", "out.json"), user=False):
        program = [self.tools / "teesched-profile", *options]
        if user:
            drop = AS_NOBODY if os.geteuid() == 0 else []
            program = [*drop, "env", f"PATH={self.tools}", *program]
            command = ["/usr/bin/env", f"PATH={self.environment['PATH']}", *command]
        return [*program, "--", *command]

    def start(self, argv, env=None, **options):
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        environment = self.environment | (env or {})
        return subprocess.Popen(
            argv, cwd=self.work, env=environment, text=True, **streams | options
        )

    def execute(self, argv, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(argv, **options) as process:
            out, err = process.communicate(input)
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def run(self, *command, options=("-o", "out.json"), user=False, **others):
        return self.execute(self.argv(*command, options=options, user=user), **others)

    def saved(self):
        return json.loads(self.output.read_text())

    def measure(self, *command, **options):
        self.result = self.run(*command, **options)
        assert self.result.returncode == 0, self.result.stderr
        return self.saved()

    def refusal(self, *command, **options):
        """Returns why the command was not repeated to its end."""
        self.result = self.run(*command, options=("-o", "out.json", "--probe"), **options)
        profile = self.saved()
        assert (self.result.returncode, profile["exit_code"]) == (1, 0), self.result.stderr
        assert profile["page_misses"] is profile["probe"]["ssbd_ratio"] is None
        assert "enclave_lacks" not in profile and profile["uncounted"] in self.result.stderr
        return profile["uncounted"]

    def probe(self, *command, **options):
        return self.measure(*command, options=("-o", "out.json", "--probe"), **options)


@pytest.fixture
def profiler(tools):
    with tempfile.TemporaryDirectory(prefix="teesched-test-", dir="/tmp") as name:
        Path(name).chmod(0o777)
        yield Profiler(tools, Path(name))
