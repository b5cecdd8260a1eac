"""Fitting one platform, with every choice made inside the folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from teesched.training import paper, regression
from teesched.training.design import CAUSES, TIERS, Design, Mask
from teesched.training.priors import GUESS_UNCERTAINTY, Costs
from teesched.training.regression import PENALTIES, Regression
from teesched.training.spread import Errors

# A fit as the model file holds it.
Fit = dict[str, Any]

_FEWEST_FOLDS = 3
# A weaker penalty must lower the held-out error by this many standard errors to be taken.
_WORTHWHILE = 2.0
# A machine with fewer rows has that much less say in an interval: they may all share one oddity.
_FULL_SAY = 10


@dataclass(frozen=True)
class Prior:
    """What is believed before the rows are seen."""

    costs: Costs
    # The standard deviation of the log of each cost that is better known than a guess.
    uncertainty: Costs
    startup: dict[str, Any]


class Trainer:
    """Fits a design, or the part of it outside one fold."""

    def __init__(self, design: Design, prior: Prior, recipe: str) -> None:
        self.design, self._prior, self._recipe = design, prior, recipe
        self._uncertainty = np.array(
            [prior.uncertainty.get(cause, GUESS_UNCERTAINTY) for cause in CAUSES]
        )
        self._cache: dict[bytes, list[Regression]] = {}

    def fit(self, without_fold: int | None = None) -> tuple[Fit, Errors]:
        """Return the fit, and the errors to size its intervals by. Neither saw `without_fold`."""
        design = self.design
        kept: Mask = design.fold != without_fold
        rows = kept if without_fold is None else kept & design.sampled
        fit: Fit = {}
        errors = []
        for tier, fitted in enumerate(self._regressions(rows)):
            tested = kept & design.sampled & design.has[tier]
            penalty = 0
            if len(np.unique(design.fold[tested])) >= _FEWEST_FOLDS:
                penalty, own = self._choose(tier, kept & design.sampled, tested)
                errors.append(own)
            elif tier > 0 and not tested.any():
                fit[TIERS[tier]] = fit[TIERS[tier - 1]]
                continue
            fit[TIERS[tier]] = fitted.to_json(penalty)
        if self._recipe == "paper" and rows.any():
            fit["paper"] = paper.fit(design, rows)
        fastest = np.exp(np.quantile(design.log_slowdown[rows], 0.025)) if rows.any() else 1.0
        fit |= {
            "counted": bool(design.counted[rows].any()),
            "floor": float(np.clip(fastest, 0.7, 0.9)),
            "max_threads": design.max_threads,
            "max_resident_mib": design.max_resident_mib,
            "startup": self._prior.startup,
        }
        return fit, Errors.joined(errors)

    def _regressions(self, rows: Mask) -> list[Regression]:
        """Fit each tier on the rows that have its evidence, starting from the tier before."""
        key = np.packbits(rows).tobytes()
        if key not in self._cache:
            design, fitted = self.design, []
            last = Regression.of_prior(np.array([self._prior.costs.get(c, 0.0) for c in CAUSES]))
            for tier in range(len(TIERS)):
                if (own := rows & design.shows_cost[tier]).any():
                    x, y = design.fitted[tier][own], design.log_slowdown[own]
                    last = regression.fit(x, y, design.weight[own], last, self._uncertainty)
                fitted.append(last)
            self._cache[key] = fitted
        return self._cache[key]

    def _choose(self, tier: int, rows: Mask, tested: Mask) -> tuple[int, Errors]:
        """Return the penalty that holding out each fold of `rows` supports, and its errors."""
        design = self.design
        predicted = np.zeros((len(rows), len(PENALTIES)))
        costs = np.zeros((len(rows), len(CAUSES)))
        folds = np.unique(design.fold[tested])
        for fold in folds:
            out = design.fold == fold
            fitted = self._regressions(rows & ~out)[tier]
            predicted[out & tested] = fitted.predict(design.features[tier][out & tested])
            costs[out] = fitted.costs
        # A row that shows no cost must not bend the polynomial either.
        trusted = design.weight * design.shows_cost[tier]
        missed = trusted[:, None] * np.abs(predicted - design.log_slowdown[:, None])
        losses = np.array([missed[tested & (design.fold == fold)].sum(axis=0) for fold in folds])
        penalty = 0
        for weaker in range(1, len(PENALTIES)):
            gains = losses[:, penalty] - losses[:, weaker]
            if gains.mean() > _WORTHWHILE * gains.std(ddof=1) / np.sqrt(len(folds)):
                penalty = weaker
        chosen = predicted[tested, penalty]
        # A row is tested once for each tier that it has, and counts once in all.
        weight = design.weight / design.has.sum(axis=0)
        weight = (weight * np.minimum(1, design.machine_rows / _FULL_SAY))[tested]
        amounts = design.amounts(tier, tested, costs[tested], chosen)
        residual = design.log_slowdown[tested] - chosen
        return penalty, Errors(residual, amounts, weight, design.program[tested])
