"""Files that release 0.1.0 wrote still open. upgrade.py tries that release itself."""

import gzip
import json
import subprocess
import time
from pathlib import Path

import pytest

from cluster import ROOT, TEESCHED

DATA = Path(__file__).parent / "data/0.1.0"
SITE = """
state_dir = "."

[platform.sev]
tee = "sev"
emulated = true

[platform.snp]
tee = "sev-snp"
emulated = true
"""


@pytest.fixture
def predict(tmp_path):
    (tmp_path / "teesched.toml").write_text(SITE)

    def run(*options):
        argv = [TEESCHED, "predict", "--json", "--config", tmp_path / "teesched.toml"]
        said = subprocess.check_output([*argv, "--mem=1G", "--time=60", *options])
        return {platform["name"]: platform for platform in json.loads(said)["platforms"]}

    return run


def test_a_trained_model_of_version_2(predict, tmp_path):
    """In its rows, `sev` took 1.5 times as long."""
    assert predict()["sev"]["slowdown"] < 1.3
    (tmp_path / "model.json").write_bytes(gzip.decompress((DATA / "model.json.gz").read_bytes()))
    assert predict()["sev"]["slowdown"] == pytest.approx(1.5, rel=0.1)


def test_a_snapshot_of_version_1(predict, tmp_path):
    """Two jobs of ten hours each wanted all of `sev`'s one node."""
    sample = json.loads((DATA / "load.json").read_text())
    (tmp_path / "load.json").write_text(json.dumps(sample | {"time": time.time()}))
    found = predict()
    assert found["sev"]["wait_s"] == pytest.approx(20 * 3600, rel=0.01)
    assert found["snp"]["wait_s"] == 0


def test_a_job_sbatch_of_version_1(predict):
    """Its header gives 3 MiB of root and inputs, which add to a sealed job's start-up."""
    plain, sealed = predict(), predict("--bundle", ROOT / "tests/sealed/data/bundle-1")
    assert [name for name, platform in sealed.items() if platform["eligible"]] == ["snp"]
    assert 2 < sealed["snp"]["startup_s"] - plain["snp"]["startup_s"] < 3
