"""The width of a 90% interval, from held-out errors."""

from itertools import product
from typing import NamedTuple

import numpy as np

from teesched.training.design import Floats

_TAIL = 0.05
_NORMAL_90 = 1.645
# The shapes that are tried: see `Spread`.
_BASES, _WAITING, _CROWDING = (0.3, 0.1, 1.0), (0.3, 1.0, 3.0), (0.0, 1.0, 3.0, 10.0)
# A smaller base does not shrink the allowance for another machine.
_USUAL_BASE = 0.3


class Errors(NamedTuple):
    """Held-out rows: the log of measured over predicted, the log predicted, and their features."""

    residual: Floats
    predicted: Floats
    waiting: Floats
    crowding: Floats
    weight: Floats


class Spread(NamedTuple):
    """As the core's `Spread`, which describes the fields."""

    below: float
    above: float
    base: float
    waiting: float
    crowding: float

    def scale(self, errors: Errors) -> Floats:
        traits = self.waiting * errors.waiting + self.crowding * errors.crowding
        return self.base - np.expm1(-errors.predicted) + traits


# For rows of too few families to hold any out: a factor of 1.6 when free, and 7 when dear.
UNTESTED = Spread(below=1.5, above=1.5, base=0.3, waiting=0.0, crowding=0.0)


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

    def sized(shape: Spread) -> Spread:
        scale = shape.scale
        z = families.residual / scale(families)
        biases = [quantile(e.residual / scale(e), e.weight, 0.5) for e in machines]
        between = _NORMAL_90 * float(np.sqrt(np.mean(np.square(biases)))) if biases else 0.0
        ends = (max(0.0, quantile(sign * z, families.weight, 1 - tail)) for sign in (-1, 1))
        between = max(between, least_between * max(1.0, _USUAL_BASE / shape.base))
        below, above = (float(np.hypot(end, between)) for end in ends)
        return shape._replace(below=below, above=above)

    shapes = product(_BASES, _waiting_choices(families.waiting), _CROWDING)
    spreads = (sized(Spread(0, 0, *shape)) for shape in shapes)
    return min(spreads, key=lambda spread: _interval_score(spread, families))


def _waiting_choices(waiting: Floats) -> tuple[float, ...]:
    """Where no row waits, a job that does is still in doubt. Where all do, `base` covers it."""
    if np.ptp(waiting) > 0.5:
        return _WAITING
    return (1.0,) if waiting.max() < 0.5 else (0.0,)


def _interval_score(spread: Spread, errors: Errors) -> float:
    """Winkler's score: the width, plus twenty times the distance of each miss.

    A job's interval starts at 1, so nothing below that counts.
    """
    scale = spread.scale(errors)
    low, measured, high = (
        np.maximum(0, errors.predicted + offset)
        for offset in (-spread.below * scale, errors.residual, spread.above * scale)
    )
    missed = np.maximum(0, np.maximum(low - measured, measured - high))
    return float(errors.weight @ (high - low + missed / _TAIL))
