import pytest

from teesched.cli import main


@pytest.fixture(autouse=True)
def reference_site(monkeypatch, tmp_path):
    """Keep this machine's site file and promoted model out of the tests."""
    monkeypatch.delenv("TEESCHED_CONFIG", raising=False)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capfd):
    """Run a command, check its exit code, and return its stdout, or its stderr if it failed."""

    def run(*words, code=0):
        found = main([str(word) for word in words])
        out, err = capfd.readouterr()
        assert found == code, err
        return err if code else out

    return run
