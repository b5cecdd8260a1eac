"""Jobs under Gramine's library OS, without the enclave."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from cluster import TEESCHED

DIRECT = shutil.which("gramine-direct")
pytestmark = pytest.mark.skipif(not DIRECT, reason="gramine-direct is not on PATH")

BIN = Path(DIRECT or "").parent
SITE = f"""
[platform.direct]
tee = "sgx2"
emulated = true
edmm = true
gramine.bin_dir = "{BIN}"
"""
TAG = ["--tee=enclave", "--tee-platform=direct", "--mem=500M"]
AWKWARD = [b'it\'s "quoted"', b"a\nb\r\n", b"{{ 7*7 }} {% raw %}", b'"""\\', b"", b"--"]
EXAMPLES = Path("/usr/share/doc/bowtie2/examples")


def command(folder, *argv, site=SITE):
    (folder / "site.toml").write_text(site)
    return [TEESCHED, "launch", f"--config={folder}/site.toml", "--platform=direct", *argv]


def launch(folder, *argv, site=SITE, **options):
    argv = command(folder, *argv, site=site)
    return subprocess.run(argv, cwd=folder, capture_output=True, **options)


@pytest.mark.parametrize("edmm", ["true", "false"])
def test_the_manifest_passes_gramines_schema_check(edmm, tmp_path):
    site = SITE.replace("edmm = true", f"edmm = {edmm}")
    made = launch(tmp_path, "--dry-run", "--", "true", *AWKWARD, site=site, check=True).stdout
    assert subprocess.run([BIN / "gramine-manifest-check"], input=made).returncode == 0


@pytest.mark.parametrize("extra", [b"utf-8 \xc3\xa9", b"latin-1 \xe9", b"'''", b"\x1b\x7f"])
def test_arguments_variables_and_paths_arrive_unchanged(extra, tmp_path):
    words = [*AWKWARD, extra]
    work = tmp_path / os.fsdecode(b"".join(words))
    work.mkdir()
    printed = launch(work, "--", "printf", r"%s\0", *words).stdout
    assert printed.split(b"\0")[:-1] == words
    assert launch(work, "--", "pwd").stdout == bytes(work) + b"\n"
    env = {b'v."%d"' % index: word for index, word in enumerate(words)}
    seen = launch(work, "--", "/usr/bin/env", "-0", env=env).stdout.split(b"\0")
    assert {name + b"=" + value for name, value in env.items()} <= set(seen)


def test_the_documented_ways_to_share_a_file_lose_nothing(tmp_path):
    script = """
        { echo a; seq 2; echo b; } | cat > log
        echo c | cat >> log; seq 2 >> log; echo d | cat >> log
        : > late; seq 2 > late; /usr/bin/test -s late
    """
    assert launch(tmp_path, "--", "bash", "-c", script).returncode == 0
    assert (tmp_path / "log").read_text().split() == list("a12bc12d")


def test_streams_umask_and_exit_code_are_the_jobs_own(tmp_path):
    script = "cat; seq 30000 >&2; umask; exit 3"
    run = launch(tmp_path, "--", "sh", "-c", script, input=b"in\n", umask=0o027)
    assert (run.returncode, run.stdout) == (3, b"in\n0027\n")
    assert run.stderr == subprocess.check_output(["seq", "30000"])


def test_sigterm_gets_in_and_sigusr1_does_not_kill(tmp_path):
    script = "trap 'exit 7' TERM; echo ready; while :; do :; done"
    argv = command(tmp_path, "--", "sh", "-c", script)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGUSR1)
        warning = job.stderr.readline()
        job.terminate()
        assert job.wait() == 7
    assert b"cannot enter an enclave" in warning


def test_a_trusted_file_that_changes_is_refused(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/kept").write_text("kept\n")
    (tmp_path / "tools/edited").write_text("before\n")
    site = f'{SITE}gramine.trusted_paths = ["{tmp_path}/tools"]'
    script = "echo ready; read go; cat tools/kept tools/edited"
    argv = command(tmp_path, "--", "sh", "-c", script, site=site)
    with subprocess.Popen(argv, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        (tmp_path / "tools/edited").write_text("after!\n")
        assert job.communicate(b"\n")[0] == b"kept\n"


def test_gramines_c_library_covers_the_hosts(tmp_path):
    """A marked copy of the host's library stands in for the patched one."""
    runner = Path(DIRECT).read_text()
    pal = re.search("HOST_PAL_PATH=(.*)", runner)[1]
    (tmp_path / "gramine-direct").write_text(runner.replace(f"={pal}\n", f"={tmp_path}/direct\n"))
    (tmp_path / "gramine-direct").chmod(0o755)
    (tmp_path / "libsysdb.so").symlink_to(Path(pal).parent / "libsysdb.so")
    (tmp_path / "runtime/glibc").mkdir(parents=True)
    libc = re.search(r"/\S*/libc\.so\.6", Path("/proc/self/maps").read_text())[0]
    (tmp_path / "runtime/glibc/libc.so.6").write_bytes(Path(libc).read_bytes() + b"mark")
    site = SITE.replace(str(BIN), str(tmp_path))
    assert launch(tmp_path, "--", "tail", "-c4", libc, site=site).stdout == b"mark"


def test_a_pipeline_runs_through_sbatch_from_a_script_that_it_cannot_change(cluster):
    script = """#!/bin/bash
        seq 12 | sort -rn | head -2 | awk -v name="$1" '{ print name, $1 }'
        test -d /dev/attestation && echo "$TEESCHED_PLATFORM"
        perl -e 'chmod 0700, $ARGV[0]; open(F, ">>", $ARGV[0]) or exit 5' "$0"
    """
    options = ["--export=NONE", "--error=err"]
    job = cluster.batch(*TAG, *options, cluster.write("job.sh", script), "{{ x }}")
    assert (job.output, job.exit_code) == ("{{ x }} 12\n{{ x }} 11\ndirect\n", 5)
    assert "trusted file" in (cluster.work / "err").read_text()


def test_bowtie2_aligns_as_it_does_natively(cluster):
    reference = EXAMPLES / "reference/lambda_virus.fa.gz"
    cluster.run("sh", "-c", f"zcat {reference} > ref.fa && bowtie2-build -q ref.fa ref")
    align = f"bowtie2 -p 2 --reorder --no-hd -u 500 -x ref -U {EXAMPLES}/reads/reads_1.fq.gz -S"
    cluster.run("sh", "-c", f"{align} native.sam")
    job = cluster.batch(*TAG, "-c2", "--wrap", f"{align} enclave.sam")
    assert job.state == "COMPLETED"
    assert "overall alignment rate" in job.output
    assert (cluster.work / "enclave.sam").read_text() == (cluster.work / "native.sam").read_text()
