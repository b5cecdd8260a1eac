"""teesched-guests in a fresh Debian tree: it brings slurmctld, but no controller. It needs root."""

import os
import platform
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.timeout(1200)

DROP_INS = "etc/systemd/system/slurmctld.service.d"
# Starts nothing, and notes the conditions under which systemd would have started slurmctld.
POLICY = f"""#!/bin/sh
case "$*" in *slurmctld*start*) cat /{DROP_INS}/* >/asked ;; esac
exit 101
"""


@pytest.fixture
def tree(tmp_path, debs):
    assert os.geteuid() == 0, "a Debian tree needs root; run `sudo make test-packages`"
    folder, suite = tmp_path / "tree", platform.freedesktop_os_release()["VERSION_CODENAME"]
    subprocess.run(["mmdebstrap", "--variant=apt", "--skip=cleanup/apt", suite, folder], check=True)
    for name, deb in debs.items():
        shutil.copy(deb, folder / f"{name.removeprefix('teesched-')}.deb")
    (folder / "usr/sbin/policy-rc.d").write_text(POLICY)
    (folder / "usr/sbin/policy-rc.d").chmod(0o755)
    yield folder
    shutil.rmtree(folder)


def test_slurmctld_is_kept_from_starting_only_where_it_came_with_the_package(tree):
    def apt(*words):
        argv = ["chroot", tree, "apt-get", "-y", "--no-install-recommends", *words]
        subprocess.run(argv, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
        return [path.name for path in (tree / DROP_INS).glob("*")]

    assert apt("install", "/node.deb", "/client.deb", "/guests.deb") == ["teesched-guests.conf"]
    plugin = "usr/lib/teesched/job_submit_tee.so"
    assert f"[Unit]\nConditionPathExists=/{plugin}\n" in (tree / "asked").read_text()
    assert not (tree / plugin).exists()
    for program in ("sbin/slurmctld", "sbin/slurmd", "sbin/munged", "bin/srun", "bin/salloc"):
        subprocess.run(["chroot", tree, "test", "-x", f"/usr/{program}"], check=True)
    assert apt("install", "--reinstall", "/guests.deb") == ["teesched-guests.conf"]
    assert apt("remove", "teesched-guests") == ["teesched-guests.conf"]

    kept = (tree / DROP_INS / "teesched-guests.conf").read_text()
    assert apt("purge", "teesched-guests") == []
    # Now slurmctld was here first, as on a controller.
    assert apt("install", "/guests.deb") == []

    (tree / DROP_INS).mkdir()
    (tree / DROP_INS / "teesched-guests.conf").write_text(kept)
    assert apt("install", "/controller.deb") == []
    assert (tree / plugin).exists()
