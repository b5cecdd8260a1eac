"""Checks of an installation. Each yields findings, and every fault names its remedy."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One result. `fail` stops jobs or weakens their protection; `warn` deserves a look."""

    status: Literal["ok", "warn", "fail"]
    check: str
    message: str
