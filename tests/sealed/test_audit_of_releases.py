"""What the audit makes of receipts that pass the verifier.

The verifier trusts only the vendors' roots, so a stand-in repeats data/verified.json. That is what
it said of a sealed job under the root of sealing/tests/hardware.rs, which keeps the file true.
"""

import json
import os
import pwd
from types import SimpleNamespace

import pytest

from cluster import ROOT
from teesched import _core
from teesched.jobs import protection, receipts
from teesched.jobs.records import Job
from teesched.output import findings as shown

SCRIPT = "5c" * 32
COMMENT = (
    "teesched:1 id=d1 level={} platform=snp {}slowdown=1.12 low=1.00 high=1.41 startup_s=12 "
    "tier=request model=m1 others=sev:level"
)
RECORD = COMMENT.format("sealed", f"sealed_script={SCRIPT} ")
DECISION = {"id": "d1", "level": "sealed", "platform": "snp", "emulated": False, "cluster": "hpc"}
DECISION |= {"slowdown": 1.125, "low": 1, "high": 1.4149, "startup_s": 12.5, "tier": "request"}
DECISION |= {"model": "m1", "uid": os.getuid(), "script_sha256": SCRIPT}


@pytest.fixture
def result():
    return json.loads((ROOT / "tests/sealed/data/verified.json").read_text())


@pytest.fixture
def audit(tmp_path, monkeypatch, result):
    program, answer = tmp_path / "verify", tmp_path / "answer"
    program.write_text(f"#!/bin/sh\ncat '{answer}'\n")
    program.chmod(0o755)
    monkeypatch.setattr(protection.native, "find", lambda _: program)
    monkeypatch.setattr(receipts, "_folder", lambda _: _core.Receipts(tmp_path))

    def run(comment=RECORD, options=(), **changes):
        receipt = json.loads((ROOT / "tests/receipts/data/receipt-1.json").read_text())
        receipt["decision"] |= DECISION | changes
        receipt["settings"]["manifest"] = "ee" * 32
        (tmp_path / "hpc-4021.json").write_text(json.dumps(receipt))
        answer.write_text(json.dumps({"results": [result]}))
        user, decision = pwd.getpwuid(os.getuid()), _core.read_comment(comment)
        job = Job("4021", "4021", user.pw_name, None, "COMPLETED", 1, 2, 1, 9, decision, "n")
        found = SimpleNamespace(jobs=[job._replace(uid=str(user.pw_uid))], cluster="hpc")
        (finding,) = protection.assess(found, options)
        return finding

    return run


def test_a_sealed_job_is_verified_under_the_id_that_its_broker_signed(audit, result):
    finding = audit()
    assert (finding.standing, finding.sealed_job) == ("verified", result["claims"]["sealed_job"])
    assert shown.cells(finding)[-1] == f"sealed job {finding.sealed_job:.16}: verifies"
    assert "give --broker" in shown.doubts([finding], knows_broker=False)[-1]
    assert "give --broker" not in shown.doubts([finding], knows_broker=True)[-1]

    result["checks"].append({"name": "tcb", "status": "warning", "detail": "a lowered floor"})
    assert shown.cells(audit())[-1].endswith("verifies; warning: a lowered floor")


@pytest.mark.parametrize(
    "change",
    [
        {"level": "none"},
        {"platform": "p"},
        {"uid": 4321},
        {"high": 2},
        {"script_sha256": "ab" * 32},
    ],
)
def test_the_decision_must_be_the_one_that_slurm_has(audit, change):
    assert f"another {next(iter(change))} than Slurm's record" in audit(**change).receipt


def test_an_ordinary_report_does_not_verify_a_sealed_job(audit, result):
    del result["claims"]["sealed_job"]
    for level, script in (("sealed", ""), ("own", f"sealed_script={SCRIPT} ")):
        assert "holds no release" in audit(COMMENT.format(level, script), level=level).receipt
    ordinary = audit(COMMENT.format("restricted", ""), level="restricted")
    assert (ordinary.standing, ordinary.sealed_job) == ("verified", None)


def test_a_record_without_the_script_needs_the_brokers_key(audit):
    comment = COMMENT.format("sealed", "")
    assert audit(comment).receipt.endswith("give --broker")
    assert audit(comment, [f"--broker={'ab' * 32}"]).standing == "verified"
