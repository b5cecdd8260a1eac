"""What held-out predictions would cost in use: the time limits, and the choice of platform."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from teesched import _core
from teesched.table import Row
from teesched.training.design import Floats

# What a site could do without a model.
FIXED_ORDER = ("sev-snp", "tdx", "sev", "sgx2", "sgx1")


def limits(measured: Floats, high: Floats) -> dict[str, Any]:
    """Score the limit of a job whose `--time` is exactly its native time."""
    fits = measured <= high
    return {
        "rows": len(measured),
        "too_short": float(np.mean(~fits)),
        "median_excess": float(np.median((high / measured)[fits])),
    }


def rivals(rows: Sequence[Row]) -> list[dict[str, list[int]]]:
    """Return each workload that one study measured in several TEEs: its rows, by TEE.

    Each number of threads is a workload of its own, unless the study's TEEs share none.
    """
    runs: dict[tuple[Any, ...], dict[Any, dict[str, list[int]]]] = defaultdict(dict)
    for index, row in enumerate(rows):
        by_threads = runs[row["study"], row["workload"], row.get("variant")]
        for threads in (row.get("threads", 1), "any"):
            by_threads.setdefault(threads, {}).setdefault(row["tee"], []).append(index)
    found = []
    for by_threads in runs.values():
        every = by_threads.pop("any")
        alike = [tees for tees in by_threads.values() if len(tees) > 1]
        found += alike or [every] * (len(every) > 1)
    return found


def choices(rows: Sequence[Row], measured: Floats, predicted: Floats) -> dict[str, Any]:
    """Score routing by the measured slowdown of its choice, over that of the best TEE."""
    ours, fixed = [], []
    for tees in rivals(rows):
        slowdown = {tee: np.median(measured[own]) for tee, own in tees.items()}
        offers = [(tee, np.median(predicted[own], axis=0).tolist()) for tee, own in tees.items()]
        ours.append(slowdown[_core.choose(offers) or ""] / min(slowdown.values()))
        fixed.append(slowdown[min(tees, key=FIXED_ORDER.index)] / min(slowdown.values()))
    return {
        "workloads": len(ours),
        "mean_cost": float(np.mean(ours)),
        "worst_cost": float(max(ours)),
        "fixed_order_mean_cost": float(np.mean(fixed)),
        "fixed_order_worst_cost": float(max(fixed)),
    }
