"""Held-out error and coverage on the published rows, beside the baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from teesched.table import Row
from teesched.training import models, paper, routing, sources
from teesched.training.design import TIERS, Design, Floats, Ints, Mask, best_tier, matrix
from teesched.training.trainer import Fit

COVERAGE_TARGET = 0.85
TEES = ("sgx1", "sgx2", "sev", "sev-snp", "tdx")


def _sev(policy: str) -> Callable[[Row], bool]:
    return lambda row: (
        row["tee"] == "sev" and row["numa_nodes"] > 1 and row["numa_policy"] == policy
    )


def _kernels_and_joins(row: Row) -> bool:
    return bool(row["study"].startswith("sgxv2-"))


def _sgx1_profiled(*, stand_in: bool) -> Callable[[Row], bool]:
    return lambda row: row["tee"] == "sgx1" and row.get("stand_in") == stand_in


def _outgrows_the_epc(row: Row) -> bool:
    return bool(row["tee"] == "sgx1" and row.get("resident_mib", 0) > row.get("epc_mib", 93))


# This set is scored without the store-bypass probe.
WITHOUT_PROBE = "sgxv2-micro and sgxv2-joins, probe withheld"
# Sets of rows to report on. Each has the `target` of the report's JSON, which bench/ checks.
SUBSETS: dict[str, tuple[Callable[[Row], bool], float | None]] = {
    "tee-hpc SGX v1, NPB and GAP": (
        lambda row: row["tee"] == "sgx1" and row["family"].startswith(("npb-", "gap-")),
        1.4,
    ),
    "sgxv2-micro and sgxv2-joins": (_kernels_and_joins, 1.15),
    "SGX v2 rows with a probe": (lambda row: any("ssbd" in column for column in row), 1.05),
    "tee-hpc SEV, default placement": (_sev("default"), 1.25),
    "tee-hpc SEV, interleaved": (_sev("interleave"), 1.08),
    "SEV-SNP": (lambda row: row["tee"] == "sev-snp", None),
    "TDX": (lambda row: row["tee"] == "tdx", None),
    WITHOUT_PROBE: (_kernels_and_joins, 1.15),
    "SGX v1, profiled on the study's input": (_sgx1_profiled(stand_in=False), None),
    "SGX v1, profiled on a stand-in": (_sgx1_profiled(stand_in=True), None),
}


def error_factor(predicted: ArrayLike, measured: ArrayLike) -> Floats:
    """Return the greater of predicted/measured and its inverse; infinite if it is not positive."""
    ratio = np.maximum(np.divide(predicted, measured), 0.0)
    with np.errstate(divide="ignore"):
        return np.asarray(np.maximum(ratio, 1 / ratio), dtype=np.float64)


def constant(rows: Sequence[Row]) -> Floats:
    """Predict each row as the median slowdown of the other families; NaN if there are none."""
    slowdown = np.array([row.get("slowdown", np.nan) for row in rows])
    _, family = np.unique([row["family"] for row in rows], return_inverse=True)
    others = (slowdown[np.isfinite(slowdown) & (family != own)] for own in np.unique(family))
    medians = np.array([np.median(each) if each.size else np.nan for each in others])
    return medians[family]


@dataclass(frozen=True)
class Evaluation:
    """Every published row, predicted by a fit that never saw its family."""

    fits: dict[str, Fit]
    rows: list[Row]
    measured: Floats
    # For each tier: the rows that have its evidence.
    has: Mask
    # By the most evidence allowed, then by row: predicted, low and high.
    predicted: Floats

    @property
    def tier(self) -> Ints:
        return best_tier(self.has)

    def where(self, rule: Callable[[Row], bool]) -> Mask:
        return np.array([rule(row) for row in self.rows])

    def score(self, chosen: Mask, tier: int = len(TIERS) - 1) -> dict[str, Any]:
        rows = [self.rows[i] for i in np.flatnonzero(chosen)]
        measured, (point, low, high) = self.measured[chosen], self.predicted[tier][chosen].T
        errors = error_factor(point, measured)
        return {
            "rows": len(rows),
            "families": len({row["family"] for row in rows}),
            "median_error": float(np.median(errors)),
            "p90_error": float(np.quantile(errors, 0.9)),
            "constant": float(np.median(error_factor(constant(rows), measured))),
            # A run that was faster than native counts as no slower.
            "coverage": float(np.mean((low <= measured.clip(1)) & (measured <= high))),
            "coverage_from_1": float(np.mean((low <= measured) & (measured <= high))),
            "median_width": float(np.median(high / low)),
        }

    def paper_score(self, chosen: Mask) -> dict[str, Any]:
        """Score the recipe of Akram et al., fitted to these rows alone as theirs was."""
        design = Design.of([self.rows[i] for i in np.flatnonzero(chosen)])
        x, measured = paper.features(design), self.measured[chosen]
        fitted = paper.predict(paper.least_squares(x, measured), x)
        unseen = paper.held_out(design, np.ones(len(x), dtype=bool))
        return {
            "in_sample_r2": float(1 - np.mean((fitted - measured) ** 2) / np.var(measured)),
            "in_sample": float(np.median(error_factor(np.maximum(fitted, 1), measured))),
            "held_out": float(np.median(error_factor(np.maximum(unseen, 1), measured))),
            "held_out_negative": int(np.sum(unseen <= 0)),
        }

    def report(self) -> dict[str, Any]:
        """Return every score, as `teesched evaluate --json` prints it."""
        subsets, tees, tiers = [], [], []
        for name, (rule, target) in SUBSETS.items():
            chosen = self.where(rule)
            with models.quickly():
                baseline = self.paper_score(chosen)
            score = self.score(chosen, TIERS.index("profile" if name == WITHOUT_PROBE else "probe"))
            subsets.append({"name": name, **score, "target": target, "paper": baseline})
        for tee in TEES:
            own = np.array([row["tee"] == tee for row in self.rows])
            tees.append({"tee": tee, **self.score(own), "coverage_target": COVERAGE_TARGET})
            for tier, name in enumerate(TIERS):
                if (chosen := own & self.has[tier]).any():
                    score, alone = self.score(chosen, tier), self.score(chosen, 0)["median_error"]
                    removed = float(1 - np.log(score["median_error"]) / np.log(alone))
                    gain = {"request_only": alone, "log_error_removed": removed}
                    tiers.append({"tee": tee, "tier": name, **score, **gain})
        excluded = [
            {"reason": reason, "rows": sum(map(rule, sources.all_published()))}
            for reason, rule in sources.EXCLUSIONS.items()
        ]
        paging = self.where(_outgrows_the_epc)
        return {
            "all": self.score(np.ones(len(self.rows), dtype=np.bool_)),
            "subsets": subsets,
            "tees": tees,
            "tiers": tiers,
            "paging_without_profile": self.score(paging, TIERS.index("request")),
            "limits": routing.limits(self.measured, self.predicted[-1][:, 2]),
            "choice": routing.choices(self.rows, self.measured, self.predicted[-1]),
            "excluded": excluded,
        }


def evaluate(recipe: str = "causes") -> Evaluation:
    """Refit each TEE without each of its families in turn, and let the core predict that family."""
    rows, has, predicted = [], [], []
    with models.quickly():
        published = models.Published(recipe)
        for tee in TEES:
            design = published.trainers[tee].design
            own = np.empty((len(TIERS), len(design.fold), 3))
            for fold in np.unique(design.fold).tolist():
                model = models.load(published.fits | {tee: published.without(tee, fold)})
                members = np.flatnonzero(design.fold == fold)
                for tier in range(len(TIERS)):
                    found = model.predict_rows(design.core.take(members.tolist()), tier)
                    own[tier, members] = matrix(found, 3)
            rows += [row for row in sources.published() if row["tee"] == tee]
            has.append(design.has)
            predicted.append(own)
    measured = np.array([row["slowdown"] for row in rows])
    # A job's interval starts at 1, and is printed with two decimals.
    printed = np.concatenate(predicted, axis=1)
    printed[..., 1:] = printed[..., 1:].clip(1).round(2)
    return Evaluation(published.fits, rows, measured, np.concatenate(has, axis=1), printed)
