"""Finding a job's decision: in Slurm, in its owner's receipt, and in the audit log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from teesched import _core, slurm
from teesched._core import TeeschedError
from teesched.jobs import audit
from teesched.jobs.decision import AuditEntry, Decision
from teesched.site import load_site
from teesched.slurm.conf import read_conf

RECEIPT_KEYS = ("elapsed_s", "startup_s", "usage", "exit_code", "signal", "failure")


class SlurmJob(NamedTuple):
    """`name` is as users write it. For an array's task, `raw_id` is a number of its own."""

    raw_id: str
    name: str
    state: str
    comment: str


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
    job_id, name, state, comment = job or (wanted, wanted, None, "")
    decision: Decision | None = _core.read_comment(comment)
    found |= {"job_id": wanted, "state": state, "decision": decision}
    if len(jobs) > 1:
        found["array"] = {"shown": name, "states": {task.name: task.state for task in jobs}}
    for path, receipt in _receipts(job_id):
        # Job ids are reused, so a receipt must match whatever Slurm still knows.
        if job is None or (decision and decision["id"] == receipt["decision"]["id"]):
            outcome = {"path": str(path)} | {key: receipt.get(key) for key in RECEIPT_KEYS}
            return found | {"decision": receipt["decision"], "receipt": outcome}
    if job is None:
        raise TeeschedError(
            f"Slurm does not know job {wanted} and you have no receipt for it; check the id, "
            "or ask its owner: without slurmdbd only they keep a record of a finished job"
        )
    with suppress(TeeschedError):
        if decision:
            found["decision"] = _audited(decision["id"], config)["decision"]
    return found


def in_slurm(wanted: str) -> list[SlurmJob]:
    """Return a job, or the tasks of an array, from the controller or else from accounting."""
    for query in (
        # Not `scontrol show job`, where a job's name could pass for its AdminComment.
        ("squeue", "-h", "--states=all", "--Format=JobID:|,JobArrayID:|,State:|,admin_comment:"),
        ("sacct", "-nPX", "--format=JobIDRaw,JobID,State,AdminComment"),
    ):
        with suppress(TeeschedError):
            table = slurm.ask(*query, f"--jobs={wanted}")
            if rows := re.findall(r"(?m)^(\d+)\|([^|]*)\|([^|]*)\|(.*)", table):
                return [SlurmJob(*row) for row in rows]
    return []


def _receipts(job_id: str) -> Iterator[tuple[Path, dict[str, Any]]]:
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
