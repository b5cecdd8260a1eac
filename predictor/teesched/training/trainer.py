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
# A weaker penalty must lower the held-out error by this many standard errors to be taken.
_WORTHWHILE = 2.0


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
            tested = kept & design.sampled & design.has[tier]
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
            "counted": bool(design.counted[rows].any()),
            "floor": float(np.clip(fastest, 0.7, 0.9)),
            "max_threads": design.max_threads,
            "max_resident_mib": design.max_resident_mib,
            "startup": self._prior.startup,
        }

    def _regressions(self, rows: Mask) -> list[Regression]:
        """Fit each tier on the rows that have its evidence, starting from the tier before."""
        key = np.packbits(rows).tobytes()
        if key not in self._cache:
            design, fitted = self.design, []
            last = Regression.of_prior(np.array([self._prior.costs.get(c, 0.0) for c in CAUSES]))
            for tier in range(len(TIERS)):
                if (own := rows & design.has[tier]).any():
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
        folds = np.unique(design.fold[tested])
        for fold in folds:
            out = design.fold == fold
            predicted[out & tested] = self._held_out(tier, rows, out, tested)
        missed = design.weight[:, None] * np.abs(predicted - design.log_slowdown[:, None])
        losses = np.array([missed[tested & (design.fold == fold)].sum(axis=0) for fold in folds])
        penalty = 0
        for weaker in range(1, len(PENALTIES)):
            gains = losses[:, penalty] - losses[:, weaker]
            if gains.mean() > _WORTHWHILE * gains.std(ddof=1) / np.sqrt(len(folds)):
                penalty = weaker

        def errors(of: Mask, logs: Floats) -> spread.Errors:
            chosen = logs[:, penalty]
            waiting, crowding = design.waits[tier][of].T
            residual = design.log_slowdown[of] - chosen
            return spread.Errors(residual, chosen, waiting, crowding, design.weight[of])

        machines = []
        if 1 < len(numbers := np.unique(design.machine[tested])) <= 16:
            for number in numbers:
                out = design.machine == number
                machines.append(errors(out & tested, self._held_out(tier, rows, out, tested)))
        families = errors(tested, predicted[tested])
        return penalty, spread.fit(families, machines, self._prior.between_machines)
