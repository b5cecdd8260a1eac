"""One tier's regression: unit costs, then a second-degree polynomial in log space."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

from teesched.training.design import CAUSES, Floats

# Ridge penalties, strongest first. The folds choose one.
PENALTIES = (1e5, 100.0, 10.0, 1.0, 0.1)
# The polynomial that the penalty pulls towards: the load alone, so that costs just add up.
_ADDITIVE = np.eye(9)[0]
# Errors count by their size, not its square, as a few rows are far off for reasons of their own.
_TYPICAL_ERROR = 0.15
_POLYNOMIAL = PolynomialFeatures(degree=2, include_bias=False).fit(np.zeros((1, 3)))


def _inputs(features: Floats, costs: Floats) -> Floats:
    """Return the load, threads and memory of each row."""
    return np.column_stack([np.log1p(features[:, :-2] @ costs), features[:, -2:]])


def _noise(y: Floats) -> Floats:
    """Return the error below which it counts by its square. Larger slowdowns are noisier."""
    return 0.03 + _TYPICAL_ERROR * np.abs(y)


def _rising_basis(edge: float) -> Floats:
    """Return the polynomials, as columns, whose non-negative sums never fall inside the data.

    They are the terms themselves, but for load and its square. Those give way to one parabola
    that flattens at the edge and one that steepens, so that a sum can bend either way.
    """
    basis = np.eye(9)
    basis[3, [0, 3]] = np.array([-0.5, 0.5]) / max(edge, 0.1)
    return basis


@dataclass(frozen=True)
class Regression:
    """The polynomial has one row of coefficients for each of PENALTIES."""

    costs: Floats
    seen: Floats
    coefficients: Floats
    edge: Floats
    # What the cheapest row is predicted to lose. Every job pays the steady cost, so a later tier,
    # which has fewer rows, may not put that cost any higher.
    least_overhead: float = np.inf

    @classmethod
    def of_prior(cls, costs: Floats) -> "Regression":
        return cls(
            costs, np.zeros_like(costs), np.tile(_ADDITIVE, (len(PENALTIES), 1)), np.zeros(3)
        )

    def predict(self, features: Floats) -> Floats:
        """Return each row's log slowdown under each penalty."""
        whole = _inputs(features, self.costs)
        inside = np.minimum(whole, self.edge)
        terms: Floats = _POLYNOMIAL.transform(inside)
        return terms @ self.coefficients.T + (whole - inside)[:, :1]

    def to_json(self, penalty: int) -> dict[str, Any]:
        def by_cause(values: Floats) -> dict[str, float]:
            return {cause: float(v) for cause, v in zip(CAUSES, values, strict=True) if v > 0}

        return {
            "costs": by_cause(self.costs),
            "seen": by_cause(self.seen),
            "coefficients": self.coefficients[penalty].tolist(),
            "edge": self.edge.tolist(),
        }


def fit(
    features: Floats, y: Floats, weight: Floats, prior: Regression, uncertainty: Floats
) -> Regression:
    """Fit log slowdowns `y`. `uncertainty` is the standard deviation of each log prior cost."""
    strengths = features[:, :-2]
    costs = _fit_costs(strengths, y, weight, prior, uncertainty)
    inputs = _inputs(features, costs)
    basis = _rising_basis(inputs[:, 0].max())
    terms = _POLYNOMIAL.transform(inputs) @ basis
    robust = weight * _TYPICAL_ERROR / np.hypot(y - inputs[:, 0], _noise(y))
    # Nine rows with the same normal equations as all of them.
    q, r = np.linalg.qr(terms * np.sqrt(robust)[:, None])
    target = q.T @ (y * np.sqrt(robust))
    coefficients = [
        # Ridge regression around _ADDITIVE, written as nine more rows.
        basis
        @ LinearRegression(positive=True, fit_intercept=False)
        .fit(np.vstack([r, root * basis]), np.concatenate([target, root * _ADDITIVE]))
        .coef_
        for root in np.sqrt(PENALTIES)
    ]
    seen = np.maximum(prior.seen, strengths.max(axis=0))
    least = float((strengths @ costs).min())
    return Regression(costs, seen, np.array(coefficients), inputs.max(axis=0), least)


def _fit_costs(
    strengths: Floats, y: Floats, weight: Floats, prior: Regression, uncertainty: Floats
) -> Floats:
    costs = prior.costs.copy()
    free = (costs > 0) & strengths.any(axis=0)
    expected = strengths[:, free] * costs[free]
    most = np.where(np.array(CAUSES)[free] == "base", prior.least_overhead, np.inf)
    trust, noise = weight / _TYPICAL_ERROR, _noise(y)
    unit, precision = trust.sum(), uncertainty[free] ** -2

    def objective(shift: Floats) -> tuple[float, Floats]:
        factors = np.exp(shift)
        time = 1 + expected @ factors
        error = np.log(time) - y
        size = np.hypot(error, noise)
        loss = trust @ size + precision @ shift**2 / 2
        slope = (trust * error / size / time) @ expected * factors + precision * shift
        return loss / unit, slope / unit

    start = np.zeros(free.sum())
    best = minimize(
        objective,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-15, top) for top in np.clip(np.log(most / costs[free]), 0, 15)],
        options={"ftol": 1e-12, "gtol": 1e-7},
    )
    costs[free] = np.minimum(costs[free] * np.exp(best.x), 1e8)
    return costs
