"""Show where a job went and why.

Queued and recent jobs are found in Slurm, older ones in slurmdbd or in your own receipts.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from teesched.jobs import history
from teesched.jobs.decision import Decision
from teesched.site import label

EXAMPLES = """\
  teesched explain 1234
  teesched explain 1234_7 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOBID", help="a job id, or a decision id from the audit log"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    found = history.explain(args.job, args.config)
    receipt = found["receipt"]
    # A receipt of release 0.1 has the launcher's own 0 there.
    if receipt and _is_sealed(found["decision"]) and not receipt["failure"]:
        receipt["exit_code"] = None
    print(json.dumps(found, indent=2) if args.json else "\n".join(_lines(found)))
    return 0


def _is_sealed(decision: Mapping[str, Any]) -> bool:
    return "sealed-jobs" in decision.get("needs", ())


def _lines(found: dict[str, Any]) -> Iterator[str]:
    decision: Decision | None = found["decision"]
    receipt = found["receipt"]
    subject = f"job {found['job_id']} ({found['state'] or 'ended'})" if found["job_id"] else "a job"
    if array := found.get("array"):
        states = Counter(array["states"].values())
        counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
        yield f"job {found['job_id']} is an array ({counts}), whose tasks share one decision"
        subject = f"task {array['shown']} ({found['state']})"
    if decision is None:
        yield found.get("message") or f"{subject} is not tagged, so it was not routed"
    if found.get("refused"):
        yield f"{subject} was refused by its node, so nothing ran; its stderr says why"
    if decision is None:
        return
    platform = label(decision["platform"], decision["emulated"])
    yield f"{subject} at level {decision['level']} was routed to {platform}"
    if found.get("outside"):
        yield "only its srun steps go there: salloc's own command runs with no protection"
    yield (
        f"predicted  {decision['slowdown']:.2f}x ({decision['low']:.2f} to {decision['high']:.2f}) "
        f"plus {decision['startup_s']:.0f} s of start-up, from the {decision['tier']}"
    )
    if "nodes" in decision:
        yield f"nodes      up to {decision['nodes']}, each with a guest of its own"
    if "wait_s" in decision:
        yield f"wait       {decision['wait_s']:.0f} s were expected in the queue"
    if receipt:
        yield from _outcome(receipt, decision)
    yield f"decision   {decision['id']}, by model {decision['model']}"
    yield from (f"  {line}" for line in decision["why"])


def _outcome(receipt: dict[str, Any], decision: Decision) -> Iterator[str]:
    ending = f"signal {receipt['signal']}" if receipt["signal"] else f"exit {receipt['exit_code']}"
    if _is_sealed(decision):
        ending = "the exit code is sealed; `teesched unseal` shows it"
    startup = f", start-up's {receipt['startup_s']:.1f} s included" if receipt["startup_s"] else ""
    yield f"ran        {receipt['elapsed_s']:.1f} s{startup}; {receipt['failure'] or ending}"
    if "native_s" in decision:
        yield (
            f"expected   {decision.get('predicted_s'):.1f} s, "
            f"from the profile's native time of {decision['native_s']:.1f} s"
        )
    if usage := receipt["usage"]:
        given = f" of {mib}" if (mib := decision.get("native_mem_mib")) else ""
        where = f" on each of {usage['nodes']} nodes" if "nodes" in usage else ""
        yield (
            f"used       {usage['cpu_s']:.1f} s of CPU time, and at most "
            f"{usage['peak_memory_mib']}{given} MiB of memory{where}"
        )
        if unmeasured := usage.get("unmeasured"):
            yield f"           that leaves out {', '.join(unmeasured)}, whose use is in no receipt"
        if usage["out_of_memory"]:
            yield "           it ran out of memory, and its guest killed a process; raise --mem"
    yield f"receipt    {receipt['path']}"
