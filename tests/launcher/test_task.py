"""What the launcher does around any back end."""

import pytest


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
