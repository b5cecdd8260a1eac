"""The published rows: held-out scores, and the shipped model that comes from them."""

import csv
import json

import numpy as np
import pytest

from teesched import training
from teesched.training import scores, sources
from teesched.training.__main__ import shipped_text

# These rows miss their target, so they are only kept from getting worse.
INTERLEAVED = "tee-hpc SEV, interleaved"
GUARDS = {INTERLEAVED: 1.09}


@pytest.fixture(scope="module")
def evaluation():
    return training.evaluate()


@pytest.fixture(scope="module")
def interleaved(evaluation):
    return evaluation.score(evaluation.where(scores.SUBSETS[INTERLEAVED][0]))


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="see docs/model-card.md")
def test_the_model_beats_a_constant_on_interleaved_sev(interleaved):
    assert interleaved["median_error"] <= interleaved["constant"]


def test_held_out_errors_do_not_grow_and_the_shipped_model_is_reproduced(
    cli, monkeypatch, evaluation
):
    monkeypatch.setattr(training, "evaluate", lambda: evaluation)
    report = json.loads(cli("evaluate", "--json"))
    for subset in filter(lambda subset: subset["target"], report["subsets"]):
        assert subset["median_error"] <= GUARDS.get(subset["name"], subset["target"])
    profiled = {s["tee"]: s for s in report["tiers"] if s["tier"] == "profile"}
    for tee in ("sgx1", "sgx2"):
        assert profiled[tee]["log_error_removed"] >= 1 / 3
    for tee in ("sev", "sev-snp", "tdx"):
        score = profiled[tee]
        assert score["median_error"] <= min(score["request_only"], score["constant"])
    for tee in report["tees"]:
        assert tee["coverage"] >= scores.COVERAGE_TARGET, tee
    assert [subset["rows"] for subset in report["subsets"][:5]] == [12, 142, 74, 50, 50]
    assert "median width" in cli("evaluate", "--plot", "held-out.svg")

    rebuilt, shipped = shipped_text(evaluation), training.SHIPPED.read_text()
    assert json.loads(rebuilt)["provenance"] == json.loads(shipped)["provenance"]
    new, old = (training.predict_rows(text, training.published()) for text in (rebuilt, shipped))
    np.testing.assert_allclose(new, old, rtol=0.01, err_msg="run `make models`")


def test_every_reference_profile_stands_for_a_published_row():
    folder = sources.DATA / "profiles"
    with (folder / "pairs.csv").open(newline="") as file:
        pairs = list(csv.DictReader(file))
    joined = {row.get("reference") for row in sources.all_published()}
    used = {name for p in pairs if p["profile"] in joined for name in (p["profile"], p["setup"])}
    assert used - {""} == {file.stem for file in folder.glob("*.json")}


def test_the_papers_recipe_makes_a_model_that_the_core_accepts():
    rows = training.published()
    found = training.predict_rows(training.fit(recipe="paper"), rows)
    assert np.isfinite(found).all() and (found[:, 0] >= 1).all()
    assert not np.allclose(found, training.predict_rows(training.fit(), rows))
