"""The two plugins, as Slurm loads them."""

import subprocess

import pytest

from cluster import ROOT


@pytest.mark.parametrize("plugin", ["spank_tee.so", "job_submit_tee.so"])
def test_plugins_export_only_slurms_symbols(plugin):
    names = subprocess.check_output(
        ["nm", "-D", "--defined-only", "--format=just-symbols", ROOT / "build" / plugin], text=True
    ).split()
    assert "plugin_version" in names
    slurms = (
        "plugin_",
        "slurm_spank_",
        "spank_plugin_version",
        "job_submit",
        "job_modify",
        "init",
        "fini",
    )
    assert [name for name in names if not name.startswith(slurms)] == []
