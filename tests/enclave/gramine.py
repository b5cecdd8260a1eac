"""What only Gramine itself can show. `make test-enclaves` runs these."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

import enclaves
from cluster import wait_for

BIN = enclaves.gramine_folder()
SITE = enclaves.SITE.format(BIN)
TAG = ["--tee=enclave", "--tee-platform=direct", "--mem=500M"]
AWKWARD = [b'it\'s "quoted"', b"a\nb\r\n", b"{{ 7*7 }} {% raw %}", b'"""\\', b"", b"--"]
EXAMPLES = Path("/usr/share/doc/bowtie2/examples")


@pytest.mark.parametrize("edmm", ["true", "false"])
def test_the_manifest_passes_gramines_schema_check(enclave, edmm):
    enclave.config.write_text(SITE.replace("edmm = true", f"edmm = {edmm}"))
    made = enclave.native(*enclave.launch[:-1], "--dry-run", "--", "true", *AWKWARD).stdout
    assert b"loader.argv" in made
    assert subprocess.run([BIN / "gramine-manifest-check"], input=made).returncode == 0


def test_a_trusted_file_that_changes_is_refused(enclave):
    tools = enclave.work / "tools"
    tools.mkdir()
    (tools / "linked").symlink_to("../elsewhere")
    for name in "kept", "edited", "linked":
        (tools / name).write_text("one\ntwo\n")
    enclave.config.write_text(f'{SITE}gramine.trusted_paths = ["{tools}"]')
    script = "echo ready; read go; cd tools; { head -n1; cat; } < kept; cat edited linked added"
    with enclave.start(*enclave.launch, "sh", "-c", script) as job:
        job.stdout.readline()
        for name in "edited", "linked", "added":
            (tools / name).write_text("changed\n")
        assert (job.communicate(b"\n")[0], job.returncode) == (b"one\ntwo\n", 1)


def test_a_system_call_from_generated_code_stops_the_job(enclave):
    code = """if True:
        import ctypes, mmap
        page = mmap.mmap(-1, 8, mmap.MAP_PRIVATE, 7)
        page.write(bytes.fromhex("b827000000 0f05 c3"))
        ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
    """
    run = enclave.run("python3", "-c", code)
    (line,) = run.stderr.decode().splitlines()
    assert (run.returncode, "/usr/bin/python3" in line, "generated code" in line) == (
        78,
        True,
        True,
    )


def test_a_fork_that_gramine_cannot_make_stops_the_job(enclave):
    code = "import mmap, os; kept = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE, 0); os.system('true')"
    run = enclave.run("python3", "-c", code)
    assert (run.returncode, b"could not fork" in run.stderr) == (78, True)


def test_a_groups_signal_spares_the_clean_up_that_it_sets_off(enclave):
    """Under Gramine, the first member is dead long before the last one has the signal."""
    group = """
        sleep 20 > first &
        for i in {1..15}; do sleep 20 & done
        (trap : TERM; exec < first; echo > ready; read x; /bin/true; echo $? > status) &
        wait
    """
    script = f"setsid bash -c '{group}' & read x < ready; kill -- -$!; cat status; wait"
    runs = enclave.both(script, "mkfifo first ready status")
    assert [run["stdout"] for run in runs] == [b"0\n", b"0\n"]


def test_members_may_exit_while_their_group_is_signalled(enclave):
    script = "(for i in {1..150}; do (:); done; : > done) & until [ -e done ]; do kill -0 0; done"
    run = enclave.run("bash", "-c", f"{script}; wait")
    assert (run.returncode, run.stderr) == (0, b"")


def test_a_member_that_does_not_answer_a_signal_stops_the_job(enclave):
    script = "sleep 99 & sleep 1; echo ready; read go; kill -0 0; echo went on"
    with enclave.start(*enclave.launch, "bash", "-c", script) as job:
        job.stdout.readline()
        gramines = ["pgrep", "--session", str(job.pid), "--newest", "--full", "libpal"]
        member = int(subprocess.check_output(gramines))
        os.kill(member, signal.SIGSTOP)
        # Its threads stop one by one, and any of them might still answer.
        threads = list(Path(f"/proc/{member}/task").glob("*/status"))
        wait_for(lambda: all("T (stopped)" in status.read_text() for status in threads))
        out, err = job.communicate(b"\n")
    assert (job.returncode, out, b"did not answer a signal" in err) == (78, b"", True)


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


def test_slurms_commands_stop_the_job(cluster):
    job = cluster.batch(*TAG, "--wrap", "srun true; echo went on")
    assert (job.state, job.exit_code, "went on" in job.output) == ("FAILED", 78, False)
    assert "/usr/bin/srun needs the node's socket" in job.output


def test_bowtie2_aligns_as_it_does_natively(cluster):
    reference = EXAMPLES / "reference/lambda_virus.fa.gz"
    cluster.run("sh", "-c", f"zcat {reference} > ref.fa && bowtie2-build -q ref.fa ref")
    align = f"bowtie2 -p 2 --reorder --no-hd -u 500 -x ref -U {EXAMPLES}/reads/reads_1.fq.gz -S"
    cluster.run("sh", "-c", f"{align} native.sam")
    job = cluster.batch(*TAG, "-c2", "--wrap", f"{align} enclave.sam")
    assert job.state == "COMPLETED"
    assert "overall alignment rate" in job.output
    assert (cluster.work / "enclave.sam").read_text() == (cluster.work / "native.sam").read_text()
