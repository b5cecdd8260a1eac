"""The Rust core and scikit-learn give the same slowdown and interval for the same model."""

import json

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from teesched import training
from teesched.training import paper, priors, regression
from teesched.training.design import CAUSES, DOUBTS, TIERS, Design
from teesched.training.regression import PENALTIES, Regression

RANGES = {
    "threads": (1, 128),
    "resident_mib": (1, 1e5),
    "native_s": (1, 1e3),
    "native_cpu_s": (1, 1e3),
    "native_syscalls": (1, 1e6),
    "native_voluntary_switches": (1, 1e5),
    "native_epc_turnover": (1, 300),
    "native_ssbd_slowdown": (0.9, 3),
    "native_instructions": (1e10, 1e11),
    "native_loads": (1e9, 1e10),
    "native_mem_accesses": (1e9, 1e10),
    "slowdown": (1, 30),
}


def random_rows(seed, count=500):
    rng = np.random.default_rng(seed)
    return [
        {"tee": "sgx1", "family": str(i % 5)}
        | {
            k: np.exp(rng.uniform(*np.log(span)))
            for k, span in RANGES.items()
            if rng.random() < 0.8
        }
        | {"slowdown": rng.uniform(*RANGES["slowdown"])}
        for i in range(count)
    ]


def in_core(rows, parts, column=0):
    model = json.loads(training.SHIPPED.read_text())
    fit = model["tees"]["sgx1"]
    fit |= {key: fit.get(key, {}) | part for key, part in parts.items()}
    return training.predict_rows(json.dumps(model), rows)[:, column]


@pytest.fixture
def costs():
    return np.array([priors.PUBLISHED["sgx1"].get(cause, 0.0) for cause in CAUSES])


def test_every_term_of_a_scikit_learn_pipeline(costs):
    rows = random_rows(1)
    x = Design.of(rows).features[-1]
    inputs = np.column_stack([np.log1p(x[:, :-2] @ costs), x[:, -2:]])
    pipeline = make_pipeline(
        PolynomialFeatures(2, include_bias=False), Ridge(positive=True, fit_intercept=False)
    )
    terms = pipeline[0].fit_transform(inputs)
    pipeline.fit(inputs, terms @ np.linspace(0.1, 0.2, 9))
    assert (pipeline[-1].coef_ > 0.05).all()
    fitted = Regression(costs, costs, pipeline[-1].coef_[None], inputs.max(axis=0)).to_json(0)
    found = in_core(rows, dict.fromkeys(TIERS, fitted))
    np.testing.assert_allclose(found, np.exp(pipeline.predict(inputs)), rtol=1e-9)


@pytest.mark.parametrize("penalty", range(len(PENALTIES)))
def test_the_trainers_regression_inside_and_outside_its_data(costs, penalty):
    seen, unseen = Design.of(random_rows(2, 30)), random_rows(3)
    prior, uncertainty = Regression.of_prior(costs), np.ones(len(CAUSES))
    fitted = regression.fit(seen.features[-1], seen.log_slowdown, seen.weight, prior, uncertainty)
    expected = np.exp(fitted.predict(Design.of(unseen).features[-1])[:, penalty])
    found = in_core(unseen, dict.fromkeys(TIERS, fitted.to_json(penalty)))
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_the_amount_of_each_doubt(costs):
    # Small, and with a figure for paging, so that nothing else widens an interval.
    known = {"threads": 4.0, "resident_mib": 500.0, "native_epc_misses": 1e4, "native_s": 10.0}
    rows = [row | known for row in random_rows(6, 50)]
    design, every = Design.of(rows), np.ones(50, dtype=bool)
    fitted = Regression(costs, costs * 0 + 1e20, np.eye(9)[:1], np.zeros(3))
    figures = np.linspace(0.1, 2, len(DOUBTS))
    spread = {"below": {}, "above": dict(zip(DOUBTS, figures.tolist(), strict=True))}
    point = fitted.predict(design.features[-1])[:, 0]
    expected = np.exp(point) * (1 + design.amounts(-1, every, costs, point) @ figures)
    found = in_core(rows, dict.fromkeys(TIERS, fitted.to_json(0) | {"spread": spread}), column=2)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_the_papers_recipe():
    seen, unseen = Design.of(random_rows(4)), random_rows(5)
    pipeline = paper.least_squares(paper.features(seen), np.exp(seen.log_slowdown))
    expected = np.maximum(1, paper.predict(pipeline, paper.features(Design.of(unseen))))
    found = in_core(unseen, {"paper": paper.fit(seen, seen.sampled)})
    np.testing.assert_allclose(found, expected, rtol=1e-9)
