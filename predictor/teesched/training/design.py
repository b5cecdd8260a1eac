"""Rows as arrays. The features come from the Rust core, which also evaluates the model."""

import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from teesched import _core
from teesched.table import Row, to_core
from teesched.training.references import FITTED_AS

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

CAUSES = _core.causes()
DOUBTS = [doubt for doubt, _ in _core.doubts()]
# Whether each cause, by row, belongs to each doubt.
_IN_DOUBT = np.array([[cause in own for _, own in _core.doubts()] for cause in CAUSES], np.float64)
TIERS = ("request", "profile", "probe")
# One family built on another is held out with it.
_SAME_PROGRAM = {"tpch-rho": "join-rho"}
# Past this many rows, folds work on a sample and hold several families each.
_SAMPLE_ROWS = 2000
_FEW_FOLDS, _MANY_FOLDS = 8, 24
# The studies' guests had 8 GB for each virtual CPU, or 16 GB in all.
_USUAL_RESIDENT_MIB = 16_384.0


def matrix(data: bytes, columns: int) -> Floats:
    """View what the core returned as rows of `columns` numbers."""
    return np.frombuffer(data, dtype=np.float64).reshape(-1, columns)


def program(row: Row) -> str:
    """Return what is held out together."""
    family: str = row["family"]
    return _SAME_PROGRAM.get(family, family)


def best_tier(has: Mask) -> Ints:
    """Return the most evidence that each row has."""
    best: Ints = (has * np.arange(len(TIERS))[:, None]).max(axis=0)
    return best


def _largest_mib(rows: Sequence[Row]) -> float:
    """Return the largest job measured. A row of no size fills a usual guest, or fits the EPC."""
    sizes = (
        row.get("resident_mib", 0.0 if row["tee"].startswith("sgx") else _USUAL_RESIDENT_MIB)
        for row in rows
    )
    return max(1.0, max(sizes) or _USUAL_RESIDENT_MIB)


def _by_tier(core: _core.Rows) -> tuple[list[Floats], Mask]:
    """Return each tier's features, and the rows that have its evidence."""
    tiers = range(len(TIERS))
    features = [matrix(core.features(tier), len(CAUSES) + 2) for tier in tiers]
    return features, np.array([core.have(tier) for tier in tiers], dtype=np.bool_)


def _numbered(labels: Iterable[Hashable]) -> Ints:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], dtype=np.intp)


@dataclass(frozen=True)
class Design:
    """The rows of one platform."""

    core: _core.Rows
    # For each tier: every cause's strength, then the threads and memory features.
    features: list[Floats]
    # The same as costs are fitted to them: see `References.join`.
    fitted: list[Floats]
    # For each tier and doubt: how far a cost may hide.
    hidden: list[Floats]
    # For each tier: the rows that have its evidence, and those of them that show a cost.
    has: Mask
    shows_cost: Mask
    counted: Mask
    log_slowdown: Floats
    # A family of n rows counts as the root of n, since its rows say much the same.
    weight: Floats
    fold: Ints
    fold_of: dict[str, int]
    program: NDArray[np.str_]
    # How many rows were measured on each row's machine.
    machine_rows: Ints
    sampled: Mask
    max_threads: float
    max_resident_mib: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Design":
        core = to_core(rows)
        features, has = fitted, shows_cost = _by_tier(core)
        if any(FITTED_AS in row for row in rows):
            fitted, shows_cost = _by_tier(to_core(row.get(FITTED_AS, row) for row in rows))
        programs = [program(row) for row in rows]
        family = _numbered(programs)
        machine = _numbered((row.get("study"), row.get("cpu")) for row in rows)
        large = len(rows) > _SAMPLE_ROWS
        shuffled = sorted(set(programs), key=lambda name: (zlib.crc32(name.encode()), name))
        fold_of = {p: i % (_FEW_FOLDS if large else _MANY_FOLDS) for i, p in enumerate(shuffled)}
        weight = 1 / np.sqrt(np.bincount(family)[family])
        # Rows of small families are the likeliest to be drawn.
        draw = np.random.default_rng(0x7EE5C4ED).random(len(rows)) / weight
        return cls(
            core=core,
            features=features,
            fitted=fitted,
            hidden=[matrix(core.hidden(tier), len(DOUBTS)) for tier in range(len(TIERS))],
            has=has,
            shows_cost=shows_cost,
            counted=np.array(core.counted(), dtype=np.bool_),
            log_slowdown=np.log([row["slowdown"] for row in rows]),
            weight=weight,
            fold=np.array([fold_of[p] for p in programs], dtype=np.intp),
            fold_of=fold_of,
            program=np.array(programs),
            machine_rows=np.bincount(machine)[machine],
            sampled=draw <= np.sort(draw)[:_SAMPLE_ROWS][-1],
            max_threads=max(1.0, *(row.get("threads", 1.0) for row in rows)),
            max_resident_mib=_largest_mib(rows),
        )

    def amounts(self, tier: int, rows: Mask, costs: Floats, log_slowdown: Floats) -> Floats:
        """Return the amount of each doubt in these rows' predictions, as the core has it."""
        extra, native_share = self.features[tier][rows, :-2] * costs, np.exp(-log_slowdown)[:, None]
        shares = extra / extra.sum(axis=1, keepdims=True) * (1 - native_share)
        amounts: Floats = shares @ _IN_DOUBT + self.hidden[tier][rows] * native_share
        return amounts
