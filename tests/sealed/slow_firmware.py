"""Building the firmware again, elsewhere. `make test-sealed` runs this."""

import os
import shutil
import subprocess

from cluster import ROOT


def test_a_build_in_another_directory_gives_the_same_bytes(tmp_path):
    source = shutil.copytree(ROOT / "image/firmware", tmp_path / "a longer name/firmware")
    (scratch := tmp_path / "another/depth/of/folders").mkdir(parents=True)
    env = os.environ | {"TMPDIR": str(scratch), "TZ": "Pacific/Auckland"}
    again = tmp_path / "again.fd"
    subprocess.run(
        [source / "build.sh", ROOT / "build/edk2", again], env=env, check=True, umask=0o77
    )
    assert again.read_bytes() == (ROOT / "build/teesched-firmware.fd").read_bytes()


def test_another_source_is_refused(tmp_path):
    (tmp_path / "edk2_2025.02.orig.tar.xz").write_text("another")
    argv = [ROOT / "image/firmware/build.sh", tmp_path, tmp_path / "never.fd"]
    assert "missing or altered" in subprocess.run(argv, capture_output=True, text=True).stderr
    assert not (tmp_path / "never.fd").exists()
