"""Which of Slurm's jobs were protected, and what their receipts prove."""

import json
import re
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from teesched._core import TeeschedError
from teesched.jobs import receipts
from teesched.jobs.records import Job
from teesched.jobs.search import Found
from teesched.system import native

# The worst first.
STANDINGS = {
    "unprotected": "unprotected",
    "emulated": "on an emulated platform, which protects nothing",
    "partial": "with a command of salloc's own, which runs outside the TEE",
    "unknown": "whose level cannot be seen yet",
    "unverified": "sent to a TEE, without a verified receipt",
    "verified": "run in a TEE, with a verified receipt",
    "refused": "refused by a node, so that nothing ran",
}
EXPOSED = ("unprotected", "emulated", "partial")
# So many paths fit on any command line.
_AT_ONCE = 2000


class Finding(NamedTuple):
    job: Job
    standing: str
    """A key of STANDINGS."""
    receipt: str
    """What became of the receipt, in words."""
    sealed_job: str | None = None
    """The id by which `seal` and the broker know it."""

    @property
    def is_exposed(self) -> bool:
        return self.standing in EXPOSED


def assess(found: Found, options: Sequence[str]) -> list[Finding]:
    """Return a finding for each run, the worst first. `options` go to the verifier."""
    paths, sealed_jobs = {}, {}
    for job in found.jobs:
        if job.decision:
            own = dict(receipts.of_job(job, found.cluster))
            sealed_jobs[_key(job)] = next(filter(None, map(_sealed_job, own.values())), None)
            paths[_key(job)] = [] if job.decision["emulated"] else list(own)
    faults = _faults([path for own in paths.values() for path in own], options)
    findings = [_finding(job, paths.get(_key(job), ()), faults) for job in found.jobs]
    findings = [f._replace(sealed_job=sealed_jobs.get(_key(f.job))) for f in findings]
    order = list(STANDINGS)
    return sorted(findings, key=lambda finding: order.index(finding.standing))


def count(findings: Sequence[Finding]) -> dict[str, int]:
    found = Counter(finding.standing for finding in findings)
    return {standing: found[standing] for standing in STANDINGS}


def _key(job: Job) -> tuple[str, int]:
    return job.id, job.submitted


def _sealed_job(receipt: Mapping[str, Any]) -> str | None:
    found = receipt.get("sealed", {}).get("id") or receipt["settings"].get("manifest")
    return found if isinstance(found, str) and re.fullmatch("[0-9a-f]{64}", found) else None


def _finding(job: Job, paths: Sequence[Path], faults: Mapping[Path, str]) -> Finding:
    if not job.is_known:
        return Finding(job, "unknown", "not yet written")
    if job.is_refused:
        return Finding(job, "refused", "none")
    if job.decision is None:
        return Finding(job, "unprotected", "none")
    if job.decision["emulated"]:
        return Finding(job, "emulated", "cannot verify")
    if job.runs_outside:
        return Finding(job, "partial", "none for salloc's command")
    if job.ended is None:
        return Finding(job, "unverified", "not yet written")
    if not paths:
        why = "cannot be read: ask its owner" if receipts.are_closed(job.user) else "not found"
        return Finding(job, "unverified", why)
    if fault := next((faults[path] for path in paths if path in faults), None):
        return Finding(job, "unverified", f"does not verify: {fault}")
    return Finding(job, "verified", "verifies")


def _faults(paths: Sequence[Path], options: Sequence[str]) -> dict[Path, str]:
    """Return the first fault of each receipt that does not verify."""
    faults = {}
    for start in range(0, len(paths), _AT_ONCE):
        some = paths[start : start + _AT_ONCE]
        command = [str(native.find("teesched-verify")), "--json", *options, "--", *map(str, some)]
        checked = subprocess.run(command, capture_output=True, text=True, check=False)
        if not checked.stdout:
            raise TeeschedError(checked.stderr.strip().removeprefix("teesched: "))
        for path, result in zip(some, json.loads(checked.stdout)["results"], strict=True):
            if not result["verified"]:
                failed = (c["detail"] for c in result["checks"] if c["status"] == "failed")
                faults[path] = next(failed, "it holds no signed report")
    return faults
