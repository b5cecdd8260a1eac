import hashlib
import json
import math
import subprocess

import pytest

from cluster import TEESCHED
from teesched import training
from teesched.registry.store import Store
from teesched.registry.versions import Registry, shipped
from teesched.table import read_measurements


def predicted(site, path, version="latest"):
    rows = read_measurements(path, platforms=site.platforms)
    return training.predict_rows(Registry(site).get(version).text, rows)[:, 0].tolist()


def test_training_needs_no_site_file(tmp_path, monkeypatch, teesched):
    monkeypatch.delenv("TEESCHED_CONFIG", raising=False)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    name = teesched("train", "--promote", "--json")["version"]
    assert json.loads((tmp_path / "teesched" / "model.json").read_text())["version"] == name


def test_a_spreadsheets_file_trains_the_same_model(site, timings, teesched):
    clean = timings()
    head, *lines = clean.read_text().replace(",", ";").replace(".", ",").splitlines()
    saved = clean.with_name("saved.csv")
    lines = ["Timings, March;;;;;;;", "", head.upper(), *lines, ";;;;;;;", ""]
    saved.write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    first, second = (teesched("train", path, "--json") for path in (clean, saved))
    assert first["sha256"] == second["sha256"]
    assert second["files"][0]["rows"] == 24
    assert not site.model_path.exists()


def test_timings_may_come_from_a_pipe_and_include_an_ordinary_vm(site):
    rows = "tee,workload,native_s,tee_s\nsev-snp,align,100,150\nvm,align,100,102\n"
    argv = [TEESCHED, "train", "-", "--promote", "--json"]
    record = json.loads(subprocess.check_output(argv, input=rows, text=True))
    assert record["promoted"]
    assert [score["platform"] for score in record["scores"]] == ["sev-snp"]
    assert record["files"][0]["sha256"] == hashlib.sha256(rows.encode()).hexdigest()


def test_a_bad_row_is_named_and_nothing_is_kept(site, timings, teesched):
    path = timings()
    lines = path.read_text().splitlines()
    lines[4] = lines[4].replace(",2.5,", ",slow,")
    path.write_text("\n".join(lines))
    message = teesched("train", path, "--promote", fails=True)
    assert all(part in message for part in ("line 5", "native_s", "slow"))
    assert Registry(site).records() == []


def test_a_worse_model_is_refused_unless_forced(site, timings, teesched):
    for number, row in enumerate(read_measurements(timings(), platforms=site.platforms)):
        Store(site.state_dir).add(str(number), row)
    good = teesched("train", "--promote", "--json")
    assert good["scores"][0]["candidate"]["median_error"] < 1.1
    assert good["scores"][0]["live"] is None
    wrong = timings("wrong.csv", cost_s=500e-6, families=30)
    assert "is worse than the live model" in teesched("train", wrong, "--promote", fails=True)
    assert "traced (emulated), calibration" in teesched("model", "promote", fails=True)
    assert "no prediction" in teesched("model", "promote", "shipped", fails=True)
    assert Registry(site).live().name == good["version"]
    teesched("model", "promote", "--force")
    assert Registry(site).live().name != good["version"]


def test_timings_must_be_given_again_unless_they_are_kept(site, timings, teesched):
    path = timings()
    first = teesched("train", path, "--promote", "--json")
    assert "earlier timings: no prediction" in teesched("train", "--promote", fails=True)
    (site.state_dir / "timings").mkdir()
    path.rename(site.state_dir / "timings" / "ours.csv")
    assert teesched("train", "--promote", "--json")["version"] == first["version"]


def test_emulated_rows_stay_out_of_a_real_tees_model(site, timings, teesched):
    real, pretend = timings("real.csv", platform="real"), timings(platform="pretend", cost_s=1e-4)
    teesched("train", pretend)
    assert predicted(site, real) == pytest.approx(predicted(site, real, "shipped"))
    assert max(predicted(site, pretend)) > 3 * max(predicted(site, real))


def test_site_rows_win_as_they_grow(site, timings):
    def error(families):
        path = timings(platform="real", cost_s=20e-6, families=families)
        rows = read_measurements(path, platforms=site.platforms)
        return abs(math.log(training.predict_rows(training.fit(rows), tests)[3, 0] / truth))

    tests = read_measurements(timings(platform="real", cost_s=20e-6), platforms=site.platforms)
    truth = tests[3]["slowdown"]
    untrained = abs(math.log(training.predict_rows(shipped().text, tests)[3, 0] / truth))
    assert untrained > error(1) > error(20)
    assert error(20) < math.log(1.1)


@pytest.mark.slow
def test_the_papers_recipe_trains_but_is_not_promoted(site, teesched):
    assert "sgx1, published" in teesched("train", "--recipe", "paper", "--promote", fails=True)
    assert teesched("model", "show", "latest", "--json")["recipe"] == "paper"


def test_a_file_without_rows_is_named(site, tmp_path, teesched):
    (tmp_path / "empty.csv").write_text("workload,tee,native_s,tee_s\n")
    assert "empty.csv has a heading but no rows" in teesched(
        "train", tmp_path / "empty.csv", fails=True
    )
