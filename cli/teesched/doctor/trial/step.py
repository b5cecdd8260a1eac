"""One result of a trial."""

from typing import Literal, NamedTuple

EMULATED = "under emulation, which says nothing about a TEE"


class Step(NamedTuple):
    """`skip` is a check that cannot be made here. Each `warn` and `fail` has a remedy."""

    status: Literal["ok", "skip", "warn", "fail"]
    check: str
    message: str
    remedy: str | None = None


def from_fault(status: Literal["warn", "fail"], check: str, fault: str) -> Step:
    """Split one of teesched's messages, which gives its remedy after the last semicolon."""
    message, _, remedy = fault.rpartition("; ")
    if not message:
        return Step(status, check, fault, "report it, with the output of `--json`")
    return Step(status, check, message, remedy)
