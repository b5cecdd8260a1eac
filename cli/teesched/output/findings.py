"""An audit's findings as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

from teesched.jobs import protection
from teesched.jobs.protection import STANDINGS, Finding
from teesched.jobs.scope import Gap
from teesched.output.display import aligned
from teesched.site import label

HEADS = ("Job", "User", "Submitted", "Level", "Platform", "Outcome", "Name", "Receipt")
MAX_NAMED = 10


def jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"


def cells(finding: Finding) -> list[str]:
    job, decision = finding.job, finding.job.decision
    level, platform = "none", "UNPROTECTED"
    if decision:
        level, platform = decision["level"], label(decision["platform"], decision["emulated"])
    if finding.standing == "unknown":
        level = platform = "unknown"
    sets = ", ".join(
        f"{quoted(each.name)} ({'public' if each.public else each.id[:16]})"
        for each in finding.data_sets
    )
    sealed = f"sealed job {finding.sealed_job:.16}" if finding.sealed_job else ""
    sealed += f"{' on ' * bool(sets)}{sets}{': ' * bool(sealed)}"
    return [
        job.id,
        job.user,
        date.fromtimestamp(job.submitted).isoformat(),
        level,
        "refused" if finding.standing == "refused" else platform,
        job.state,
        quoted(job.name),
        _printable("; warning: ".join([sealed + finding.receipt, *finding.warnings])),
    ]


def quoted(name: str) -> str:
    """Return a user's text so that neither a terminal nor a spreadsheet acts on it."""
    return f"\N{LEFT DOUBLE QUOTATION MARK}{_printable(name)}\N{RIGHT DOUBLE QUOTATION MARK}"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def lines(findings: Sequence[Finding]) -> Iterator[str]:
    """The counts come last, where a long list leaves them in sight."""
    if findings:
        yield aligned([HEADS, *map(cells, findings)], left=range(len(HEADS)))
        yield ""
    for standing, count in protection.count(findings).items():
        named = [*{f.job.id: 0 for f in findings if f.standing == standing and f.is_exposed}]
        which = ", ".join(named[:MAX_NAMED] + ["..."] * (len(named) > MAX_NAMED))
        if count:
            yield f"{jobs(count)} {STANDINGS[standing]}{': ' * bool(which)}{which}"


def doubts(findings: Sequence[Finding], knows_broker: bool) -> list[str]:
    """What a verified receipt leaves open."""
    sealed = {bool(finding.sealed_job) for finding in findings if finding.standing == "verified"}
    applies = {
        "how a job ended, that its firmware has fixes newer than the floor, or, without its "
        "current list among --certs, that AMD has revoked no certificate": bool(sealed),
        "which software a job that is not sealed ran, that its files were secret, or that the "
        "administrators are honest": False in sealed,
        "that a sealed job is the one you mean; compare its id with the one that `seal` printed": (
            True in sealed
        ),
        "that a sealed job's broker is yours, since the administrators can change Slurm's record; "
        "give --broker": True in sealed and not knows_broker,
    }
    return [f"not proved: {text}" for text, does in applies.items() if does]


def gap_lines(gaps: Sequence[Gap]) -> list[str]:
    return [f"incomplete: {_printable(gap.text)}" for gap in gaps]


def as_json(finding: Finding) -> dict[str, Any]:
    job, decision = finding.job, finding.job.decision
    return {
        "job_id": job.id,
        "standing": finding.standing,
        "level": decision["level"] if decision else None,
        "platform": decision["platform"] if decision else None,
        "emulated": finding.standing == "emulated",
        "state": job.state,
        "verified": finding.standing == "verified",
        "receipt": finding.receipt,
        "warnings": finding.warnings,
        "sealed_job": finding.sealed_job,
        "data_sets": [each._asdict() for each in finding.data_sets],
        "name": job.name,
        "user": job.user,
        "account": job.account,
        "submitted": job.submitted,
        "started": job.started,
        "ended": job.ended,
        "decision": decision["id"] if decision else None,
    }
