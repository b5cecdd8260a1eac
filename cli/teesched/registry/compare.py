"""Judging one model against another, on families that neither was fitted to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from teesched import training
from teesched.registry.versions import DEFAULT_RECIPE, Version
from teesched.site import short_label
from teesched.table import Row
from teesched.training import paper
from teesched.training.design import Design, Floats

CALIBRATION = "calibration"
TIMINGS = "timings"
EARLIER_TIMINGS = "earlier timings"
PUBLISHED = "published"
# A candidate may be this much worse before it counts as worse: two fits differ by noise alone.
TOLERANCE = 1.02
# Fewer rows than this cannot show that one model is worse than another.
MIN_ROWS = 3


@dataclass(frozen=True)
class Group:
    """One platform's rows from one source, and each model's (predicted, low, high) for them."""

    platform: str
    source: str
    rows: list[Row]
    candidate: Floats
    other: Floats

    @property
    def measured(self) -> Floats:
        return np.array([row["slowdown"] for row in self.rows])

    def errors(self, predictions: Floats) -> Floats:
        return training.error_factor(predictions[:, 0], self.measured)

    def score(self, predictions: Floats) -> dict[str, float] | None:
        """Return the errors, or None without a model. The mean is geometric, by equal families."""
        errors = self.errors(predictions)
        known = np.isfinite(errors)
        if not known.any():
            return None
        sizes = Counter(row["family"] for row in self.rows)
        weights = np.array([1 / sizes[row["family"]] for row in self.rows])
        inside = (predictions[:, 1] <= self.measured) & (self.measured <= predictions[:, 2])
        return {
            "median_error": float(np.median(errors[known])),
            "mean_error": float(np.exp(np.average(np.log(errors[known]), weights=weights[known]))),
            "coverage": float(inside[known].mean()),
        }

    def summary(self) -> dict[str, Any]:
        candidate, other = self.score(self.candidate), self.score(self.other)
        if candidate and other:
            limit = other["mean_error"] * TOLERANCE
            worse = len(self.rows) >= MIN_ROWS and candidate["mean_error"] > limit
        else:
            worse = other is not None
        return {
            "platform": self.platform,
            "source": self.source,
            "rows": len(self.rows),
            "families": len({row["family"] for row in self.rows}),
            "candidate": candidate,
            "live": other,
            "worse": worse,
        }


def label(row: Row) -> str:
    return short_label(row.get("platform") or row["tee"], row.get("emulated", False))


def flatten(rows: dict[str, list[Row]]) -> list[Row]:
    return [*rows.get(CALIBRATION, []), *rows.get(TIMINGS, [])]


def compare(
    candidate: Version, other: Version, calibration: Sequence[Row], published: bool = False
) -> list[Group]:
    """Predict the store's rows and both models' timings, each with its family held out.

    Sources are judged apart, so that a large file of wrong timings cannot outvote the rest.
    """
    own, others = candidate.rows(), other.rows()
    timings = own.get(TIMINGS, [])
    seen = set(map(_identity, timings))
    sources = {
        CALIBRATION: calibration,
        TIMINGS: timings,
        EARLIER_TIMINGS: [row for row in others.get(TIMINGS, []) if _identity(row) not in seen],
    }
    places: dict[tuple[str, str], list[int]] = {}
    tests: list[Row] = []
    for source, rows in sources.items():
        for row in rows:
            # No job goes to an ordinary VM, so a site's rows of one are not fitted.
            if "slowdown" in row and row["tee"] != "vm":
                places.setdefault((label(row), source), []).append(len(tests))
                tests.append(row)
    groups = []
    if tests:
        ours, theirs = _predict(candidate, own, tests), _predict(other, others, tests)
        groups = [
            Group(*key, [tests[i] for i in at], ours[at], theirs[at])
            for key, at in sorted(places.items())
        ]
    if candidate.recipe != other.recipe or (published and not tests):
        groups += _on_published(candidate, other)
    return groups


def _identity(row: Row) -> tuple[object, ...]:
    return label(row), row.get("workload"), row.get("native_s"), row.get("slowdown")


def _predict(version: Version, fitted: dict[str, list[Row]], tests: list[Row]) -> Floats:
    """A model that has seen site rows is fitted again without each family, to be fair to both."""
    if rows := flatten(fitted):
        return training.held_out(rows, tests, recipe=version.recipe)
    return training.predict_rows(version.text, tests)


def _on_published(candidate: Version, other: Version) -> list[Group]:
    """Another recipe changes every TEE's model, not only those that the site has rows for."""
    evaluation = training.evaluate()
    groups = []
    for tee in sorted({row["tee"] for row in evaluation.rows}):
        at = [i for i, row in enumerate(evaluation.rows) if row["tee"] == tee]
        rows = [evaluation.rows[i] for i in at]
        ours, theirs = (
            evaluation.predicted[-1][at] if version.recipe == DEFAULT_RECIPE else _by_paper(rows)
            for version in (candidate, other)
        )
        groups.append(Group(tee, PUBLISHED, rows, ours, theirs))
    return groups


def _by_paper(rows: list[Row]) -> Floats:
    """That recipe has no interval, and can predict less than no time at all."""
    unseen = paper.held_out(Design.of(rows), np.ones(len(rows), dtype=bool))
    return np.column_stack([np.maximum(unseen, 1)] * 3)
