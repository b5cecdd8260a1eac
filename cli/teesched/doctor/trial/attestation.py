"""Verifying the trial's own receipt."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from teesched.doctor.trial.launch import Launches
from teesched.doctor.trial.step import Step, from_fault
from teesched.system import native

CHECK = "attestation"
FETCH_VCEK = "fetch this chip's VCEK from AMD's key service, and give it with --certs"
FETCH_COLLATERAL = (
    "fetch this node's collateral from Intel's service, and give it with --collateral"
)
UPDATE = "compare the node's BIOS and microcode with the vendor's security bulletins"


def check(launches: Launches, said: str, options: Sequence[str]) -> Iterator[Step]:
    """`said` is what the launcher warned of, and `options` give the vendor's files."""
    platform, receipt = launches.platform, launches.receipt()
    tee = platform["tee"]
    if platform["emulated"]:
        yield Step("skip", CHECK, "an emulated platform gives no hardware report")
    elif tee in ("sev", "sev-es") or platform["launcher"] == "command":
        yield Step("skip", CHECK, "teesched gets no hardware report from this kind of platform")
    elif platform["launcher"] == "gramine" and not platform["gramine"]["attestation"]:
        yield Step("skip", CHECK, "the site file turns it off")
    elif not receipt["evidence"]:
        remedy = "mend what the message names, or report it with the output of `--json`"
        yield Step("fail", CHECK, said or "the launch left no hardware report", remedy)
    else:
        settings = receipt["settings"]
        if tee == "sev-snp":
            boot = [f"--image={settings['image_dir']}", f"--firmware={settings['firmware']}"]
            options = [*options, *boot]
        elif "measurement" in settings:
            options = [*options, f"--measurement={settings['measurement']}"]
        yield from _verified(launches.receipt_path, tee, options)


def _verified(receipt: Path, tee: str, options: Sequence[str]) -> Iterator[Step]:
    argv = [str(native.find("teesched-verify")), "--json", *options, "--", str(receipt)]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if not done.stdout:
        yield from_fault("fail", CHECK, done.stderr.strip().removeprefix("teesched: "))
        return
    (result,) = json.loads(done.stdout)["results"]
    passed = [check["name"] for check in result["checks"] if check["status"] == "passed"]
    if result["verified"]:
        yield Step("ok", CHECK, f"the report is verified: {', '.join(passed)}")
    remedies = {"signature": FETCH_VCEK if tee == "sev-snp" else FETCH_COLLATERAL, "tcb": UPDATE}
    for check in result["checks"]:
        if check["status"] != "passed":
            detail = f"{check['name']}: {check['detail']}"
            step = from_fault("fail" if check["status"] == "failed" else "warn", CHECK, detail)
            yield step._replace(remedy=remedies.get(check["name"], step.remedy))
