import subprocess

import pytest

from cluster import ROOT


def built(script, folder):
    for part in ("client", "cluster"):
        subprocess.run([ROOT / "packaging" / script, folder, part], check=True)
    return folder.iterdir()


@pytest.fixture(scope="session")
def debs(tmp_path_factory):
    return {deb.name.split("_")[0]: deb for deb in built("deb.sh", tmp_path_factory.mktemp("debs"))}


@pytest.fixture(scope="session")
def rpms(tmp_path_factory):
    made = built("rpm.sh", tmp_path_factory.mktemp("rpms"))
    return {rpm.name.rsplit("-", 2)[0]: rpm for rpm in made}
