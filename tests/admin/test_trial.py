"""`teesched doctor --try`, and what plain `doctor` asks of Slurm for guests."""

import json
import os
import re

import pytest

from cluster import USER, edited
from teesched.doctor.guests import lockable_mib
from teesched.doctor.trial.redact import redacted
from teesched.system.launcher import hardware

VM = True


def trial(cluster, platform, *options):
    done = cluster.teesched("doctor", "--try", platform, "--json", *options, check=False)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    assert not re.search(
        rf"\b({USER.pw_name}|{os.uname().nodename})\b|/(tmp|usr|home)", done.stdout
    )
    assert all(c["remedy"] for c in report["checks"] if c["status"] in ("warn", "fail"))
    return report, {check["check"]: check for check in report["checks"]}


@pytest.mark.slow
def test_an_emulated_guest_passes_what_can_run_and_says_what_it_is(cluster):
    report, checks = trial(cluster, "snp")
    assert report["ok"] and report["emulated"]
    for name in ("runtime", "launch", "start-up", "files", "locks", "memory", "tuning", "speed"):
        assert checks[name]["status"] == "ok"
    assert checks["sealed"]["status"] == "ok"
    assert checks["protection"]["status"] == checks["attestation"]["status"] == "skip"
    for name in ("hardware", "protection", "start-up", "memory", "speed", "attestation"):
        assert "emulat" in checks[name]["message"]


def test_a_command_platform_is_tried_too(cluster):
    shown = cluster.teesched("doctor", "--try", "sgx2").stdout
    assert "protects nothing" in shown and "ok    files" in shown and "ok    speed" in shown


@pytest.mark.skipif("sev-snp" in hardware()["tees"], reason="this node has SEV-SNP")
def test_a_platform_that_claims_real_snp_fails_with_the_cause(cluster):
    site = cluster.write("real.toml", '[platform.real]\ntee = "sev-snp"\n')
    report, checks = trial(cluster, "real", f"--config={site}")
    assert not report["ok"] and not report["emulated"]
    assert checks["hardware"]["status"] == "fail"
    assert "sev-snp is not available here: " in checks["hardware"]["message"]
    assert checks["protection"]["status"] == "skip"


def test_a_launch_that_fails_brings_its_console(cluster):
    qemu = cluster.write("my qemu", '#!/bin/sh\necho "qemu: cannot read $0"; echo "$2"')
    qemu.chmod(0o755)
    settings = f'qemu = {{binary = "{qemu}", image = "{cluster.layout.lib}/guest"}}'
    site = cluster.write("bad.toml", f'[platform.bad]\ntee = "sev"\nemulated = true\n{settings}')
    report, checks = trial(cluster, "bad", f"--config={site}")
    assert checks["launch"]["status"] == "fail"
    assert report["console"][0] == "qemu: cannot read PATH"


def test_only_the_kernels_paths_are_left_in_a_report():
    text = "cannot open /dev/sev: see /srv/a lab/ann/x, /sys/kernel/mm and '/data/y'; 3/4"
    expected = "cannot open /dev/sev: see PATH, /sys/kernel/mm and 'PATH'; 3/4"
    assert redacted([text], {"image": "/srv/a lab/guest"}) == [expected]


def test_a_slow_teardown_needs_slurms_patience(cluster):
    table = "[platform.snp.qemu]"
    slow = edited(
        cluster.layout.site_file, lambda t: t.replace(table, f"{table}\nteardown_s_per_gib = 99")
    )
    assert "UnkillableStepTimeout" not in cluster.teesched("doctor").stdout
    with slow:
        advised = re.search(r"set (UnkillableStepTimeout=\d+)", cluster.teesched("doctor").stdout)
        with edited(cluster.layout.slurm_conf, lambda text: f"{text}{advised[1]}\n"):
            assert "UnkillableStepTimeout" not in cluster.teesched("doctor").stdout


@pytest.mark.parametrize(("hard", "mib"), [("8388608", 8), ("unlimited", None)])
def test_the_limit_on_locked_memory_is_slurmds(tmp_path, hard, mib):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/comm").write_text("slurmd\n")
    (tmp_path / "7/limits").write_text(f"Max locked memory         65536     {hard}     bytes\n")
    assert lockable_mib(tmp_path) == mib
