"""The published rows: held-out scores, and the shipped model that comes from them."""

import csv
import json

import numpy as np
import pytest

from teesched import _core, training
from teesched.training import priors, scores, sources, spread
from teesched.training.__main__ import shipped_text
from teesched.training.design import DOUBTS
from teesched.training.references import FITTED_AS

INTERLEAVED = "tee-hpc SEV, interleaved"
# What each TEE's median error is kept from exceeding.
ERRORS = {"sgx1": 1.12, "sgx2": 1.105, "sev": 1.12, "sev-snp": 1.06, "tdx": 1.045}


@pytest.fixture(scope="module")
def evaluation():
    return training.evaluate()


@pytest.fixture(scope="module")
def interleaved(evaluation):
    return evaluation.score(evaluation.where(scores.SUBSETS[INTERLEAVED][0]))


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="see docs/model-card.md")
def test_the_model_beats_a_constant_on_interleaved_sev(interleaved):
    assert interleaved["median_error"] <= interleaved["constant"]


@pytest.fixture(scope="module")
def report(evaluation):
    return evaluation.report()


def test_held_out_errors_do_not_grow(report):
    for score in report["tees"]:
        assert score["median_error"] <= ERRORS[score["tee"]], score
    errors = {subset["name"]: subset["median_error"] for subset in report["subsets"]}
    assert errors["SGX v1, profiled on the study's input"] <= 1.45
    assert errors["tee-hpc SGX v1, NPB and GAP"] <= 1.9
    assert errors["sgxv2-micro and sgxv2-joins"] <= 1.05 >= errors["SGX v2 rows with a probe"]
    assert errors[scores.WITHOUT_PROBE] <= 1.17
    assert errors["tee-hpc SEV, default placement"] <= 1.25 and errors[INTERLEAVED] <= 1.09
    profiled = {s["tee"]: s for s in report["tiers"] if s["tier"] == "profile"}
    assert profiled["sgx2"]["log_error_removed"] >= 1 / 3
    assert [subset["rows"] for subset in report["subsets"][:5]] == [12, 142, 74, 50, 50]


def test_intervals_hold_and_are_narrow_enough_to_act_on(report):
    assert 0.87 <= report["all"]["coverage"] <= 0.95 and report["all"]["median_width"] <= 2.2
    assert min(score["coverage"] for score in report["tees"]) >= scores.COVERAGE_TARGET
    (profiled,) = (s for s in report["tiers"] if (s["tee"], s["tier"]) == ("sgx1", "profile"))
    assert profiled["median_width"] <= 12
    assert report["paging_without_profile"]["median_width"] <= 200
    assert report["limits"]["too_short"] <= 0.05 and report["limits"]["median_excess"] <= 1.8
    assert report["choice"]["workloads"] == 97 and report["choice"]["mean_cost"] <= 1.08


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="see docs/model-card.md")
def test_the_choice_costs_no_more_than_a_fixed_order(report):
    assert report["choice"]["mean_cost"] <= report["choice"]["fixed_order_mean_cost"]


def test_rows_are_scored_from_their_profiles_own_rates():
    profile = _core.load_profile(sources.DATA / "profiles/bwa-40.json")
    (row,) = (row for row in sources.published() if row.get("reference") == "bwa-40")
    assert row["native_serial_loads"] / row["native_s"] == pytest.approx(
        profile["serial_loads"] / profile["unloaded_s"], rel=0.02
    )


def test_a_page_miss_costs_what_the_model_says_where_the_count_is_of_the_studys_input(evaluation):
    cost_s = evaluation.fits["sgx1"]["profile"]["costs"]["paging"] / 256
    rows = [row[FITTED_AS] for row in evaluation.rows if FITTED_AS in row and row["tee"] == "sgx1"]
    paging = [row for row in rows if row.get("native_epc_misses", 0) > 1e6]
    each_s = [(row["tee_s"] - row["native_s"]) / row["native_epc_misses"] for row in paging]
    assert each_s == pytest.approx([cost_s] * 5, rel=0.15)


def test_one_wild_row_hardly_moves_an_interval():
    rng = np.random.default_rng(0)
    amounts = np.tile([float(doubt == "always") for doubt in DOUBTS], (18, 1))

    def above(worst):
        residual = np.append(rng.permutation(np.linspace(-0.2, 0.2, 17)), worst)
        errors = spread.Errors(residual, amounts, np.ones(18), np.arange(18).astype(str))
        return spread.of_site(errors, priors.SPREAD)["above"]["always"]

    assert 0.2 < above(4.0) < 1.2 * above(0.2) < 0.4


def test_evaluate_prints_the_scores_and_the_shipped_model_is_reproduced(
    cli, monkeypatch, evaluation, report
):
    monkeypatch.setattr(training, "evaluate", lambda: evaluation)
    assert json.loads(cli("evaluate", "--json")) == report
    text = cli("evaluate", "--plot", "held-out.svg")
    assert f"too short for {report['limits']['too_short']:.1%}" in text
    assert f"the choice costs {report['choice']['mean_cost']:.3f}" in text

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
