"""A decision and an audit entry, as docs/formats.md describes them."""

from typing import Literal, NotRequired, TypedDict


class Decision(TypedDict):
    """The keys that Python reads. AdminComment has only those that are required here."""

    id: str
    level: str
    platform: str
    emulated: bool
    model: str
    tier: Literal["request", "profile", "probe"]
    slowdown: float
    low: float
    high: float
    startup_s: float
    predicted_s: NotRequired[float | None]
    native_s: NotRequired[float]
    native_mem_mib: NotRequired[int | None]
    wait_s: NotRequired[float]
    nodes: NotRequired[int]
    why: list[str]


class AuditEntry(TypedDict):
    format: int
    id: str
    level: str
    test_only: NotRequired[bool]
    message: str
    reasons: list[str]
    decision: Decision | None
