"""teesched-client in a fresh Debian tree, with neither Slurm nor Python. It needs root."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from cluster import USER
from sealing import HEADER, Laptop, upload

VM = True
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def tree(tmp_path_factory, debs):
    assert os.geteuid() == 0, "a Debian tree needs root; run `sudo make test-packages`"
    folder = tmp_path_factory.mktemp("debian") / "tree"
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    client = Path(shutil.copy(debs["teesched-client"], folder.parent))
    install = [
        f"--customize-hook=upload {client} /client.deb",
        '--customize-hook=chroot "$1" apt-get install -y --no-install-recommends /client.deb',
    ]
    subprocess.run(["mmdebstrap", "--variant=apt", *install, suite, folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def laptop(tree, module_cluster):
    """An ordinary user of the tree. The cluster reaches their broker on loopback."""
    made = Laptop(module_cluster)
    home = tree / made.folder.relative_to("/")
    home.mkdir(parents=True)
    # Its own mounts, which end with each command.
    enter = f"""mount --bind {made.folder} {home} && mount --rbind /dev {tree}/dev &&
        mount --rbind /proc {tree}/proc && exec /usr/sbin/chroot \
        --userspec={USER.pw_uid}:{USER.pw_gid} {tree} env --chdir={made.folder} "$@"
    """
    made.entry = [*module_cluster.sandbox.entry(), "unshare", "--mount", "sh", "-c", enter, "-"]
    made.program = ["teesched"]
    with made.scratch:
        yield made


def test_the_tree_has_nothing_of_a_cluster(tree):
    query = ["dpkg-query", f"--admindir={tree}/var/lib/dpkg", "--show"]
    installed = subprocess.check_output(query, text=True)
    assert "teesched-client" in installed
    assert [name for name in ("slurm", "munge", "python") if name in installed] == []


def test_it_seals_a_job_serves_its_key_and_unseals_the_result(cluster, laptop):
    laptop.write("text", "secret")
    with laptop.broker() as laptop.url:
        bundle = laptop.seal("tr a-z A-Z </input/text >/output/upper; exit 3", "--input", "text")
        copy = upload(cluster, bundle)
        assert cluster.batch(copy / "job.sbatch").state == "FAILED"
        real = laptop.seal("true", emulated=False)
    assert (real / "firmware.fd").read_bytes().startswith(b"teesched table 1")
    for name in ("result.age", "result.json"):
        laptop.write(bundle / name, (copy / name).read_bytes())
    assert (laptop.unseal(bundle, code=3) / "output/upper").read_text() == "SECRET"


def test_a_trial_needs_only_qemu(laptop):
    laptop.write("job.sh", HEADER)
    said = laptop.teesched("seal", "job.sh", "--root=root", "--try", "-o", "tried", code=1)
    assert "qemu-system-x86_64" in said


def test_a_command_that_it_lacks_names_its_package(laptop):
    assert "the package teesched has it" in laptop.teesched("predict", code=1)
    assert "the package teesched-node has it" in laptop.teesched("profile", code=1)
    assert "not a receipt" in laptop.teesched("verify", laptop.write("job.sh", HEADER), code=1)
