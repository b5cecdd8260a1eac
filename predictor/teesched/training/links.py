"""A platform's link between nodes, from the rows that calibration timed it in."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from teesched.table import LINK_COLUMNS, Row

# Enough to outvote one bad run, and few enough to follow a change of the network.
_NEWEST = 3


def is_link(row: Row) -> bool:
    return all(key in row for key in LINK_COLUMNS)


def fit(rows: Sequence[Row]) -> dict[str, Any]:
    """Return a model's `link`. The rows are one platform's, oldest first."""
    rows = rows[-_NEWEST:]

    def network(side: str) -> dict[str, float]:
        keys = ("round_trip_s", "gbit")
        return {key: median(row[f"{side}_{key}"] for row in rows) for key in keys}

    has_rdma = rows[-1].get("native_rdma", True)
    return {"inside": network("link"), "native": network("native"), "has_rdma": has_rdma}
