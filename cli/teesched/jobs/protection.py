"""Which of Slurm's jobs were protected, and what their receipts prove."""

import json
import re
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from teesched import _core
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

# What `teesched verify --json` says of one receipt.
Result = Mapping[str, Any]


class DataSet(NamedTuple):
    name: str
    id: str
    public: bool
    """If so, nothing vouches for its name and id."""


class Finding(NamedTuple):
    job: Job
    standing: str
    """A key of STANDINGS."""
    receipt: str
    """What became of the receipt, in words."""
    sealed_job: str | None = None
    """The id by which `seal` and the broker know it. Only a verified job's is checked."""
    warnings: tuple[str, ...] = ()
    """Of a receipt that verifies, such as that only a lowered floor let it."""
    data_sets: tuple[DataSet, ...] = ()
    """Those that a sealed job names, then those that they come from. See `sealed_job`."""

    @property
    def is_exposed(self) -> bool:
        return self.standing in EXPOSED


def assess(found: Found, options: Sequence[str]) -> list[Finding]:
    """Return a finding for each run, the worst first. `options` go to the verifier."""
    own = {
        _key(job): dict(receipts.of_job(job, found.cluster)) for job in found.jobs if job.decision
    }
    results = _verify(
        [path for job in filter(_is_checked, found.jobs) for path in own[_key(job)]], options
    )
    knows_broker = any(option.startswith("--broker=") for option in options)
    findings = []
    for job in found.jobs:
        contents = own.get(_key(job), {})
        checked = [(contents[path], results[path]) for path in contents if path in results]
        faults = [_fault(job, found.cluster, *each, knows_broker) for each in checked]
        if checked:
            faults.append(receipts.node_fault(job, contents.values()))
        finding = _finding(job, faults)
        if finding.standing == "emulated":
            apart = (text for _, result in checked for text in _details(result, "failed", "nodes"))
            if text := next(apart, None):
                finding = finding._replace(receipt=f"{finding.receipt}, and {text}")
        if finding.standing == "verified":
            ids = [result["claims"].get("sealed_job") for _, result in checked]
            warnings = {text for _, result in checked for text in _details(result, "warning")}
            finding = finding._replace(warnings=tuple(sorted(warnings)))
        else:
            ids = [*map(_sealed_job, contents.values())]
        sets = next(filter(None, map(_data_sets, contents.values())), ())
        findings.append(finding._replace(sealed_job=next(filter(None, ids), None), data_sets=sets))
    order = list(STANDINGS)
    return sorted(findings, key=lambda finding: order.index(finding.standing))


def count(findings: Sequence[Finding]) -> dict[str, int]:
    found = Counter(finding.standing for finding in findings)
    return {standing: found[standing] for standing in STANDINGS}


def _is_checked(job: Job) -> bool:
    """An emulated job proves nothing, but the receipts of its nodes can still be compared."""
    if not job.decision:
        return False
    has_several = len(_core.hostnames(job.nodes) or ()) > 1
    return not job.decision["emulated"] or (has_several and job.ended is not None)


def _key(job: Job) -> tuple[str, int]:
    return job.id, job.submitted


def _sealed_job(receipt: Mapping[str, Any]) -> str | None:
    found = receipt.get("sealed", {}).get("id") or receipt["settings"].get("manifest")
    return found if isinstance(found, str) and re.fullmatch("[0-9a-f]{64}", found) else None


def _data_sets(receipt: Mapping[str, Any]) -> tuple[DataSet, ...]:
    """The job's user can have written anything there."""
    try:
        manifest = json.loads(receipt["sealed"]["manifest"])
        named = [*manifest["data"], *manifest["origins"]]
        sets = [
            DataSet(str(it["name"]), str(it["id"]), "public" in it.get("source", ""))
            for it in named
        ]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return ()
    return tuple(dict.fromkeys(sets))


def _details(result: Result, status: str, name: str | None = None) -> list[str]:
    checks = (check for check in result["checks"] if name in (None, check["name"]))
    return [check["detail"] for check in checks if check["status"] == status]


def _fault(
    job: Job, cluster: str, receipt: Mapping[str, Any], result: Result, knows_broker: bool
) -> str | None:
    """The verifier has checked the receipt and its peers. This holds it to Slurm's record."""
    assert job.decision
    if not result["verified"]:
        return next(iter(_details(result, "failed")), "it holds no signed report")
    if key := receipts.difference(job, cluster, receipt):
        return f"its decision has another {key} than Slurm's record"
    has_script, has_release = "sealed_script" in job.decision, "sealed_job" in result["claims"]
    if (has_script or job.decision["level"] == "sealed") and not has_release:
        return "the job is sealed, but its receipt holds no release by a broker"
    if has_release and not has_script and not knows_broker:
        return "Slurm's record does not say which sealed job it is; give --broker"
    return None


def _finding(job: Job, faults: Sequence[str | None]) -> Finding:
    """`faults` is empty if the job has no receipt."""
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
    if not faults:
        why = "cannot be read: ask its owner" if receipts.are_closed(job.user) else "not found"
        return Finding(job, "unverified", why)
    if fault := next(filter(None, faults), None):
        return Finding(job, "unverified", f"does not verify: {fault}")
    return Finding(job, "verified", "verifies")


def _verify(paths: Sequence[Path], options: Sequence[str]) -> dict[Path, Result]:
    results: dict[Path, Result] = {}
    for start in range(0, len(paths), _AT_ONCE):
        some = paths[start : start + _AT_ONCE]
        command = [str(native.find("teesched-verify")), "--json", "--caller-checks-script"]
        command += [*options, "--", *map(str, some)]
        checked = subprocess.run(command, capture_output=True, text=True, check=False)
        if not checked.stdout:
            raise TeeschedError(checked.stderr.strip().removeprefix("teesched: "))
        results.update(zip(some, json.loads(checked.stdout)["results"], strict=True))
    return results
