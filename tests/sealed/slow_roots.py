"""Roots beside the real Apptainer, and one that needs a user namespace."""

import os
import shutil
import subprocess

import pytest

from images import put
from sealing import busybox_root, upload

VM = True
ENVIRONMENT = """
export X_SEEN="${X_OWN:-unseen} ${TMPDIR:-unseen}" X_OWN=image X_EMPTY=
X_LOCAL=1
folders=(/opt/a /opt/b)
if [[ -n ${folders[1]} ]]; then source /opt/activate "${folders[1]}"; fi
declare -x X_LINES=$'one\\ntwo'
umask 027
cd /opt
"""
ACTIVATE = """
activate() { \\local prefix="$1"; \\export PATH="$prefix/bin:$PATH"; hash -r; }
eval "$(echo activate "$1")"
"""
SCRIPT = 'env | grep ^X_ | sort; echo "$X_LINES" $PATH $LD_LIBRARY_PATH; umask'


def output(cluster, laptop, script, *options):
    bundle = upload(cluster, laptop.seal(script, *options))
    assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
    return (laptop.unseal(bundle) / "stdout").read_text()


@pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH")
def test_the_variables_are_those_under_apptainer_exec(cluster, laptop, tmp_path):
    tree, sandbox, sif = busybox_root(laptop.new_name()), laptop.new_name(), laptop.new_name()
    scripts = {
        ".singularity.d/env/10-docker2singularity.sh": "export PATH=/opt/first:/bin",
        ".singularity.d/env/91-environment.sh": ENVIRONMENT,
        ".singularity.d/env/99-zz.sh": 'export X_LATE="$X_OWN" X_LAST=image',
    }
    put(tree, scripts | {"opt/activate": ACTIVATE})
    subprocess.run(["apptainer", "build", "--sandbox", sandbox, tree], check=True)
    subprocess.run(["apptainer", "build", sif, sandbox], check=True)
    own = ["--env=X_OWN=user", "--env=X_LAST=user"]
    # In its namespace, Apptainer cannot enter the folder of another user.
    copy = shutil.copytree(sandbox, tmp_path / "sandbox", symlinks=True)
    native = ["apptainer", "exec", "--userns", *own, copy, "sh", "-c", SCRIPT]
    expected = subprocess.check_output(native, text=True)
    assert "/opt/b/bin:/opt/first" in expected
    for root in (sandbox, sif):
        assert output(cluster, laptop, SCRIPT, f"--root={root}", *own) == expected


def test_a_directory_with_a_file_that_its_owner_cannot_read(cluster, laptop):
    tree, owner = busybox_root(laptop.new_name()), laptop.folder.stat()
    put(tree, {"etc/shadow": "closed"}, mode=0)
    os.chown(tree / "etc/shadow", owner.st_uid, owner.st_gid)
    assert output(cluster, laptop, "cat /etc/shadow", f"--root={tree}") == "closed"
