"""A guest that pauses, cannot start or is slow to end."""

import ctypes
import json
import os
import re
import socket
import time
from pathlib import Path

import pytest

from cluster import wait_for
from guests import qemus

PTRACE_SEIZE = 0x4206


def with_qemu(launcher, name, script):
    """The words that run a command in a guest whose QEMU is this script."""
    qemu, config = launcher.base / name, launcher.base / f"{name}.toml"
    qemu.write_text(f"#!/bin/sh\n{script}\n")
    qemu.chmod(0o755)
    config.write_text(f'[platform.g]\ntee = "sev"\nemulated = true\nqemu.binary = "{qemu}"\n')
    return [launcher.program, "run", "--config", config, "--platform=g", "--"]


def test_a_paused_guest_is_a_lost_one(launcher):
    monitor = launcher.home / "monitor"
    script = f'exec /usr/bin/qemu-system-x86_64 "$@" -monitor unix:{monitor},server=on,wait=off'
    way = with_qemu(launcher, "pausing", script)
    with launcher.start(*way, "sh", "-c", "echo up; sleep 200") as job:
        try:
            assert job.stdout.readline() == b"up\n"
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(monitor))
                connection.sendall(b"stop\n")
                assert job.wait(60) == 78
        finally:
            job.kill()
        said = job.stderr.read()
    assert b"QEMU stopped the guest (paused) before the job ended" in said
    # A sound guest's console has nothing that could be taken for the cause.
    assert b"qemu-system" not in said
    assert not qemus(launcher.base)


def test_an_emulated_guest_is_told_the_rate_of_its_clock(launcher):
    script = "grep -o 'tsc_early_khz=[0-9]*' /proc/cmdline; date +%s.%N; read _; date +%s.%N"
    with launcher.start(*launcher.on("guest"), "sh", "-c", script) as job:
        assert job.stdout.readline().startswith(b"tsc_early_khz=")
        inside, outside = float(job.stdout.readline()), time.time()
        time.sleep(3)
        later = float(job.communicate(b"\n")[0])
    assert 3 * 0.99 < later - inside < time.time() - outside + 2


def test_the_first_error_is_quoted_and_the_whole_console_kept(launcher):
    script = "echo qemu: warning: old; echo qemu: CPUID is wrong; seq 500; exit 1"
    job = launcher.run(*with_qemu(launcher, "failing", script), "true")
    assert (job.returncode, job.stderr.count(b"\n")) == (78, 1)
    kept = re.search(r"CPUID is wrong; the whole console is in (.*)", job.stderr.decode())
    lines = Path(kept[1]).read_text().splitlines()
    assert lines[:502] == ["qemu: warning: old", "qemu: CPUID is wrong", *map(str, range(1, 501))]
    assert Path(kept[1]).stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may trace a process that is not its child")
def test_the_receipt_is_written_before_the_guest_has_gone(launcher):
    """A traced process stays until its tracer has waited for it, as a large TDX guest stays."""
    receipt = launcher.home / ".local/share/teesched/receipts/trial-0.json"
    way = launcher.on("guest", "--receipt")
    with launcher.start(*way, "sh", "-c", "echo up; read code; exit $code") as job:
        assert job.stdout.readline() == b"up\n"
        (qemu,) = (int(process.name) for process in qemus(launcher.base))
        assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, qemu, 0, 0) == 0
        try:
            os.write(job.stdin.fileno(), b"7\n")
            wait_for(receipt.exists)
            assert job.poll() is None
        finally:
            os.kill(qemu, 9)
            os.waitpid(qemu, 0)
        assert job.wait(60) == 7
    written = json.loads(receipt.read_text())
    assert written["exit_code"] == 7
    assert written["settings"]["vcpu_type"].keys() == {"family", "model", "stepping"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", written["settings"]["qemu_version"])
