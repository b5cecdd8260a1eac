import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import TEESCHED
from teesched import _core
from teesched.registry.versions import Registry, shipped

SAMPLE = Path(__file__).parent / "data" / "registry-1"
ADD = """
import json
from teesched.registry.versions import Registry, shipped
from teesched.site import load_site
Registry(load_site()).add(shipped().text, {"trained_s": 9}, {})
"""


@pytest.fixture
def versions(site):
    """The names of three versions that differ only in their provenance."""
    model = json.loads(shipped().text)
    return [
        Registry(site)
        .add(json.dumps(model | {"provenance": {"number": n}}), {"trained_s": n}, {})
        .name
        for n in range(3)
    ]


def live(site):
    return _core.Model(site.model_path.read_text()).version


def test_rollback_retraces_the_promotions(site, versions, teesched):
    a, b, _ = versions
    for name in (a, b, a):
        teesched("model", "promote", "--force", name)
    assert teesched("model", "list", "--json")["live"] == live(site) == a
    for expected in (b, a):
        teesched("model", "rollback")
        assert live(site) == expected
    teesched("model", "rollback")
    assert site.model_path.read_text() == shipped().text
    assert "none came before it" in teesched("model", "rollback", fails=True)


def test_a_version_is_named_by_its_start_or_is_the_latest(site, versions, teesched):
    teesched("model", "promote", "--force")
    assert live(site) == versions[2]
    teesched("model", "promote", "--force", versions[0].removeprefix("site-")[:6])
    assert live(site) == versions[0]
    assert "several versions" in teesched("model", "show", "site-", fails=True)
    assert "no version '../x'" in teesched("model", "show", "../x", fails=True)


@pytest.mark.parametrize("umask", [0o077, 0o000])
def test_slurmctld_can_read_and_trust_the_live_model(site, teesched, umask):
    before = os.umask(umask)
    try:
        teesched("model", "promote", "shipped")
    finally:
        os.umask(before)
    assert site.model_path.stat().st_mode & 0o777 == 0o644
    assert site.state_dir.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b'{"format\xff'), Path.unlink])
def test_rollback_restores_a_damaged_live_model(site, versions, teesched, damage):
    for name in versions[:2]:
        teesched("model", "promote", "--force", name)
    damage(site.model_path)
    assert "teesched model rollback" in Registry(site).damage()
    teesched("model", "rollback")
    assert live(site) == versions[1]


def test_a_damaged_version_never_goes_live(site, versions, teesched):
    for name in versions:
        teesched("model", "promote", "--force", name)
    with (site.state_dir / "models" / versions[1] / "model.json").open("a") as file:
        file.write(" ")
    assert "has changed" in teesched("model", "promote", "--force", versions[1], fails=True)
    teesched("model", "rollback")
    assert live(site) == versions[0]


def test_a_model_put_in_place_by_hand_can_be_rolled_back_to(site, versions, teesched):
    by_hand = json.dumps(json.loads(shipped().text) | {"version": "ours"})
    site.model_path.write_text(by_hand)
    teesched("model", "promote", "--force")
    teesched("model", "rollback")
    assert site.model_path.read_text() == by_hand


@pytest.mark.parametrize("action", [["promote", "--force"], ["rollback"]])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(
    site, versions, teesched, kill_at_every_step, action
):
    def reset():
        (site.state_dir / "models" / "history.json").unlink(missing_ok=True)
        site.model_path.unlink(missing_ok=True)
        for name in versions[:2]:
            teesched("model", "promote", "--force", name)

    seen = set()
    for _ in kill_at_every_step(TEESCHED, "model", *action, before=reset):
        seen.add(now := live(site))
        assert Registry(site).previous().name == ["shipped", *versions][versions.index(now)]
    assert seen == {versions[1], versions[2 if "promote" in action else 0]}


def test_a_kill_while_saving_a_version_leaves_it_whole_or_absent(
    site, teesched, kill_at_every_step
):
    counts = set()
    for _ in kill_at_every_step(sys.executable, "-c", ADD):
        registry = Registry(site)
        counts.add(len([registry.get(record["version"]) for record in registry.records()]))
        assert registry.live().name == "shipped"
    assert counts == {0, 1}


def test_promotions_at_once_are_all_recorded(site, versions, teesched):
    promotions = [
        subprocess.Popen([TEESCHED, "model", "promote", "--force", name], stdout=subprocess.DEVNULL)
        for name in versions
    ]
    assert [promotion.wait() for promotion in promotions] == [0, 0, 0]
    unwound = [live(site), *(teesched("model", "rollback", "--json")["live"] for _ in range(3))]
    assert sorted(unwound) == sorted([*versions, "shipped"])


def test_a_registry_of_format_1_still_reads(site, teesched):
    shutil.copytree(SAMPLE, site.state_dir / "models")
    _, record = teesched("model", "list", "--json")["versions"]
    assert record["recipe"] == "causes"
    assert len(Registry(site).get("latest").rows()["calibration"]) == 42
    teesched("model", "rollback")
    assert live(site) == record["version"]


def test_the_latest_version_does_not_depend_on_the_clock(site, teesched, timings, monkeypatch):
    with monkeypatch.context() as wrong:
        wrong.setattr("time.time", lambda: 4e9)
        teesched("train", timings(families=1))
    last = teesched("train", timings(families=2), "--json")["version"]
    assert teesched("model", "show", "latest", "--json")["version"] == last
