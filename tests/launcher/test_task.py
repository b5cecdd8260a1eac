"""What the launcher does around any back end, and the image that guests boot."""

import json
import os
import shutil
import subprocess

import pytest

from cluster import ROOT, TEESCHED


def test_enclave_sizes_fill_the_sites_words_and_not_the_jobs(launcher):
    script = 'echo $SIZE ${TEESCHED_ENCLAVE_MIB}M "$0"'
    job = launcher.run(*launcher.on("plain", "--mem=1500"), "sh", "-c", script, "{enclave_mib}")
    filled, variable, own = job.stdout.split()
    assert (filled, own) == (variable, b"{enclave_mib}")
    assert int(filled.rstrip(b"M")) >= 1500


def test_the_jobs_path_does_not_choose_its_launcher(launcher):
    (launcher.home / "env").symlink_to("/bin/false")
    job = launcher.run(*launcher.on("plain"), "/bin/true", env={"PATH": f"{launcher.home}:/bin"})
    assert job.returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--platform=sevv", "--", "true"], b"sev-snp"),
        (["run", "--platform=sev", "--", "no-such-program"], b"no-such-program: command not found"),
        (["task", "--order-fd=9", "--", "true"], b"no order on descriptor 9"),
    ],
)
def test_a_refusal_is_one_line_and_exits_78(launcher, words, message):
    job = launcher.run(launcher.program, *words, env={"SLURM_CONF": "/nonexistent/slurm.conf"})
    assert (job.returncode, job.stdout, job.stderr.count(b"\n")) == (78, b"", 1)
    assert job.stderr.startswith(b"teesched: ")
    assert message in job.stderr


def test_the_image_is_reproducible(tmp_path):
    built = json.loads((ROOT / "build/guest/image.json").read_text())
    kernel = next((ROOT / "build/kernel").glob(f"*/boot/vmlinuz-{built['kernel']}")).parents[1]
    command = [TEESCHED, "image", "build", "-o", tmp_path, "--kernel", kernel, "--json"]
    assert json.loads(subprocess.check_output(command)) == built


def test_a_dropped_driver_is_named_and_a_dropped_cipher_is_not_missed(tmp_path):
    built = json.loads((ROOT / "build/guest/image.json").read_text())
    assert built["drivers"] == ["base", "9p", "overlay", "network", "sev-snp", "tdx", "idle-poll"]
    kernel = next((ROOT / "build/kernel").glob(f"*/boot/vmlinuz-{built['kernel']}")).parents[1]
    absent = shutil.ignore_patterns("ghash*", "tdx-guest*", "gpu", "media", "sound", "wireless")
    shutil.copytree(
        kernel, tmp_path / "kernel", symlinks=True, ignore=absent, copy_function=os.symlink
    )
    command = [TEESCHED, "image", "build", "-o", tmp_path / "out", "--kernel", tmp_path / "kernel"]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    assert set(built["drivers"]) - set(json.loads(done.stdout)["drivers"]) == {"tdx"}
    assert "has no tdx driver, so TDX receipts will hold no quote" in done.stderr


def test_a_directory_without_a_kernel_is_refused(tmp_path):
    command = [TEESCHED, "image", "build", "-o", tmp_path / "out", "--kernel", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "holds no kernel" in done.stderr
