"""The width of a 90% interval, from held-out errors."""

from itertools import product
from typing import NamedTuple

import numpy as np

from teesched.training.design import Floats

_TAIL = 0.05
_NORMAL_90 = 1.645


class Errors(NamedTuple):
    """Held-out rows: the log of measured over predicted, the log predicted, and their features."""

    residual: Floats
    predicted: Floats
    threads: Floats
    weight: Floats


class Spread(NamedTuple):
    """As the core's `Spread`, which describes the fields."""

    below: float
    above: float
    base: float
    threads: float

    def scale(self, errors: Errors) -> Floats:
        return self.base - np.expm1(-errors.predicted) + self.threads * errors.threads**2


# For rows of too few families to hold any out: a factor of 1.6 when free, and 7 when dear.
UNTESTED = Spread(below=1.5, above=1.5, base=0.3, threads=0.0)


def quantile(values: Floats, weight: Floats, level: float) -> float:
    """Return the weighted quantile."""
    order = np.argsort(values, kind="stable")
    reached = np.searchsorted(np.cumsum(weight[order]), level * weight.sum())
    return float(values[order][min(reached, len(values) - 1)])


def fit(families: Errors, machines: list[Errors], least_between: float) -> Spread:
    """Size the interval from errors on held-out `families`, then allow for another machine.

    The allowance is how far off the typical row was on each of the held-out `machines`.
    """
    # With few rows, the next is likelier to lie outside them all than their quantile says.
    tail = max(0.0, _TAIL - 0.5 / len(families.residual))

    def sized(base: float, threads: float) -> Spread:
        z = families.residual / Spread(0, 0, base, threads).scale(families)
        below, above = (max(0.0, quantile(s * z, families.weight, 1 - tail)) for s in (-1, 1))
        return Spread(below, above, base, threads)

    shapes = [sized(*shape) for shape in product((0.3, 0.1, 1.0), (0.0, 1.0, 3.0))]
    best = min(shapes, key=lambda spread: _interval_score(spread, families))
    biases = [quantile(e.residual / best.scale(e), e.weight, 0.5) for e in machines]
    between = _NORMAL_90 * float(np.sqrt(np.mean(np.square(biases)))) if biases else 0.0
    between = max(between, least_between)
    return best._replace(
        below=float(np.hypot(best.below, between)), above=float(np.hypot(best.above, between))
    )


def _interval_score(spread: Spread, errors: Errors) -> float:
    """Winkler's score: the width, plus twenty times the distance of each miss."""
    scale = spread.scale(errors)
    low, high = -spread.below * scale, spread.above * scale
    missed = np.maximum(0, np.maximum(low - errors.residual, errors.residual - high))
    return float(errors.weight @ (high - low + missed / _TAIL))
