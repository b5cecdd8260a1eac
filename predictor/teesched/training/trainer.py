"""Fitting one platform, with every choice made inside the folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from teesched.training import paper, regression, spread
from teesched.training.design import CAUSES, TIERS, Design, Floats, Mask
from teesched.training.priors import GUESS_UNCERTAINTY, Costs
from teesched.training.regression import PENALTIES, Regression

# A fit as the model file holds it.
Fit = dict[str, Any]

_FEWEST_FOLDS = 3
# A weaker penalty must lower the held-out error by this factor to be taken.
_WORTHWHILE = 0.97
# Taken as the largest job measured where no row gives its memory: the studies' guests had 8 GB
# for each virtual CPU, or 16 GB in all.
_USUAL_RESIDENT_MIB = 16_384.0


@dataclass(frozen=True)
class Prior:
    """What is believed before the rows are seen."""

    costs: Costs
    # The standard deviation of the log of each cost that is better known than a guess.
    uncertainty: Costs
    # The least allowance for a machine that was not measured, in units of the interval's scale.
    between_machines: float
    startup: dict[str, Any]


class Trainer:
    """Fits a design, or the part of it outside one fold."""

    def __init__(self, design: Design, prior: Prior, recipe: str) -> None:
        self.design, self._prior, self._recipe = design, prior, recipe
        self._uncertainty = np.array(
            [prior.uncertainty.get(cause, GUESS_UNCERTAINTY) for cause in CAUSES]
        )
        self._cache: dict[bytes, list[Regression]] = {}

    def fit(self, without_fold: int | None = None) -> Fit:
        """Return the fit. Nothing in it has seen the rows of `without_fold`."""
        design = self.design
        kept: Mask = design.fold != without_fold
        rows = kept if without_fold is None else kept & design.sampled
        fit: Fit = {}
        width = spread.UNTESTED
        for tier, fitted in enumerate(self._regressions(rows)):
            tested = kept & design.sampled & (design.tier >= tier)
            penalty = 0
            if len(np.unique(design.fold[tested])) >= _FEWEST_FOLDS:
                penalty, width = self._choose(tier, kept & design.sampled, tested)
            elif tier > 0 and not tested.any():
                fit[TIERS[tier]] = fit[TIERS[tier - 1]]
                continue
            fit[TIERS[tier]] = fitted.to_json(penalty) | {"spread": width._asdict()}
        if self._recipe == "paper" and rows.any():
            fit["paper"] = paper.fit(design, rows)
        fastest = np.exp(np.quantile(design.log_slowdown[rows], 0.025)) if rows.any() else 1.0
        return fit | {
            "floor": float(np.clip(fastest, 0.7, 0.9)),
            "max_threads": design.max_threads,
            "max_resident_mib": max(1.0, design.max_resident_mib or _USUAL_RESIDENT_MIB),
            "startup": self._prior.startup,
        }

    def _regressions(self, rows: Mask) -> list[Regression]:
        """Fit each tier on the rows that have its evidence, starting from the tier before."""
        key = np.packbits(rows).tobytes()
        if key not in self._cache:
            design, fitted = self.design, []
            last = Regression.of_prior(np.array([self._prior.costs.get(c, 0.0) for c in CAUSES]))
            for tier in range(len(TIERS)):
                if (own := rows & (design.tier >= tier)).any():
                    x, y = design.features[tier][own], design.log_slowdown[own]
                    last = regression.fit(x, y, design.weight[own], last, self._uncertainty)
                fitted.append(last)
            self._cache[key] = fitted
        return self._cache[key]

    def _held_out(self, tier: int, rows: Mask, out: Mask, tested: Mask) -> Floats:
        """Predict the tested rows among `out`, under each penalty, from the other `rows`."""
        return self._regressions(rows & ~out)[tier].predict(
            self.design.features[tier][out & tested]
        )

    def _choose(self, tier: int, rows: Mask, tested: Mask) -> tuple[int, spread.Spread]:
        """Return the penalty and the interval that holding out each fold of `rows` supports."""
        design = self.design
        predicted = np.zeros((len(rows), len(PENALTIES)))
        for fold in np.unique(design.fold[tested]):
            out = design.fold == fold
            predicted[out & tested] = self._held_out(tier, rows, out, tested)
        losses = design.weight[tested] @ np.abs(predicted - design.log_slowdown[:, None])[tested]
        penalty = 0
        for weaker in range(1, len(PENALTIES)):
            if losses[weaker] < _WORTHWHILE * losses[penalty]:
                penalty = weaker

        def errors(of: Mask, logs: Floats) -> spread.Errors:
            chosen = logs[:, penalty]
            threads = design.features[tier][of, -2]
            return spread.Errors(
                design.log_slowdown[of] - chosen, chosen, threads, design.weight[of]
            )

        machines = []
        if 1 < len(numbers := np.unique(design.machine[tested])) <= 16:
            for number in numbers:
                out = design.machine == number
                machines.append(errors(out & tested, self._held_out(tier, rows, out, tested)))
        families = errors(tested, predicted[tested])
        return penalty, spread.fit(families, machines, self._prior.between_machines)
