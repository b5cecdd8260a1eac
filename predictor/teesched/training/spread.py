"""The width of a 90% interval, from held-out errors. The core's `Spread` gives the formula."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from teesched.training.design import DOUBTS, Floats, Mask

# For the ends `below` and `above`, a figure for each doubt.
Spread = dict[str, dict[str, float]]

_ENDS = {"below": -1, "above": 1}
_TAIL = 0.05
# A miss pulls on its end less and less beyond this distance, in logs, so that no single row sets
# an interval. Near the end itself, the pull sets in over `_SOFT`.
_REACH, _SOFT = 1.0, 0.03
# What a family of one row is worth against the priors.
_TRUST = 2.0
# How far the log of a figure may stray from its prior: for all TEEs, for enclaves or guests, for
# one TEE, and for all of one TEE's figures together. Then the last two for a site's platform.
_POOLED = (0.7, 0.5, 0.3, 0.2)
_SITE = (0.7, 1.0)


class Errors(NamedTuple):
    """Held-out rows: the log of measured over predicted, and the amount of each doubt."""

    residual: Floats
    amounts: Floats
    weight: Floats
    program: NDArray[np.str_]

    @classmethod
    def joined(cls, parts: Iterable["Errors"]) -> "Errors":
        none = cls(np.zeros(0), np.zeros((0, len(DOUBTS))), np.zeros(0), np.zeros(0, np.str_))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    def where(self, chosen: Mask) -> "Errors":
        return Errors._make(column[chosen] for column in self)


def quantile(values: Floats, weight: Floats, level: float) -> float:
    """Return the weighted quantile."""
    order = np.argsort(values, kind="stable")
    reached = np.searchsorted(np.cumsum(weight[order]), level * weight.sum())
    return float(values[order][min(reached, len(values) - 1)])


def pooled(errors: Mapping[str, Errors], prior: Spread) -> dict[str, Spread]:
    """Size the intervals of all TEEs together, so that one with few rows leans on the others."""
    is_enclave = np.array([tee.startswith("sgx") for tee in errors])
    sharing = [np.ones((len(errors), 1)), np.column_stack([is_enclave, ~is_enclave])]
    blocks = [np.kron(who, np.eye(len(DOUBTS))) for who in sharing] + _own_shifts(len(errors))
    shifts = np.hstack([far * block for far, block in zip(_POOLED, blocks, strict=True)])
    return dict(zip(errors, _fit(list(errors.values()), prior, shifts), strict=True))


def of_site(errors: Errors, prior: Spread) -> Spread:
    """Size one platform's intervals. The fewer its rows, the nearer they stay to `prior`."""
    if not errors.residual.size:
        return prior
    shifts = np.hstack([far * block for far, block in zip(_SITE, _own_shifts(1), strict=True)])
    return _fit([errors], prior, shifts)[0]


def _own_shifts(platforms: int) -> list[Floats]:
    """Return the shifts of each platform's figures: one by one, and all together."""
    return [np.eye(platforms * len(DOUBTS)), np.repeat(np.eye(platforms), len(DOUBTS), axis=0)]


def _fit(platforms: list[Errors], prior: Spread, shifts: Floats) -> list[Spread]:
    """Each column of `shifts` is one standard deviation of a way that the log figures can move."""
    errors = Errors.joined(platforms)
    owner = np.repeat(np.eye(len(platforms)), [len(each.residual) for each in platforms], axis=0)
    amounts = (owner[:, :, None] * errors.amounts[:, None, :]).reshape(len(owner), -1)
    spreads: list[Spread] = [{} for _ in platforms]
    for end, sign in _ENDS.items():
        start = np.tile([prior[end][doubt] for doubt in DOUBTS], len(platforms))
        figures = _fit_end(sign * errors.residual, amounts, errors.weight, start, shifts)
        for spread, own in zip(spreads, figures.reshape(len(platforms), -1), strict=True):
            spread[end] = dict(zip(DOUBTS, np.clip(own, 1e-6, 1e4).tolist(), strict=True))
    return spreads


def _fit_end(
    beyond: Floats, amounts: Floats, weight: Floats, prior: Floats, shifts: Floats
) -> Floats:
    """Minimise the width plus twenty times each miss, as in Winkler's score."""

    def objective(moves: Floats) -> tuple[float, Floats]:
        figures = prior * np.exp(shifts @ moves)
        factor = 1 + amounts @ figures
        past = (beyond - np.log(factor)) / _SOFT
        pull = np.exp(-_SOFT * np.logaddexp(0, past) / _REACH)
        loss = _TRUST * weight @ (np.log(factor) + _REACH * (1 - pull) / _TAIL)
        slope = (_TRUST * weight * (1 - pull * expit(past) / _TAIL) / factor) @ amounts * figures
        return loss + moves @ moves / 2, slope @ shifts + moves

    start = np.zeros(shifts.shape[1])
    best = minimize(objective, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-12})
    figures: Floats = prior * np.exp(shifts @ best.x)
    # Far misses pulled little, so the whole end is scaled until `_TAIL` of the weight lies beyond
    # it. The worst row always does, and a few rows cannot show that an end is too far out.
    needed = np.expm1(beyond) / (amounts @ figures)
    scale = min(quantile(needed, weight, 1 - _TAIL), np.sort(needed)[-2:][0])
    return figures * max(scale, 1 / (1 + _TAIL * len(needed)) if len(needed) > 1 / _TAIL else 1)
