"""Finding a job's decision: in Slurm, in its owner's receipt, and in the audit log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError
from teesched.jobs import audit, receipts, records
from teesched.jobs.decision import AuditEntry
from teesched.jobs.records import Job
from teesched.site import load_site
from teesched.slurm.conf import read_conf

RECEIPT_KEYS = ("elapsed_s", "startup_s", "usage", "exit_code", "signal", "failure")


def explain(wanted: str, config: Path | None = None) -> dict[str, Any]:
    """Return what is known of a job id, or of a decision id. `decision` is None if it has none."""
    found: dict[str, Any] = {"job_id": None, "state": None, "decision": None, "receipt": None}
    if re.fullmatch(r"[0-9a-f]{32}", wanted):
        entry = _audited(wanted, config)
        return found | {"decision": entry["decision"], "message": entry["message"]}
    if not re.fullmatch(r"\d{1,10}(_\d{1,10})?", wanted):
        raise TeeschedError(f"{wanted!r} is not a job id; give one such as 1234 or 1234_5")

    jobs = in_slurm(wanted)
    job = jobs[0] if jobs else None
    decision = job.decision if job else None
    found |= {"job_id": wanted, "decision": decision}
    if job and not job.is_known:
        raise TeeschedError(
            f"the controller does not show you job {wanted}, and accounting has its level only "
            "after its end; ask its owner, or try again later"
        )
    if job:
        found |= {"state": job.state, "refused": job.is_refused, "outside": job.runs_outside}
    if len(jobs) > 1:
        found["array"] = {"shown": jobs[0].id, "states": {task.id: task.state for task in jobs}}
    # Job ids are reused, so a receipt must match whatever Slurm still knows.
    own = [
        (path, receipt)
        for path, receipt in _receipts(job.raw_id if job else wanted)
        if job is None or (decision and decision["id"] == receipt["decision"]["id"])
    ]
    if result := receipts.result(own):
        path, receipt = result
        found["receipt"] = {"path": str(path)} | {key: receipt.get(key) for key in RECEIPT_KEYS}
    if own:
        return found | {"decision": own[0][1]["decision"]}
    if job is None:
        raise TeeschedError(
            f"Slurm does not know job {wanted}, or hides it from you, and you have no receipt for "
            "it; check the id, or ask its owner: without slurmdbd only they keep a record"
        )
    with suppress(TeeschedError):
        if decision:
            found["decision"] = _audited(decision["id"], config)["decision"]
    return found


def in_slurm(wanted: str) -> list[Job]:
    """Return the last run of a job, or of an array's tasks, from the controller or accounting."""
    runs: list[Job] = []
    with suppress(TeeschedError):
        runs = records.from_controller(f"--jobs={wanted}")
    # From Slurm 23.02 only accounting can tell a refused srun from a refused salloc.
    if not runs or any(run.was_stopped and run.runs_outside for run in runs):
        with suppress(TeeschedError):
            runs = records.merge(runs, records.from_accounting(f"--jobs={wanted}"))
    runs.sort(key=lambda run: run.submitted)
    latest = {task.id: task for run in runs for task in records.tasks(run)}
    # A task that still waits comes in one record with the others.
    return [latest[wanted]] if wanted in latest else [*latest.values()]


def _receipts(job_id: str) -> Iterator[receipts.Stored]:
    """Yield this cluster's receipts for a job, its batch step's first."""
    try:
        cluster = read_conf().get("clustername", "").lower()
    except TeeschedError:
        cluster = ""
    for path in _core.Receipts().of_job(job_id, cluster or None):
        with suppress(TeeschedError):
            yield path, _core.read_receipt(path)


def _audited(decision_id: str, config: Path | None) -> AuditEntry:
    reader = audit.Reader()
    for entry in reader.entries(audit.logs(load_site(config).audit_log), decision_id):
        if entry["id"] == decision_id:
            return entry
    remedy = "; ".join(reader.damage) or "check the id"
    raise TeeschedError(f"decision {decision_id} is not in the audit log; {remedy}")
