"""Manifests, and the steps around gramine-sgx. Neither Gramine nor SGX is needed.

Scripts stand in for the SGX tools, so these tests cover the launcher's side alone.
"""

import hashlib
import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from cluster import ROOT, TEESCHED, wait_for
from evidence import sgx_quote
from teesched import predict
from teesched.system import native

AWKWARD = ['it\'s "quoted"', "a\nb\r\n", "{{ 7*7 }} {% raw %}", '"""\\u0041 é', "", "--"]
RECEIPT = json.loads((ROOT / "tests/receipts/data/receipt-1.json").read_text())


def launch(folder, *argv, site="", env=None):
    (folder / "site.toml").write_text(f'[platform.p]\ntee = "sgx2"\n{site}')
    argv = [TEESCHED, "launch", "--config=site.toml", "--platform=p", *argv]
    env = {"PATH": "/usr/bin:/bin"} | (env or {})
    return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)


def manifest(folder, *argv, **options):
    run = launch(folder, "--dry-run", *argv, **options)
    assert run.returncode == 0, run.stderr
    return tomllib.loads(run.stdout)


def stand_in(folder, runner):
    """Installs the tools, with `runner` as the body of gramine-sgx. Returns the site's setting."""
    tools = {
        "gramine-sgx-gen-private-key": 'touch "$1"',
        "gramine-sgx-sign": 'test -f "$6" && cp "$2" "$4" && printf %01808d 0 > job.sig',
        "gramine-sgx": f"HOST_PAL_PATH={folder}/lib/sgx\n{runner}",
    }
    (folder / "lib").mkdir()
    for name, body in tools.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return f'gramine.bin_dir = "{folder}"\n'


def task(folder):
    """Runs a task on SGX as the node's plugin would, and returns its receipt's path."""
    platform = {"name": "p", "tee": "sgx2", "gramine": {"bin_dir": str(folder)}}
    order = {"decision": RECEIPT["decision"] | {"emulated": False}, "platform": platform}
    order |= {"job_id": 7, "step_id": 0, "task": 1, "tasks": 2, "cpus": 1, "mem_mib": 9}
    order |= {"meets": [], "slurm_conf": "", "has_tmpdir": False, "joins": False}
    (folder / "order").write_text(json.dumps(order | {"devices": {}}))
    with (folder / "order").open() as file:
        fd = file.fileno()
        argv = [native.find("teesched-launch"), "task", f"--order-fd={fd}", "--", "/bin/true"]
        subprocess.run(argv, pass_fds=[fd], env={"XDG_DATA_HOME": str(folder)})
    return folder / "teesched/receipts/sandbox-7.0.1.json"


def test_sizes_come_from_the_profile_and_debugging_is_off(tmp_path):
    profile = {"peak_resident_mib": 50, "peak_process_virtual_mib": 5000, "peak_threads": 40}
    (tmp_path / "p.json").write_text(json.dumps({"format": 1} | profile))
    sgx = manifest(tmp_path, "--profile=p.json", "--cpus=2", "--", "true")["sgx"]
    assert (sgx["enclave_size"], sgx["max_threads"]) == ("8192M", 49)
    assert (sgx["debug"], sgx["edmm_enable"]) == (False, False)
    assert manifest(tmp_path, "--", "true", site="edmm = true")["sgx"]["edmm_enable"]


def test_an_enclave_stays_within_gramines_limits_or_is_refused(tmp_path):
    sgx = manifest(tmp_path, "--mem=255G", "--cpus=4000", "--", "true", site="edmm = true")["sgx"]
    assert (sgx["enclave_size"], sgx["max_threads"]) == (f"{1 << 20}M", 4096)
    run = launch(tmp_path, "--dry-run", "--mem=1100G", "--", "true", site="edmm = true")
    assert (run.returncode, "over the limit of 1024 GiB" in run.stderr) == (78, True)
    (sgx2,) = predict(mem="1100G", platform="p", config=tmp_path / "site.toml").platforms
    assert sgx2.reasons == ["needs an enclave of 2048 GiB, over its runtime's limit of 1024 GiB"]


def test_sgx2_passes_memory_faults_on_without_edmm(tmp_path):
    assert manifest(tmp_path, "--", "true")["sgx"]["use_exinfo"]


def test_gramine_passes_through_no_directory_of_the_node(tmp_path):
    """Under SGX it must be able to list each one that it passes, and /home often has mode 711."""
    (tmp_path / "tools/bin").mkdir(parents=True)
    site = f'gramine.trusted_paths = ["{tmp_path}/tools/bin", "{tmp_path}/tools"]'
    made = manifest(tmp_path, "--", "true", site=site)["fs"]
    assert (made["root"]["uri"], made["start_dir"]) == ("file:.", "/")
    launcher = str(native.find("teesched-launch").resolve())
    assert {m["path"] for m in made["mounts"]} == {"/shared-links", f"{tmp_path}/tools", launcher}


def test_a_site_file_that_sets_patched_libc_still_opens(tmp_path):
    with_it = manifest(tmp_path, "--", "true", site="gramine.patched_libc = false")
    assert with_it == manifest(tmp_path, "--", "true")


def test_a_jobs_text_stays_text(tmp_path):
    env = {f'v."{index}" {{{{': value for index, value in enumerate(AWKWARD)}
    made = manifest(tmp_path, "--", "true", *AWKWARD, env=env)
    assert made["loader"]["argv"][-len(AWKWARD) :] == AWKWARD
    assert made["loader"]["env"].items() >= env.items()


def test_trusted_paths_are_hashed_and_under_no_allowed_uri(tmp_path):
    (tmp_path / "tools/bin").mkdir(parents=True)
    (tmp_path / "tools/bin/tool").write_text("content")
    sgx = manifest(tmp_path, "--", "true", site=f'gramine.trusted_paths = ["{tmp_path}/tools"]')[
        "sgx"
    ]
    assert hashlib.sha256(b"content").hexdigest() in [f["sha256"] for f in sgx["trusted_files"]]
    assert not any(f["uri"].startswith(tuple(sgx["allowed_files"])) for f in sgx["trusted_files"])


def test_a_real_platform_never_falls_back_to_gramine_direct(tmp_path):
    site = stand_in(tmp_path, f"touch {tmp_path}/ran")
    (tmp_path / "gramine-sgx").rename(tmp_path / "gramine-direct")
    run = launch(tmp_path, "--", "true", site=site)
    assert run.returncode == 78
    assert "gramine-sgx was not found" in run.stderr
    assert not (tmp_path / "ran").exists()


def test_the_enclave_is_signed_and_its_key_and_files_removed(tmp_path):
    site = stand_in(tmp_path, "pwd; ls; env; touch out/quote")
    run = launch(tmp_path, "--", "true", site=site, env={"GDB": "1"})
    stage, *seen = run.stdout.splitlines()
    assert run.returncode == 0
    assert {"job.manifest.sgx", "job.sig"} <= set(seen)
    assert not {"key.pem", "GDB=1"} & set(seen)
    assert not Path(stage).exists()


def test_the_next_launch_removes_what_a_killed_one_left(tmp_path):
    runner = f"pwd; mkdir {tmp_path}/once && kill -KILL $PPID; touch out/quote"
    site = stand_in(tmp_path, runner)
    killed = launch(tmp_path, "--", "true", site=site)
    assert killed.returncode == -9
    left = Path(killed.stdout.strip())
    # Another test's launch may hold the lock for a moment.
    wait_for(lambda: launch(tmp_path, "--", "true", site=site).stdout and not left.exists(), 20)


@pytest.mark.parametrize(
    ("started", "log", "remedy"),
    [
        (True, "error: There are no available TCS pages left for a new thread.", "--cpus-per-task"),
        (True, "[P1:T1:a] error: Out-of-memory in library OS", "2048 MiB (sgx.enclave_size)"),
        (True, "error: Host injected malicious signal 2", "memory fault"),
        (True, "error: a memory fault with no faulting address reported by SGX.", "only an sgx2"),
        (True, "", "if the job ran out of memory"),
        (False, "error: Cannot open /dev/sgx_enclave (EACCES).", "let users open"),
        (False, "error: Cannot connect to AESM service", "attestation = false"),
    ],
)
def test_a_known_failure_names_the_setting_to_change(started, log, remedy, tmp_path):
    site = stand_in(tmp_path, f"echo '{log}' >&2; {'touch out/quote;' * started} exit 1")
    run = launch(tmp_path, "--", "true", site=site)
    assert run.returncode == (1 if started else 78)
    assert remedy in run.stderr


@pytest.mark.parametrize(
    ("log", "remedy"),
    [
        ("Emulating a raw syscall instruction.", "use an unpacked build"),
        ("error: closing dev host fd 9 failed: Quota exceeded", "check the disk and your quota"),
    ],
)
def test_what_gramine_only_logs_fails_the_job(log, remedy, tmp_path):
    site = stand_in(tmp_path, f"touch out/quote; echo '{log}' >&2")
    run = launch(tmp_path, "--", "true", site=site)
    assert (run.returncode, remedy in run.stderr) == (78, True)


def test_a_failed_launch_leaves_a_receipt(tmp_path):
    receipt = json.loads(task(tmp_path).read_text())
    assert receipt["exit_code"] == 78
    assert "gramine-sgx was not found" in receipt["failure"]


def test_the_quote_is_asked_for_over_the_documented_binding(tmp_path):
    stand_in(tmp_path, f"cp job.manifest {tmp_path}; printf quote > out/quote")
    receipt = json.loads(task(tmp_path).read_text().replace(".0,", ","))
    made = tomllib.loads((tmp_path / "job.manifest").read_text())
    bound = [receipt[key] for key in ("decision", "job_id", "step_id", "task")]
    text = "teesched receipt 1\n" + json.dumps(bound, sort_keys=True, separators=(",", ":"))
    assert f"--report-data={hashlib.sha512(text.encode()).hexdigest()}" in made["loader"]["argv"]
    assert made["sgx"]["remote_attestation"] == "dcap"
    assert receipt["evidence"] == {"report": b"quote".hex()}
    assert receipt["settings"]["measurement"] == "30" * 32


def test_verify_expects_the_report_data_that_the_launcher_asks_for(tmp_path):
    placeholder = b"?" * 64
    (tmp_path / "quote").write_bytes(sgx_quote(placeholder))
    stand_in(tmp_path, f"cp job.manifest {tmp_path}; cp {tmp_path}/quote out/quote")
    path = task(tmp_path)
    asked = (tmp_path / "job.manifest").read_text().partition("--report-data=")[2][:128]
    path.write_text(path.read_text().replace(placeholder.hex(), asked))
    argv = [TEESCHED, "verify", "--json", path]
    checks = json.loads(subprocess.run(argv, capture_output=True).stdout)["results"][0]["checks"]
    statuses = {check["name"]: check["status"] for check in checks}
    assert statuses == {"signature": "failed", "debug": "passed", "binding": "passed"}


@pytest.mark.parametrize(
    ("name", "sized"), [("occlum", 'user_space_size = "2048MB"'), ("scone", "SCONE_HEAP=2048M")]
)
def test_the_worked_platforms_get_the_sizes_and_run_nothing_unprotected(name, sized, tmp_path):
    argv = [TEESCHED, "launch", f"--config={ROOT}/etc/{name}.toml", f"--platform={name}"]
    assert sized in subprocess.check_output([*argv, "--dry-run", "--", "true"], text=True)
    env = os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.run([*argv, "--", "touch", tmp_path / "ran"], env=env).returncode == 78
    assert not list(tmp_path.iterdir())
