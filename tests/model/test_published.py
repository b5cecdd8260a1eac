"""The published rows: held-out scores, and the shipped model that comes from them."""

import json

import numpy as np

from teesched import training
from teesched.training import scores
from teesched.training.__main__ import shipped_text

# Guards against regression, just above the errors of the shipped model. The targets for these three
# are stricter, and bench/accuracy.py checks them.
GUARDS = {
    "tee-hpc SGX v1, NPB and GAP": 1.7,
    "sgxv2-micro and sgxv2-joins": 1.17,
    "tee-hpc SEV, interleaved": 1.09,
}


def test_held_out_errors_do_not_grow_and_the_shipped_model_is_reproduced(cli, monkeypatch):
    evaluation = training.evaluate()
    monkeypatch.setattr(training, "evaluate", lambda: evaluation)
    report = json.loads(cli("evaluate", "--json"))
    for subset in report["subsets"][:5]:
        assert subset["median_error"] <= GUARDS.get(subset["name"], subset["target"])
    for tee in report["tees"]:
        assert tee["coverage"] >= scores.COVERAGE_TARGET, tee
    assert [subset["rows"] for subset in report["subsets"][:5]] == [12, 142, 74, 50, 50]
    assert "median width" in cli("evaluate", "--plot", "held-out.svg")

    rebuilt, shipped = shipped_text(evaluation), training.SHIPPED.read_text()
    assert json.loads(rebuilt)["provenance"] == json.loads(shipped)["provenance"]
    new, old = (training.predict_rows(text, training.published()) for text in (rebuilt, shipped))
    np.testing.assert_allclose(new, old, rtol=0.01, err_msg="run `make models`")


def test_the_papers_recipe_makes_a_model_that_the_core_accepts():
    rows = training.published()
    found = training.predict_rows(training.fit(recipe="paper"), rows)
    assert np.isfinite(found).all() and (found[:, 0] >= 1).all()
    assert not np.allclose(found, training.predict_rows(training.fit(), rows))
