"""Rows as arrays. The features come from the Rust core, which also evaluates the model."""

import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from teesched import _core
from teesched.table import Row, to_core

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

CAUSES = _core.causes()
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


def _numbered(labels: Iterable[Hashable]) -> Ints:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], dtype=np.intp)


@dataclass(frozen=True)
class Design:
    """The rows of one platform."""

    core: _core.Rows
    # For each tier: every cause's strength, then the threads and memory features.
    features: list[Floats]
    # For each tier: the waiting and crowding features, which size an interval.
    waits: list[Floats]
    # For each tier: the rows that have its evidence.
    has: Mask
    counted: Mask
    log_slowdown: Floats
    # A family of n rows counts as the root of n, since its rows say much the same.
    weight: Floats
    fold: Ints
    fold_of: dict[str, int]
    machine: Ints
    sampled: Mask
    max_threads: float
    max_resident_mib: float

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Design":
        core = to_core(rows)
        programs = [program(row) for row in rows]
        family = _numbered(programs)
        large = len(rows) > _SAMPLE_ROWS
        shuffled = sorted(set(programs), key=lambda name: (zlib.crc32(name.encode()), name))
        fold_of = {p: i % (_FEW_FOLDS if large else _MANY_FOLDS) for i, p in enumerate(shuffled)}
        weight = 1 / np.sqrt(np.bincount(family)[family])
        # Rows of small families are the likeliest to be drawn.
        draw = np.random.default_rng(0x7EE5C4ED).random(len(rows)) / weight
        return cls(
            core=core,
            features=[matrix(core.features(tier), len(CAUSES) + 2) for tier in range(len(TIERS))],
            waits=[matrix(core.waits(tier), 2) for tier in range(len(TIERS))],
            has=np.array([core.have(tier) for tier in range(len(TIERS))], dtype=np.bool_),
            counted=np.array(core.counted(), dtype=np.bool_),
            log_slowdown=np.log([row["slowdown"] for row in rows]),
            weight=weight,
            fold=np.array([fold_of[p] for p in programs], dtype=np.intp),
            fold_of=fold_of,
            machine=_numbered((row.get("study"), row.get("cpu")) for row in rows),
            sampled=draw <= np.sort(draw)[:_SAMPLE_ROWS][-1],
            max_threads=max(1.0, *(row.get("threads", 1.0) for row in rows)),
            max_resident_mib=_largest_mib(rows),
        )
