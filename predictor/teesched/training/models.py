"""Whole models: a fit for each TEE, and one for each platform that a site measured."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import sklearn
from scipy.stats import theilslopes
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from teesched import _core
from teesched._core import TeeschedError
from teesched.table import Row, to_core
from teesched.training import links, priors, sources, spread
from teesched.training.design import TIERS, Design, Floats, best_tier, matrix, program
from teesched.training.spread import Errors, Spread
from teesched.training.trainer import Fit, Prior, Trainer

FORMAT = 3
RECIPES = ("causes", "paper")
# A site's rows have an equal say with the published ones when they are worth this many families.
_EQUAL_SAY = 3.0


class Key(NamedTuple):
    """What a site's fit applies to."""

    platform: str | None
    tee: str
    emulated: bool


@contextmanager
def quickly() -> Iterator[None]:
    """Thousands of tiny fits spend their time on checks and on threads, not on arithmetic."""
    with (
        threadpool_limits(1),
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
    ):
        yield


def rounded(value: Any, digits: int = 6) -> Any:
    """Drop the digits that differ between builds of the numerical libraries."""
    if isinstance(value, dict):
        # The terms of a fit by the paper's recipe nearly cancel, so they keep every digit.
        exact = {"paper"} if "request" in value else set()
        return {k: rounded(v, 17 if k in exact else digits) for k, v in value.items()}
    if isinstance(value, list):
        return [rounded(item, digits) for item in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def _with_spread(fit: Fit, widths: Spread) -> Fit:
    return fit | {tier: fit[tier] | {"spread": widths} for tier in TIERS}


class Published:
    """Each TEE, fitted to the published rows."""

    def __init__(self, recipe: str) -> None:
        self.trainers: dict[str, Trainer] = {}
        self._errors: dict[str, Errors] = {}
        fits: dict[str, Fit] = {}
        for tee, costs in priors.PUBLISHED.items():
            lender, causes = priors.BORROWED_CAUSES.get(tee, ("", ()))
            borrowed = {cause: fits[lender]["profile"]["costs"][cause] for cause in causes}
            prior = Prior(costs | borrowed, priors.PUBLISHED_UNCERTAINTY, priors.STARTUP[tee])
            design = Design.of([row for row in sources.published() if row["tee"] == tee])
            self.trainers[tee] = Trainer(design, prior, recipe)
            fits[tee], errors = self.trainers[tee].fit()
            self._errors[tee] = Errors.joined(errors.values())
        # Ordinary VMs are no TEE, and have no say in a TEE's intervals.
        plain = spread.of_site(self._errors.pop("vm"), priors.SPREAD)
        spreads = spread.pooled(self._errors, priors.SPREAD) | {"vm": plain}
        self.fits = {tee: _with_spread(fit, spreads[tee]) for tee, fit in fits.items()}
        for tee, lender in priors.BORROWED_TEES.items():
            wider = {
                end: {doubt: priors.BORROWED_WIDENING * figure for doubt, figure in own.items()}
                for end, own in spreads[lender].items()
            }
            self.fits[tee] = _with_spread(fits[lender], wider) | {"borrowed_from": lender}

    def without(self, tee: str, fold: int) -> Fit:
        """Return a TEE's fit without a fold. No TEE's errors on its programs size the intervals."""
        design = self.trainers[tee].design
        fit, own = self.trainers[tee].fit(without_fold=fold)
        programs = design.program[design.fold == fold]
        others = {name: e.where(~np.isin(e.program, programs)) for name, e in self._errors.items()}
        errors = others | {tee: Errors.joined(own.values())}
        return _with_spread(fit, spread.pooled(errors, priors.SPREAD)[tee])


@cache
def _published_fits(recipe: str) -> dict[str, Fit]:
    if recipe not in RECIPES:
        raise TeeschedError(f"unknown recipe {recipe!r}; the recipes are: {', '.join(RECIPES)}")
    if recipe == "paper":
        return Published(recipe).fits
    fits: dict[str, Fit] = json.loads(sources.SHIPPED.read_text())["tees"]
    return fits


def by_platform(rows: Sequence[Row]) -> dict[Key, list[int]]:
    """Group the indices of a site's rows by the fit that they belong to."""
    groups: dict[Key, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row["tee"] != "vm":
            groups[Key(row.get("platform"), row["tee"], row.get("emulated", False))].append(index)
    return dict(sorted(groups.items(), key=str))


class SiteTrainer:
    """Fits one platform to a site's rows, of which some may give only a start-up time or a link."""

    def __init__(self, key: Key, rows: Sequence[Row], recipe: str) -> None:
        self._key = key
        published = _published_fits(recipe).get(key.tee)
        startup = _startup(rows) or (published or {}).get("startup") or priors.STARTUP["custom"]
        # What an emulated platform costs has nothing to do with the TEE that it stands for.
        self._alone = published is None or key.emulated
        if published is None or key.emulated:
            prior = Prior(priors.UNKNOWN, {}, startup)
            self._spread = priors.SPREAD
        else:
            request = published["request"]
            costs = published["probe"]["costs"] | {
                cause: cost for cause, cost in request["costs"].items() if cause in request["seen"]
            }
            prior = Prior(costs, {}, startup)
            self._spread = request["spread"]
        timed = [row for row in rows if "slowdown" in row]
        self._trainer = Trainer(Design.of(timed), prior, recipe) if timed else None
        self._untimed = published and published | {"startup": startup}
        self.fold_of = self._trainer.design.fold_of if self._trainer else {}

    def entries(self, without_fold: int | None = None) -> list[dict[str, Any]]:
        """Return the platform's entry in a model, unless there is nothing to make one from."""
        if self._trainer and (kept := self._trainer.design.fold != without_fold).any():
            worth = float(self._trainer.design.weight[kept].sum())
            weight = 1.0 if self._alone else worth**2 / (worth**2 + _EQUAL_SAY**2)
            evidence = TIERS[best_tier(self._trainer.design.has)[kept].max()]
            fit, errors = self._trainer.fit(without_fold)
            fit["evidence"], widths = evidence, self._spread
            # Each tier has its own widths: on some platforms only a profile predicts anything.
            for tier in TIERS:
                widths = spread.of_site(errors[tier], self._spread) if tier in errors else widths
                fit[tier] = fit[tier] | {"spread": widths}
        elif self._untimed:
            weight, fit = 1.0, self._untimed
        else:
            return []
        return [self._key._asdict() | {"weight": weight, "fit": fit}]


def _startup(rows: Sequence[Row]) -> dict[str, Any] | None:
    """Fit a line through the median start-up time at each size of job."""
    times: dict[float, list[float]] = defaultdict(list)
    for row in rows:
        if "startup_s" in row:
            gib = (row.get("mem_mib") or row.get("resident_mib", 0.0)) / 1024
            times[float(f"{gib:.2g}")].append(row["startup_s"])
    if not times:
        return None
    sizes, medians = np.array(list(times)), np.array([np.median(each) for each in times.values()])
    # Over a narrow range of sizes, a slope would be noise.
    slope = max(0.0, theilslopes(medians, sizes).slope) if np.ptp(sizes) >= 0.25 else 0.0
    fixed = max(0.0, np.median(medians - slope * sizes))
    return {
        "fixed_s": min(float(fixed), 1e6),
        "s_per_gib": min(float(slope), 1e6),
        "per_enclave": False,
    }


def load(tees: Mapping[str, Fit], platforms: Sequence[Any] = ()) -> _core.Model:
    """Hand fits to the core."""
    model = {"format": FORMAT, "version": "fold", "tees": tees, "platforms": platforms}
    return _core.Model(json.dumps(model))


def to_text(name: str, version: str | None, **parts: Any) -> str:
    """Return a checked model file. Its version is by default `name` and a digest of its fits."""
    parts = rounded(parts)
    fits = [parts["tees"], parts["platforms"], *parts.get("links", [])]
    digest = hashlib.sha256(json.dumps(fits).encode()).hexdigest()
    model = {"format": FORMAT, "version": version or f"{name}-{digest[:8]}", **parts}
    text = json.dumps(model, indent=1, allow_nan=False) + "\n"
    _core.Model(text)
    return text


def fit(
    site_rows: Sequence[Row] = (),
    recipe: str = "causes",
    version: str | None = None,
    provenance: Mapping[str, Any] | None = None,
) -> str:
    """Return the text of a model: the published fits, and one for each platform in `site_rows`."""
    shipped = json.loads(sources.SHIPPED.read_text())
    platforms, measured, linked = [], [], []
    with quickly():
        tees = _published_fits(recipe)
        for key, indices in by_platform(site_rows).items():
            rows = [site_rows[i] for i in indices]
            trainer = SiteTrainer(key, rows, recipe)
            if timed_links := list(filter(links.is_link, rows)):
                linked.append(key._asdict() | {"link": links.fit(timed_links)})
            platforms += trainer.entries()
            measured.append(key._asdict() | {"rows": len(rows), "families": len(trainer.fold_of)})
    facts = shipped["provenance"] | {"recipe": recipe, "site": measured, **(provenance or {})}
    scores = shipped["scores"] if recipe == "causes" else {}
    name = "site" if recipe == "causes" else recipe
    fits = {"tees": tees, "platforms": platforms} | ({"links": linked} if linked else {})
    return to_text(name, version, provenance=facts, scores=scores, **fits)


def held_out(
    train_rows: Sequence[Row], test_rows: Sequence[Row] | None = None, recipe: str = "causes"
) -> Floats:
    """Return predicted, low and high for each test row; NaN where there is no model.

    Each comes from a fit to the site's `train_rows` without the test row's family.
    """
    test_rows = train_rows if test_rows is None else test_rows
    result = np.full((len(test_rows), 3), np.nan)
    trained = by_platform(train_rows)
    with quickly():
        tees = _published_fits(recipe)
        for key, indices in by_platform(test_rows).items():
            source = key if key in trained else key._replace(platform=None)
            trainer = SiteTrainer(source, [train_rows[i] for i in trained.get(source, [])], recipe)
            folds: dict[int | None, list[int]] = defaultdict(list)
            for index in indices:
                folds[trainer.fold_of.get(program(test_rows[index]))].append(index)
            for fold, members in folds.items():
                rows = to_core(test_rows[i] for i in members)
                result[members] = matrix(load(tees, trainer.entries(fold)).predict_rows(rows), 3)
    return result


def predict_rows(model_text: str, rows: Sequence[Row]) -> Floats:
    """Return predicted, low and high for each row; NaN where the model has no fit for it."""
    return matrix(_core.Model(model_text).predict_rows(to_core(rows)), 3).copy()
